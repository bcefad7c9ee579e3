"""einops for the engine's tensors: after `import engine.einops`, its functions take them too."""

from collections.abc import Sequence
from typing import Any

from einops import einsum, pack, parse_shape, rearrange, reduce, repeat, unpack
from einops._backends import AbstractBackend

from engine.frontend.ops import creation, joining, products
from engine.frontend.tensor import Tensor
from engine.nn.module import Module

__all__ = [
    "Rearrange",
    "Reduce",
    "einsum",
    "pack",
    "parse_shape",
    "rearrange",
    "reduce",
    "repeat",
    "unpack",
]


class _Backend(AbstractBackend):
    """einops finds it among the subclasses of its base."""

    framework_name = "engine"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def arange(self, start: int, stop: int) -> Tensor:
        return creation.arange(start, stop)

    def reduce(self, x: Tensor, operation: str, axes: Sequence[int]) -> Any:
        if operation == "prod":
            for dim in sorted(axes, reverse=True):
                x = x.prod(dim)
            return x
        return getattr(x, {"min": "amin", "max": "amax"}.get(operation, operation))(axes)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(axes)

    def stack_on_zeroth_dimension(self, tensors: Sequence[Tensor]) -> Tensor:
        return joining.stack(tensors)

    def add_axis(self, x: Tensor, new_position: int) -> Tensor:
        return x.unsqueeze(new_position)

    def tile(self, x: Tensor, repeats: Sequence[int]) -> Tensor:
        return x.repeat(repeats)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return joining.cat(tensors, axis)

    def is_float_type(self, x: Tensor) -> bool:
        return x.is_floating_point()

    def einsum(self, pattern: str, *x: Tensor) -> Tensor:
        return products.einsum(pattern, *x)


class Rearrange(Module):
    _shown = ("pattern", "axes_lengths")

    def __init__(self, pattern: str, **axes_lengths: int) -> None:
        super().__init__()
        self.pattern, self.axes_lengths = pattern, axes_lengths

    def forward(self, input: Tensor) -> Any:
        return rearrange(input, self.pattern, **self.axes_lengths)


class Reduce(Module):
    _shown = ("pattern", "reduction", "axes_lengths")

    def __init__(self, pattern: str, reduction: str, **axes_lengths: int) -> None:
        super().__init__()
        self.pattern, self.reduction, self.axes_lengths = pattern, reduction, axes_lengths

    def forward(self, input: Tensor) -> Any:
        return reduce(input, self.pattern, self.reduction, **self.axes_lengths)
