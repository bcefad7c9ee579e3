"""Cutting images into sliding patches, putting those together, and undoing a max pool."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.base.errors import ShapeError
from engine.frontend.ops.operands import wrap
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.graph.gradients import differentiate
from engine.graph.node import tracking
from engine.nn.functional.operands import Sizes, check_spatial, floating, named, per_dimension
from engine.nn.functional.padding import pad


class _Window(NamedTuple):
    size: int
    dilation: int
    padding: int
    stride: int


def _windows(size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> list[_Window]:
    sizes, dilations = per_dimension(size, 2, "kernel_size"), per_dimension(dilation, 2, "dilation")
    paddings, strides = per_dimension(padding, 2, "padding", 0), per_dimension(stride, 2, "stride")
    return list(map(_Window, sizes, dilations, paddings, strides))


def _patches(image: Tensor, windows: Sequence[_Window]) -> Tensor:
    x = pad(image, [window.padding for window in reversed(windows) for _ in range(2)])
    for dim, (size, dilation, _, stride) in enumerate(windows, image.ndim - 2):
        if (span := dilation * (size - 1) + 1) > x.shape[dim]:
            raise ShapeError(f"a patch spans {span}, but the padded image only {x.shape[dim]}")
        x = x.unfold(dim, span, stride)[..., ::dilation]
    return x.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2).clone()


@recorded
def unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """[batch, channels, height, width] to [batch, channels × a patch's pixels, patches]."""
    check_spatial(input._node, 2, "unfold")
    return _patches(input, _windows(kernel_size, dilation, padding, stride))


def fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """It adds the patches up where they overlap, which is the gradient of `unfold`."""
    check_spatial(x := floating(input, "fold"), 1, "fold")
    windows = _windows(kernel_size, dilation, padding, stride)
    channels = x.shape[-2] // math.prod(window.size for window in windows)
    shape = (*x.shape[:-2], channels, *per_dimension(output_size, 2, "output_size"))
    with tracking(True):
        image = input.new_zeros(shape).requires_grad_()
        patches = _patches(image, windows)
    if patches.shape != x.shape:
        raise ShapeError(f"fold expects patches {list(patches.shape)}, but got {list(x.shape)}")
    return wrap(differentiate([patches._node], [x], [image._node])[image._node])


def _unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    output_size: Sequence[int] | None,
) -> Tensor:
    check_spatial(input._node, rank, f"max_unpool{rank}d")
    if indices.shape != input.shape:
        raise ShapeError(f"the indices need shape {list(input.shape)}, not {list(indices.shape)}")
    sizes, paddings = (
        per_dimension(kernel_size, rank, "kernel_size"),
        per_dimension(padding, rank, "padding", 0),
    )
    strides = sizes if stride is None else per_dimension(stride, rank, "stride")
    parts = zip(input.shape[-rank:], sizes, strides, paddings, strict=True)
    sides = tuple((n - 1) * step + size - 2 * padded for n, size, step, padded in parts)
    if output_size is not None:
        sides = per_dimension(tuple(output_size)[-rank:], rank, "output_size")
    blank = input.new_zeros((*input.shape[:-rank], math.prod(sides)))
    return blank.scatter(-1, indices.flatten(-rank), input.flatten(-rank)).unflatten(-1, sides)


def _max_unpool(rank: int) -> Callable[..., Tensor]:
    def max_unpool(
        input: Tensor,
        indices: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        return _unpool(rank, input, indices, kernel_size, stride, padding, output_size)

    return named(f"max_unpool{rank}d", max_unpool)


max_unpool1d, max_unpool2d, max_unpool3d = map(_max_unpool, (1, 2, 3))
