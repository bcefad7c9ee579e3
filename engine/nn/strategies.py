"""Where each of a module's tensors goes under a strategy of `Module.shard`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.base.errors import ShapeError
from engine.base.placement import REPLICATED, Placement, Split
from engine.frontend.tensor import Tensor

if TYPE_CHECKING:
    from engine.nn.module import Module

STRATEGIES = ("data", "fsdp", "tensor")


@dataclass(frozen=True)
class Cut:
    """How the "tensor" strategy splits a tensor: along `dim`, in whole units such as heads.

    With `runs`, the dimension holds that many matrices end to end, and each is split alike.
    """

    dim: int
    unit: int = 1
    runs: int = 1


def placements(module: Module, strategy: str, count: int) -> dict[int, Placement]:
    """By the id of each parameter and buffer."""
    if strategy not in STRATEGIES:
        raise ShapeError(f"the strategy is {strategy!r}; use one of {', '.join(STRATEGIES)}")
    tensors = (*module.parameters(), *module.buffers())
    chosen: dict[int, Placement] = dict.fromkeys(map(id, tensors), REPLICATED)
    if strategy == "fsdp":
        chosen |= {id(x): _stored_apart(x, count) for x in module.parameters() if x.ndim}
    if strategy == "tensor":
        cuts = [pair for child in module.modules() for pair in child.tensor_cuts()]
        if not cuts:
            raise ShapeError(
                f"{type(module).__name__} does not say how to split its layers; use the strategy "
                "data or fsdp, or define tensor_cuts in it"
            )
        chosen |= {id(x): _as_cut(x, cut, count) for x, cut in cuts}
    return chosen


def _stored_apart(tensor: Tensor, count: int) -> Split:
    """Along the first dimension that divides evenly, or else the longest."""
    shape = tensor.shape
    dim = min(range(tensor.ndim), key=lambda d: -shape[d] if shape[d] % count else -tensor.numel())
    return replace(Split.even(dim, shape[dim], count), weak=True)


def _as_cut(tensor: Tensor, cut: Cut, count: int) -> Split:
    if not 0 <= cut.dim < tensor.ndim or tensor.shape[cut.dim] % (cut.unit * cut.runs):
        raise ShapeError(f"{cut} does not fit a tensor of shape {list(tensor.shape)}")
    return Split.even(cut.dim, tensor.shape[cut.dim], count, cut.unit, cut.runs)
