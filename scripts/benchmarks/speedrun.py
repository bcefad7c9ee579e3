"""Trains `gpt2` for a time, and `speedrun` for a third of it, on the same tokens."""

import random
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from benchmarks.kernels import print_slowest_kernels
from benchmarks.race import Contender, Options, race
from benchmarks.runs import begun, finish, scores, write_rows
from benchmarks.tables import duration, print_table
from zoo.base.errors import ZooError
from zoo.config.values import choose
from zoo.quantize.models import count_weights
from zoo.tokenizer import Tokenizer

END = "<|endoftext|>"
SECONDS = {"speedrun": 40, "gpt2": 120}
LONGEST_FILE = 200_000  # Longer ones are mostly tables.
# On the CPU and on a GPU: the models' size, the text's bytes and the vocabulary.
SIZES = (("tiny", 8_000_000, 512), ("124m", 105_000_000, 32_768))
# The recipes' own batches and rates at 124m are for runs of hours.
TUNED: dict[str, dict[str, float]] = {
    "speedrun": {
        "train.batch_size": 24,
        "optimizer.matrices.lr": 0.015,
        "optimizer.embedding.lr": 0.15,
        "optimizer.others.lr": 2e-3,
    },
    "gpt2": {"train.batch_size": 16, "train.accumulate": 1, "optimizer.all.lr": 1e-3},
}


def speedrun(options: Options) -> bool:
    """Whether speedrun ends at a loss that is no higher. `--model` chooses one of the two."""
    size, text_bytes, vocabulary = SIZES[options.on_gpu]
    recipes = [choose(options.model, SECONDS, "--model")] if options.model else list(SECONDS)
    with tempfile.TemporaryDirectory() as scratch:
        shared = write_text(Path(scratch), text_bytes, vocabulary) | {"model.size": size}
        print(f"\n{text_bytes / 1e6:,.0f} MB of Python, in a learned vocabulary of {vocabulary:,}")
        tuned = TUNED if options.on_gpu else {}
        losses = [_train(x, shared | tuned.get(x, {}), options) for x in recipes]
    return losses[0] <= losses[-1]


def _train(recipe: str, settings: dict[str, Any], options: Options) -> float:
    """As many steps as fit into its seconds, by the time of the first few."""
    with begun(recipe, settings | {"train.steps": 10_000}, options) as loop:
        race([step := Contender("zoo", loop.advance)], options)
        if options.kernels:
            print_slowest_kernels(step.run, options)
    steps = int(SECONDS[recipe] / step.seconds)
    with begun(recipe, settings | {"train.steps": steps}, options) as loop:
        loop.advance().item()  # It traces the step.
        taken, loss = finish(loop) + step.seconds, scores(loop)["val_loss"]
        tokens = steps * loop.config.train.examples_per_step * loop.config.data.context
        counts = (f"{x:,}" for x in (count_weights(loop.model), steps, tokens))
    row = [recipe, *counts, *map(duration, (step.seconds, taken)), f"{loss:.4f}"]
    print_table(["", "weights", "steps", "tokens", "a step", "in all", "validation loss"], [row])
    return loss


def write_text(folder: Path, size: int, vocabulary: int) -> dict[str, Any]:
    """Installed Python source in a random order, and a tokenizer learned from its first tenth.

    Returns the settings that name them.
    """
    paths = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(0).shuffle(paths)
    texts, total = dict[str, None](), 0
    for path in paths:
        text = path.read_text("utf-8", "ignore")
        if text.strip() and len(text) < LONGEST_FILE and text not in texts:
            texts[text], total = None, total + len(text)
        if total >= size:
            break
    else:
        raise ZooError(f"this Python has {total:,} bytes of packages, and {size:,} are needed.")
    data = write_rows(folder, ({"text": text} for text in texts))
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    learner.decoder = decoders.ByteLevel()
    given = {"special_tokens": [END], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=vocabulary, show_progress=False, **given)
    learner.train_from_iterator(list(texts)[: len(texts) // 10], trainer)
    (folder / "tokenizer").mkdir()
    Tokenizer(learner.to_str(), {"eos_token": END}).save(folder / "tokenizer")
    return {"data.path": data, "data.tokenizer": str(folder / "tokenizer")}
