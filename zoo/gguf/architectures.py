"""Finds the family of a GGUF file, and reads and writes its settings by that family's form."""

import reprlib
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from zoo.base.errors import ZooError
from zoo.gguf.file import GGUFFile
from zoo.models import FAMILIES, family_of
from zoo.models.base import Settings
from zoo.models.decoders.gguf.description import Description
from zoo.models.decoders.gguf.form import GGUFForm
from zoo.models.decoders.gguf.rope import FACTORS, LONG, SHORT

ROTARY_TENSORS = (FACTORS, SHORT, LONG)

_TYPES = {
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}


def form_of(config: Settings) -> GGUFForm:
    family = family_of(config)
    if family.gguf is None:
        raise ZooError(f"a {family.name} cannot be written as GGUF. Pass --out with a folder.")
    return family.gguf


def read_config(file: GGUFFile) -> Settings:
    architecture = file.get("general.architecture", str)
    if file.get("general.type", str, "model") == "adapter":
        raise ZooError(
            f"{file.path} is an adapter. Merge it into its model with llama-export-lora."
        )
    known = dict.fromkeys(each.gguf.architecture for each in FAMILIES.values() if each.gguf)
    if architecture not in known:
        raise ZooError(
            f"{file.path} has the architecture {reprlib.repr(architecture)}. "
            f"Choose a model of one of these: {', '.join(known)}."
        )
    factors = {name: _factors(file, name) for name in ROTARY_TENSORS if name in file.tensors}
    shapes = {name: file.shape(name) for name in file.tensors}
    keys = file.settings_under(architecture)
    try:
        config = _build(Description(architecture, keys, factors, shapes))
    except ValueError as error:
        raise ZooError(f"{file.path}: {error}. Choose another model.") from error
    if (tokens := len(file.get("tokenizer.ggml.tokens", list, []))) > config.vocabulary:
        raise file.error(f"it has {tokens:,} tokens, which is more than token_embd.weight has rows")
    return config


def _factors(file: GGUFFile, name: str) -> tuple[float, ...]:
    stored = file.tensors[name].data
    if stored.dtype != np.float32 or stored.ndim != 1 or not np.isfinite(stored).all():
        raise file.error(f"{name} must be a list of finite float32 factors")
    return tuple(stored.tolist())


def _build(description: Description) -> Any:
    """Of the families that share an architecture, the one with most of its marks in the file."""
    candidates = (
        (len(form.marks), family, form)
        for family in FAMILIES.values()
        if (form := family.gguf) and form.architecture == description.architecture
        if all(description.keys.get(key) for key in form.marks)
    )
    _, family, form = max(candidates, key=lambda each: each[0])
    return family.config(**form.settings(description))


def write_config(
    writer: gguf.GGUFWriter, config: Settings, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Refuses a model that llama.cpp would compute otherwise. `shapes` are the file's tensors'."""
    form = form_of(config)
    description = form.describe(config)
    description.shapes.update(shapes)
    try:
        lost = form.lost(config, _build(description))
    except ValueError as error:
        lost = [f"settings ({error})"]
    if lost:
        raise ZooError(
            f"llama.cpp's {form.architecture} has no place for this model's "
            f"{', nor for its '.join(lost)}. Pass --out with a folder."
        )
    for key, value in description.keys.items():
        writer.add_key_value(f"{form.architecture}.{key}", value, _TYPES[type(value)])
    for name, factors in description.factors.items():
        writer.add_tensor(name, np.array(factors, np.float32))
