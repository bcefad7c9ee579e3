"""How a file format names a model's weights."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from engine import Tensor, nn
from zoo.base.errors import ZooError


class GroupForm(Protocol):
    """How a file holds a layer whose tensors are not ours one for one. Names here are the part
    after the layer's own."""

    def store(self, layer: nn.Module, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The file's tensors, from ours."""

    def load(
        self, layer: nn.Module, part: str, read: Callable[[str], Tensor]
    ) -> Tensor | nn.QuantizedMatrix | list[Tensor]:
        """One of ours, from the file's. A list is its parts from the top, which may be packed."""


@dataclass(frozen=True)
class WeightNames:
    """Each linear layer of ours is one of theirs, so peft's adapters fit both."""

    # Their name for each of our layers, or for a single tensor, with {} for each number in it.
    # None if we use theirs.
    layers: Mapping[str, str] | None = None
    # Substitutions that turn the names of other writers into the usual ones, in order.
    renamed: Mapping[str, str] = field(default_factory=dict)
    transposed: tuple[str, ...] = ()  # the endings of the names of matrices [inputs, outputs]
    ignored: tuple[str, ...] = ()  # the endings of those that are read past, unless we have them
    # Substitutions that turn a layer's name in the files into that of the library's module.
    modules: Mapping[str, str] = field(default_factory=dict)
    whole_modules: Mapping[str, str] = field(default_factory=dict)  # in one that also sees
    skipped: str = ""  # a pattern of the starts of the names of parts that we lack, such as vision
    # By the last part of a layer's name, the forms that it comes in. The first is written.
    groups: Mapping[str, tuple[GroupForm, ...]] = field(default_factory=dict)

    def layer(self, ours: str) -> str:
        if self.layers is None:
            return ours
        if (pattern := self.layers.get(ours, self.layers.get(_pattern(ours)))) is None:
            raise ZooError(
                f"the format has no place for {ours}, which the model was not built with."
            )
        return pattern.format(*re.findall(r"\b\d+\b", ours))

    def tensor(self, ours: str) -> str:
        if self.layers is None or ours in self.layers or _pattern(ours) in self.layers:
            return self.layer(ours)
        layer, _, part = ours.rpartition(".")
        return f"{self.layer(layer)}.{part}"

    def has(self, ours: str) -> bool:
        """Whether the format has a tensor that is this one of ours."""
        spellings = (ours, ours.rpartition(".")[0])
        keys = (*spellings, *map(_pattern, spellings))
        return self.layers is None or any(each in self.layers for each in keys)

    def module(self, ours: str) -> str:
        """The library's name for a layer, which is peft's."""
        name = self.layer(ours)
        for pattern, replacement in self.modules.items():
            name = re.sub(pattern, replacement, name)
        return name

    def usual(self, stored: str) -> str:
        """A name in a file, as `tensor` would give it."""
        for pattern, replacement in self.renamed.items():
            stored = re.sub(pattern, replacement, stored)
        return stored


def with_backbone(
    prefix: str, backbone: Mapping[str, str], heads: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """A WeightNames' `layers` and `renamed`. Only under a head does transformers put a `prefix`
    before the backbone's names, and it reads files of either kind."""
    tops = "|".join(sorted({name.partition(".")[0] for name in backbone.values()}))
    own = f"{prefix}." if heads else ""
    renamed = {
        rf"^(?:{prefix}\.)?({tops})\.": rf"{own}\1.",
        r"\.gamma$": ".weight",  # as TensorFlow named them
        r"\.beta$": ".bias",
    }
    return {ours: own + theirs for ours, theirs in backbone.items()} | dict(heads), renamed


def _pattern(name: str) -> str:
    return re.sub(r"\b\d+\b", "{}", name)
