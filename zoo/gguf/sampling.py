"""A GGUF file's sampling defaults, under the keys that generation_config.json has for them."""

from collections.abc import Mapping
from typing import Any

import gguf

from zoo.gguf.file import GGUFFile
from zoo.models.decoders.gguf.description import decimal

_PREFIX = "general.sampling."
_KEYS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
    "xtc_probability": ("xtc_probability", float),
    "mirostat": ("mirostat", int),
}


def read_sampling(file: GGUFFile) -> dict[str, Any]:
    table = {
        name: decimal(value) if kind is float else value
        for name, (key, kind) in _KEYS.items()
        if (value := file.get(_PREFIX + key, kind, None)) is not None
    }
    if table.get("temperature", 1) <= 0:
        return {name: table[name] for name in table if name != "temperature"} | {"do_sample": False}
    samples = table.keys() & {"temperature", "top_k", "top_p", "min_p"}
    return table | {"do_sample": True} if samples else table


def write_sampling(writer: gguf.GGUFWriter, generation: Mapping[str, Any]) -> None:
    table = {**generation, **({"temperature": 0} if generation.get("do_sample") is False else {})}
    for name, (key, kind) in _KEYS.items():
        if type(value := table.get(name)) in (int, float) and abs(table[name]) < 2**31:
            (writer.add_float32 if kind is float else writer.add_int32)(_PREFIX + key, kind(value))
