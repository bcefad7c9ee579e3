"""`zoo eval` for a language model: its loss and perplexity on text or chats."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo import hub
from zoo.cli.console import print_results
from zoo.config.overrides import Overrides, override, read_config
from zoo.config.recipes import find_recipe
from zoo.config.schema import Config
from zoo.data.text.corpus import load_corpus
from zoo.data.text.files import scored_files
from zoo.data.text.splits import Split, whole
from zoo.devices.hardware import choose_device, choose_dtype
from zoo.devices.placement import Placement
from zoo.errors import ZooError
from zoo.loading import load
from zoo.runs.folder import RunFolder
from zoo.tasks.language import LanguageModelling, report_losses
from zoo.tasks.model_builder import ModelBuilder, sequence_length
from zoo.tasks.perplexity import Scorer


def score_command(
    folder: RunFolder,
    device: str | None,
    quantize: str | None,
    flags: Mapping[str, Any],
    as_json: bool,
) -> None:
    config = on_device(_settings(folder), device, flags)
    placement = Placement(config.train.device)
    context = sequence_length(config.data.context, ModelBuilder(config, folder.path).source.context)
    if flags["data.path"] is not None:
        patterns = config.data.files if "data.files" in flags else ["*"]  # Not the run's own.
        split = _all_of(config, patterns, folder.path, context)
    elif folder.config.exists():
        if context != folder.read_config().data.context:  # It decided what the run held out.
            raise ZooError("a run's validation data has its own context. Pass --data as well.")
        split = LanguageModelling(config, folder.path, placement).validation
    else:
        raise ZooError("pass --data with the text or chats to score the model on.")
    if not split.examples:
        raise ZooError(
            "there is nothing to score: the run held no data out, or no chat has an answer within "
            f"{context:,} tokens. Pass other --data, or a longer --context."
        )
    report_losses(context, split)
    began = time.perf_counter()
    # A run keeps the float32 weights that it validated with. A published model takes half the room.
    is_narrow = config.train.dtype == "bf16" and not folder.config.exists()
    model = load(folder.path, config.train.device, "bf16" if is_narrow else "fp32", quantize)
    scorer = Scorer(model, placement, config.train.dtype)
    metrics = scorer.score(split, config.eval.batch_size, context)
    seconds = time.perf_counter() - began
    results = {
        **metrics,
        "tokens": scorer.tokens,
        "method": (
            f"the answers of chats, each alone and within {context:,} tokens"
            if split.corpus.chats
            else f"consecutive windows of {context:,} tokens, with no overlap"
        ),
        "examples": split.examples,
        "seconds": seconds,
        "items_per_second": split.examples / seconds,
        "device": config.train.device,
        "dtype": config.train.dtype,
        **({"quantize": quantize} if quantize else {}),
    }
    print_results(results, as_json)


def on_device(saved: Config, device: str | None, flags: Mapping[str, Any]) -> Config:
    """The settings with the flags, for this machine: not the device or dtype that a run had."""
    device = choose_device(device or "auto")
    chosen = {"train.device": device, "train.dtype": choose_dtype(flags["train.dtype"], device)}
    return override(saved, Overrides(flags={**flags, **chosen}))


def _settings(folder: RunFolder) -> Config:
    """A run's own, or else those that a fine-tuning run would validate with."""
    if os.path.isfile(folder.config):
        return folder.read_config()
    return read_config(find_recipe("gpt2"), ["from"])


def _all_of(config: Config, patterns: Sequence[str], folder: Path, context: int) -> Split:
    """Or, in a folder that sets some files aside for validation, all of those."""
    data = config.data
    files = scored_files(data.paths, patterns)
    corpus = load_corpus(files, hub.read_tokenizer(folder), data.special_tokens)
    return whole(corpus, context, data.separate_documents)
