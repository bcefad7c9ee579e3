"""Writes a model as a folder in the hub's format or as a GGUF file, with all that it came with."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo import lora
from zoo.base.errors import ZooError
from zoo.files.atomic import check_unused, new_folder, write_atomically
from zoo.files.json_file import write_object
from zoo.gguf import writing
from zoo.gguf.file import is_gguf
from zoo.hub.architectures import PREPROCESSOR_FILES
from zoo.hub.cards import Lineage, card_files
from zoo.hub.inputs import write_inputs
from zoo.hub.origins import MAX_SIDE_BYTES, PART_KEY, RUN_SIDE_FILES, WEIGHT_SUFFIXES
from zoo.hub.weights import write_weights
from zoo.models.base import Model, Settings
from zoo.models.decoders.interface import LanguageModel, LanguageSettings
from zoo.models.images.interface import ImageModel, ImageSettings
from zoo.models.images.preprocessor import write_preprocessor
from zoo.models.origin import Origin, origin_of
from zoo.models.settings import RUN_MARK, WEIGHTS_KEY, updated_settings
from zoo.tokenizer import Tokenizer

_OTHER_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".xz", ".zst", ".bz2", ".json")
_END = "eos_token_id"

log = logging.getLogger(__name__)


def check_destination(path: Path) -> None:
    if is_gguf(path):
        if os.path.lexists(path):
            raise ZooError(f"{path} already exists. Choose another --out.")
        return
    check_unused(path)
    if path.suffix.lower() in (*WEIGHT_SUFFIXES, *_OTHER_SUFFIXES) and not path.is_dir():
        raise ZooError(
            f"{path} names a {path.suffix} file, and zoo writes only a folder of safetensors or a "
            f"GGUF file. Pass --out {path.with_suffix('')} or --out {path.with_suffix('.gguf')}."
        )


def write_model(
    model: Model,
    tokenizer: Tokenizer | None,
    path: str | os.PathLike[str],
    lineage: Lineage | None = None,
    mixture: str | None = None,
) -> None:
    """Makes a folder that transformers or timm loads, or a GGUF file if the name ends in .gguf. It
    appears whole or not at all, and only where there is nothing to lose.

    Adapters are written merged and quantized matrices unpacked. The model itself stays as it is.
    `mixture` is for a GGUF file, and one of `zoo.gguf.quantizing.MIXTURES`.
    """
    path, origin = Path(path), origin_of(model)
    if not isinstance(model, Model):
        raise ZooError(
            f"a {type(model).__name__} has no format that other libraries read. Save its "
            "state_dict() with engine.save."
        )
    check_destination(path)
    dtype = model.dtype
    weights = lora.plain_weights(model, dtype)
    if is_gguf(path):
        if not isinstance(model, LanguageModel):
            raise ZooError("only language models are written as GGUF. Pass --out with a folder.")
        if not tokenizer:
            raise ZooError("a GGUF file holds the tokenizer too. Pass it to zoo.save.")
        writing.write_model(model, weights, tokenizer, path, mixture)
        return
    precision = dict.fromkeys(("dtype", "torch_dtype"), str(dtype).rpartition(".")[2])
    config = model.config
    if isinstance(model, ImageModel):
        config, weights = model.published(weights)
    with new_folder(path) as scratch:
        _write_side_files(config, origin, scratch)
        for name, content in card_files(config, tokenizer, origin, lineage or Lineage()).items():
            write_atomically(scratch / name, content)
        describe(config, tokenizer, origin, scratch, precision | write_inputs(origin.inputs))
        write_weights(model, weights, scratch)


def describe_run(
    config: Settings, tokenizer: Tokenizer | None, origin: Origin, folder: Path
) -> None:
    """All of a hub folder but the weights. A run's have zoo's names, in whose place transformers
    would draw random ones, so it is sent to a file that does not exist. timm has no such key."""
    own: dict[str, Any] = dict.fromkeys(("dtype", "torch_dtype"), "float32")
    if origin.adapts_part:
        own[PART_KEY] = True
    if "model_type" in config.to_hub():
        own[WEIGHTS_KEY] = RUN_MARK
    _write_side_files(config, origin, folder / RUN_SIDE_FILES)
    describe(config, tokenizer, origin, folder, own)


def describe(
    config: Settings,
    tokenizer: Tokenizer | None,
    origin: Origin,
    folder: Path,
    own: Mapping[str, Any],
) -> None:
    """config.json comes last: a run that has it counts as described."""
    settings = updated_settings(origin.settings, origin.architecture, config)
    generation = dict(origin.generation)
    if tokenizer:
        tokenizer.save(folder)
        ids = tokenizer.hub_token_ids()
        ends = set(_end_tokens(generation) or _end_tokens(settings))
        if not ends <= set(_end_tokens(ids)):  # It is not the model's old tokenizer.
            settings, generation = settings | ids, generation | ids
        elif ends != set(_end_tokens(ids)):  # Such as a template's end of turn.
            generation[_END] = ids[_END]
        if "pad_token_id" in (stated := config.to_hub()):  # It changes what the model learns.
            settings["pad_token_id"] = origin.settings.get("pad_token_id", stated["pad_token_id"])
        known = {key: settings[key] for key in ids if settings.get(key) is not None}
        settings, generation = ids | settings, ids | known | generation
    elif not origin.settings and isinstance(config, LanguageSettings):
        settings |= dict.fromkeys(("bos_token_id", _END))  # Or transformers takes the original's.
    if origin.generation or (generation and isinstance(config, LanguageSettings)):
        write_object(folder / "generation_config.json", generation)
    is_told = any((folder / name).exists() for name in PREPROCESSOR_FILES)
    if isinstance(config, ImageSettings) and not (config.is_written_for_timm or is_told):
        write_object(folder / PREPROCESSOR_FILES[1], write_preprocessor(config))
    write_object(folder / "config.json", {**settings, **own})


def _end_tokens(table: Mapping[str, Any]) -> list[int]:
    given = table.get(_END)
    return [each for each in (given if isinstance(given, list) else [given]) if type(each) is int]


def _write_side_files(config: Settings, origin: Origin, folder: Path) -> None:
    if origin.left_out:
        log.warning(
            f"Side files are kept up to {MAX_SIDE_BYTES // 2**20} MiB in all, and links to other "
            f"folders are not followed. Copy these from {origin.path} yourself: "
            f"{', '.join(origin.left_out)}."
        )
    before, outdated = origin.architecture, set[str]()
    if isinstance(config, ImageSettings) and before and not config.sees_as(before):
        outdated.update(PREPROCESSOR_FILES)
    for name, content in origin.files.items():
        if name not in outdated:
            write_atomically(folder / name, content)
