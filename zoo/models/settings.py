"""Checks a model's settings, and reads them from the config.json of a hub folder.

A bad setting is a ValueError that names it; the caller knows which file it came from.
"""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_args

MAX_LAYERS = 1024
MAX_SIZE = 2**24  # of any other whole number


def check_settings(config: Any, hub_names: Mapping[str, str]) -> None:
    """Each bool, int and float field of the dataclass holds one, within the limits."""
    for field in fields(config):
        value, kinds = getattr(config, field.name), get_args(field.type) or (field.type,)
        most = MAX_LAYERS if field.name == "layers" else MAX_SIZE
        is_number = type(value) in (int, float)
        if value is None and type(None) in kinds:
            continue
        if bool in kinds:
            fits, wanted = type(value) is bool, "true or false"
        elif int in kinds:
            fits = type(value) is int and 1 <= value <= most
            wanted = f"a whole number from 1 to {most:,}"
        elif field.name == "dropout":
            fits, wanted = is_number and 0 <= value < 1, "at least 0 and below 1"
        elif float in kinds:
            fits, wanted = is_number and 0 < value < 1e30 and math.isfinite(value), "above 0"
        else:
            continue
        if not fits:
            other = hub_names.get(field.name, field.name)
            name = field.name if other == field.name else f"{field.name} ({other})"
            raise ValueError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def read_settings(table: Mapping[str, Any], hub_names: Mapping[str, str]) -> dict[str, Any]:
    """The values that the table has, under our names. A null counts as absent."""
    return {ours: table[key] for ours, key in hub_names.items() if table.get(key) is not None}


def write_settings(config: Any, hub_names: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(config, ours) for ours, key in hub_names.items()}


def refuse_variants(table: Mapping[str, Any], supported: Mapping[str, tuple[Any, ...]]) -> None:
    """Settings that would change the model's results in a way that it does not implement."""
    for key, values in supported.items():
        if table.get(key) is not None and table[key] not in values:
            wanted = " or ".join(map(repr, values))
            raise ValueError(f"{key} is {reprlib.repr(table[key])}, and only {wanted} is supported")
