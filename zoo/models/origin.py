"""What a model's checkpoint held beside its weights and its tokenizer.

A loaded model carries it, and a run keeps it, so that whatever is written later has it too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Origin:
    """The default is that of a model built in code."""

    path: str = ""
    architecture: Any = None  # what `settings` were taken to mean
    settings: Mapping[str, Any] = field(default_factory=dict)  # config.json, with every key
    generation: Mapping[str, Any] = field(default_factory=dict)  # as in generation_config.json
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # such as the licence
    left_out: tuple[str, ...] = ()  # the side files that are too large, or links to elsewhere
    is_part: bool = False  # whether the checkpoint also has parts that see or hear
    adapts_part: bool = False  # whether that one, or the one that this run began with, has
    inputs: Mapping[str, Any] = field(default_factory=dict)  # how its run read them


def origin_of(model: object) -> Origin:
    origin: Origin = getattr(model, "origin", Origin())
    return origin
