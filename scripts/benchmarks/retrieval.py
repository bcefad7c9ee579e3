"""Makes an embedder of an encoder in zoo and in sentence-transformers, on questions in SQuAD's
format, and lets each search held-out passages."""

import json
import random
import tempfile
from pathlib import Path

import datasets
import numpy as np
import sentence_transformers as library
from sentence_transformers.sentence_transformer import losses, modules

from benchmarks.race import Options
from benchmarks.runs import begun, finish, scores, write_rows
from benchmarks.tables import print_table
from zoo import hub
from zoo.base.errors import ZooError
from zoo.config.schema import Config

HELD_OUT = 0.4  # Of the passages.
CONTEXT = 128
TOLERANCE = 0.02  # Of the recall at 1.

Rows = list[dict[str, str]]


def retrieval(options: Options) -> bool:
    if not options.data:
        raise ZooError("embed needs --data with a file in SQuAD's format, such as xquad.en.json.")
    model, (train, held_out) = options.model or "distilbert", read_rows(Path(options.data))
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"finetune.model": model, "data.context": CONTEXT}
        settings |= {"train.epochs": options.epochs or 1, "train.batch_size": options.batch_size}
        settings["data.path"] = write_rows(Path(scratch), train)
        settings["data.validation_path"] = write_rows(Path(scratch), held_out, "held_out")
        with begun("embed", settings, options) as loop:
            config, steps, found = loop.config, loop.schedule.steps, {"before": scores(loop)}
            finish(loop)
            found["zoo"] = scores(loop)
        peer = _train_peer(config, steps, train, scratch, options)
    found["sentence-transformers"] = _recalls(peer, held_out)
    passages = len({row["positive"] for row in held_out})
    print(f"\n{model} after {steps} steps: {len(held_out)} questions search {passages} passages")
    rows = [[name, *(f"{x[f'recall_at_{k}']:.1%}" for k in (1, 10))] for name, x in found.items()]
    print_table(["", "recall at 1", "at 10"], rows)
    return found["zoo"]["recall_at_1"] >= found["sentence-transformers"]["recall_at_1"] - TOLERANCE


def read_rows(path: Path) -> tuple[Rows, Rows]:
    """To train on, and held out. A passage's questions stay together."""
    passages = [x for each in json.loads(path.read_bytes())["data"] for x in each["paragraphs"]]
    random.Random(0).shuffle(passages)
    cut = round(HELD_OUT * len(passages))
    train, held_out = (
        [
            {"anchor": x["question"], "positive": each["context"]}
            for each in part
            for x in each["qas"]
        ]
        for part in (passages[cut:], passages[:cut])
    )
    return train, held_out


def _train_peer(
    config: Config, steps: int, rows: Rows, scratch: str, options: Options
) -> library.SentenceTransformer:
    """Its sampler keeps a passage from being its own negative, as zoo's loss does."""
    encoder = modules.Transformer(str(hub.resolve(config.finetune.model)), max_seq_length=CONTEXT)
    pooling = modules.Pooling(encoder.get_embedding_dimension(), "mean")
    model = library.SentenceTransformer(modules=[encoder, pooling], device=options.peer)
    arguments = library.SentenceTransformerTrainingArguments(
        scratch,
        max_steps=steps,
        per_device_train_batch_size=config.train.batch_size,
        learning_rate=config.optimizer["all"].arguments["lr"],
        batch_sampler="no_duplicates",
        bf16=options.dtype == "bf16",
        use_cpu=not options.on_gpu,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data, loss = datasets.Dataset.from_list(rows), losses.MultipleNegativesRankingLoss(model)
    library.SentenceTransformerTrainer(model, arguments, data, loss=loss).train()
    return model


def _recalls(model: library.SentenceTransformer, rows: Rows) -> dict[str, float]:
    passages = list(dict.fromkeys(row["positive"] for row in rows))
    questions = [row["anchor"] for row in rows]
    cosines = model.similarity(model.encode(questions), model.encode(passages)).numpy()
    own = cosines[np.arange(len(rows)), [passages.index(row["positive"]) for row in rows]]
    ranks = (cosines >= own[:, None]).sum(1)
    return {f"recall_at_{most}": float(np.mean(ranks <= most)) for most in (1, 10)}
