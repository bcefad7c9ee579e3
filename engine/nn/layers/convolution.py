"""Convolution layers and their transposes, in one to three dimensions."""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.dtypes import DType
from engine.base.errors import ShapeError
from engine.frontend.attributes import DeviceLike
from engine.frontend.ops.creation import empty
from engine.frontend.tensor import Tensor
from engine.nn import functional as F
from engine.nn.functional.convolution import padding_pairs, spans, transposed_sizes
from engine.nn.functional.norms import check_groups
from engine.nn.functional.operands import Sizes, one_of, per_dimension
from engine.nn.layers.dense import reset_by_fan_in
from engine.nn.module import Module
from engine.nn.parameter import Parameter


class _Filters(Module):
    """The settings and parameters that convolutions share with their transposes."""

    _rank: int
    transposed: bool

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        check_groups(in_channels, groups)
        check_groups(out_channels, groups)
        one_of(padding_mode, ("zeros", "reflect", "replicate", "circular"), "padding_mode")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_dimension(kernel_size, self._rank, "kernel_size")
        self.stride = per_dimension(stride, self._rank, "stride")
        self.dilation = per_dimension(dilation, self._rank, "dilation")
        pairs = padding_pairs(padding, spans(self.kernel_size, self.dilation), self.stride)
        self.padding = padding if isinstance(padding, str) else tuple(pair[0] for pair in pairs)
        self.padding_mode = padding_mode
        self.output_padding = (0,) * self._rank
        first, second = (
            (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        )
        shape = first, second // groups, *self.kernel_size
        self.weight = Parameter(empty(shape, device=device, dtype=dtype))
        offsets = Parameter(empty(out_channels, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", offsets)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_by_fan_in(self.weight, self.bias)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        usual = {"padding": zeros, "dilation": ones, "output_padding": zeros, "groups": 1}
        unusual = [name for name, value in usual.items() if getattr(self, name) != value]
        parts = [f"{name}={getattr(self, name)}" for name in ("kernel_size", "stride", *unusual)]
        parts += ["bias=False"] if self.bias is None else []
        parts += [f"padding_mode={self.padding_mode}"] if self.padding_mode != "zeros" else []
        return f"{self.in_channels}, {self.out_channels}, {', '.join(parts)}"


class _Conv(_Filters):
    transposed = False

    def forward(self, input: Tensor) -> Tensor:
        padding: Sizes | str = self.padding
        if self.padding_mode != "zeros":
            pairs = padding_pairs(padding, spans(self.kernel_size, self.dilation), self.stride)
            amounts = [amount for pair in reversed(pairs) for amount in pair]
            input, padding = F.pad(input, amounts, self.padding_mode), 0
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self._rank - 1]
        return convolve(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


class _ConvTranspose(_Filters):
    transposed = True
    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        one_of(padding_mode, ("zeros",), "a transposed convolution's padding_mode")
        geometry = kernel_size, stride, per_dimension(padding, self._rank, "padding", 0), dilation
        super().__init__(in_channels, out_channels, *geometry, groups, bias, "zeros", device, dtype)
        self.output_padding = per_dimension(output_padding, self._rank, "output_padding", 0)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> list[int]:
        span = spans(self.kernel_size, self.dilation)
        least = transposed_sizes(input.shape, span, self.stride, self.padding)
        if len(output_size) in (self._rank, input.ndim):
            extra = [a - b for a, b in zip(output_size[-self._rank :], least, strict=True)]
            if all(0 <= more < step for more, step in zip(extra, self.stride, strict=True)):
                return extra
        raise ShapeError(
            f"output_size is {list(output_size)}, but this input gives {list(least)} "
            f"or up to one less than the stride, {self.stride}, more"
        )

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = (
            self.output_padding if output_size is None else self._padding_for(input, output_size)
        )
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[self._rank - 1]
        return convolve(input, self.weight, self.bias, *settings)


class Conv1d(_Conv):
    _rank = 1


class Conv2d(_Conv):
    _rank = 2


class Conv3d(_Conv):
    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    _rank = 3
