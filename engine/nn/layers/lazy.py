"""Layers that take their input's size from their first call, or from a loaded state.

Until then their tensors are empty. They stay the same objects, so an optimizer may have them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from engine.frontend.tensor import Tensor
from engine.nn.layers import convolution, dense, norms
from engine.nn.module import Module


class _Lazy(Module):
    """It comes first among the bases of a class, and the layer that it becomes second."""

    _dim = 1  # of the input, whose size is the layer's first argument

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)  # type: ignore[call-arg]
        self._arguments = args, kwargs

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._become(input.size(self._dim))
        return self.forward(input, *args, **kwargs)

    def _expect(self, state: Mapping[str, Tensor], prefix: str) -> None:
        if (known := state.get(f"{prefix}weight", state.get(f"{prefix}running_mean"))) is not None:
            self._become(known.size(min(1, known.ndim - 1)) * getattr(self, "groups", 1))

    def _become(self, size: int) -> None:
        kind, (args, kwargs) = type(self).__bases__[1], vars(self).pop("_arguments")
        made = kind(size, *args, **kwargs)
        for name, tensor in (*self.named_parameters(), *self.named_buffers()):
            tensor.data = getattr(made, name).detach().to(tensor)
        for name in {"in_features", "in_channels", "num_features"} & set(vars(made)):
            setattr(self, name, size)
        self.__class__ = kind


class LazyLinear(_Lazy, dense.Linear):
    _dim = -1


class LazyConv1d(_Lazy, convolution.Conv1d):
    _dim = -2


class LazyConv2d(_Lazy, convolution.Conv2d):
    _dim = -3


class LazyConv3d(_Lazy, convolution.Conv3d):
    _dim = -4


class LazyBatchNorm1d(_Lazy, norms.BatchNorm1d):
    pass


class LazyBatchNorm2d(_Lazy, norms.BatchNorm2d):
    pass


class LazyBatchNorm3d(_Lazy, norms.BatchNorm3d):
    pass
