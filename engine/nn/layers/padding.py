"""Layers that pad the last one or two dimensions."""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.errors import ShapeError
from engine.frontend.tensor import Tensor
from engine.nn import functional as F
from engine.nn.module import Module


class _Pad(Module):
    _shown = ("padding",)
    _rank: int
    _mode = "constant"
    value = 0.0

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        self.padding = (padding,) * 2 * self._rank if isinstance(padding, int) else tuple(padding)
        if len(self.padding) != 2 * self._rank:
            raise ShapeError(f"padding is {padding}; give one number, or {2 * self._rank}")

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPad):
    _rank = 1


class ConstantPad2d(_ConstantPad):
    _rank = 2


class ZeroPad1d(_Pad):
    _rank = 1


class ZeroPad2d(_Pad):
    _rank = 2


class ReflectionPad1d(_Pad):
    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    _rank, _mode = 2, "reflect"


class ReplicationPad1d(_Pad):
    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    _rank, _mode = 2, "replicate"
