"""Where each of a module's tensors goes under a strategy of `Module.shard`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.base.errors import ShapeError
from engine.base.placement import REPLICATED, Placement, Sharding, Split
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


def shardings(module: Module, strategy: str, mesh: tuple[int, ...]) -> dict[int, Sharding]:
    """By the id of each parameter and buffer. A mesh's second axis takes the "tensor" strategy."""
    if strategy not in STRATEGIES:
        raise ShapeError(f"the strategy is {strategy!r}; use one of {', '.join(STRATEGIES)}")
    cut = _cut(module, mesh[-1]) if strategy == "tensor" or mesh[1:] else {}
    weights = {id(x) for child in module.modules() for x in child._shardable()}

    def sharding(x: Tensor) -> Sharding:
        inner = cut.get(id(x), REPLICATED)
        if strategy == "tensor" and not mesh[1:]:
            return (inner,)
        is_apart = strategy == "fsdp" and id(x) in weights
        return (_stored_apart(x, mesh[0], inner) if is_apart else REPLICATED, inner)[: len(mesh)]

    return {id(x): sharding(x) for x in (*module.parameters(), *module.buffers())}


def _cut(module: Module, count: int) -> dict[int, Placement]:
    cuts = [pair for child in module.modules() for pair in child.tensor_cuts()]
    if not (cuts or module._may_stay_whole):
        raise ShapeError(
            f"{type(module).__name__} does not say how to split its layers; use the strategy "
            "data or fsdp, or define tensor_cuts in it"
        )
    return {id(x): _as_cut(x, cut, count) for x, cut in cuts}


def _stored_apart(tensor: Tensor, count: int, cut: Placement) -> Placement:
    """Along the first dimension that is not cut and divides evenly, or else the longest."""
    shape = tensor.shape
    free = [dim for dim in range(tensor.ndim) if not (isinstance(cut, Split) and cut.dim == dim)]
    if not free:
        return REPLICATED
    dim = min(free, key=lambda d: -shape[d] if shape[d] % count else -tensor.numel())
    return replace(Split.even(dim, shape[dim], count), weak=True)


def _as_cut(tensor: Tensor, cut: Cut, count: int) -> Split:
    if not 0 <= cut.dim < tensor.ndim or tensor.shape[cut.dim] % (cut.unit * cut.runs):
        raise ShapeError(f"{cut} does not fit a tensor of shape {list(tensor.shape)}")
    return Split.even(cut.dim, tensor.shape[cut.dim], count, cut.unit, cut.runs)
