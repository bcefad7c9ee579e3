"""`zoo export`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import engine
from engine import nn
from zoo import hub, lora
from zoo.base.errors import ZooError
from zoo.cli.console import print_results
from zoo.config.values import choose
from zoo.devices.hardware import DTYPES
from zoo.gguf.file import is_gguf
from zoo.gguf.quantizing import MIXTURES
from zoo.loading import find_for_export, load_for_export, load_tokenizer
from zoo.loading.lineage import lineage_of
from zoo.loading.stacked import has_adapters, load_stacked
from zoo.models.base import Model
from zoo.quantize.models import count_weights, packed_matrices
from zoo.runs import base_model
from zoo.runs.folder import RunFolder
from zoo.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def export_command(
    name: str,
    code: Sequence[str],
    out: Path,
    dtype: str | None,
    quantize: str | None,
    adapter: bool,
    as_json: bool,
) -> None:
    if quantize and adapter:
        raise ZooError("adapters are not written quantized. Leave out --quantize or --adapter.")
    if quantize and not is_gguf(out):
        raise ZooError(f"only GGUF files are written quantized. Pass --out {out}.gguf.")
    quantize = quantize and choose(quantize, MIXTURES, "quantize")
    hub.check_destination(out)
    write = _write_adapter if adapter else partial(_write_model, quantize=quantize)
    count = write(name, find_for_export(name, code), out, dtype)
    files = [each for each in out.rglob("*") if each.is_file()] if out.is_dir() else [out]
    size = sum(file.stat().st_size for file in files)
    place = "folder" if out.is_dir() else "file"
    print_results({place: str(out), "weights": count, "bytes": size}, as_json)


def _write_model(
    name: str, source: RunFolder, out: Path, dtype: str | None, quantize: str | None
) -> int:
    """Returns the number of weights."""
    model = _portable(name, load_for_export(source, dtype))
    if packed_matrices(model):
        fate = "rounded again, and lose more" if quantize else "written unpacked, in more room"
        log.info(f"The quantized weights are {fate}.")
        hub.check_room(model.config, "cpu", model.dtype)
    hub.write_model(model, _tokenizer(model, source), out, lineage_of(source), quantize)
    adapters = (each for key, each in model.named_parameters() if lora.is_adapter(key))
    return count_weights(model) - sum(each.numel() for each in adapters)


def _write_adapter(name: str, source: RunFolder, out: Path, dtype: str | None) -> int:
    stored = DTYPES.get(choose(dtype or "auto", ("auto", *DTYPES), "dtype"), engine.float32)
    if not has_adapters(source):
        raise ZooError(f"{name} has no adapters. Train with --lora, or leave out --adapter.")
    adapted, lineage, first = load_stacked(source)
    model, kept = _portable(name, adapted), first.base_files
    if not (lineage.is_published or os.path.exists(lineage.base)) and kept.exists():
        log.warning(f"{lineage.base} is gone, so the adapter names the run's copy, {kept}.")
        lineage = replace(lineage, base=os.path.abspath(kept))
    elif not (lineage.is_published or base_model.is_published(Path(lineage.base))):
        log.warning(
            f"peft cannot load {lineage.base}, which this adapts. Give it the folder that "
            "`zoo export` makes of that model."
        )
    base = hub.read_config(kept) if kept.exists() else None
    hub.write_adapter(model, _tokenizer(model, source), out, lineage, base, stored)
    frozen = lora.base_weights(model)
    return sum(each.numel() for key, each in model.named_parameters() if key not in frozen)


def _portable(name: str, model: nn.Module) -> Model:
    if not isinstance(model, Model):
        raise ZooError(
            f"{name} holds a {type(model).__name__}, which no other library has. Its weights are "
            "in the run's model.safetensors."
        )
    return model


def _tokenizer(model: Model, source: RunFolder) -> Tokenizer | None:
    return load_tokenizer(source.path) if model.kind in ("decoder", "encoder") else None
