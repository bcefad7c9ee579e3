"""The forms in which the CPU template reads its operands, as graphs over the originals."""

from __future__ import annotations

from engine.base.dtypes import bfloat16, uint16, uint32
from engine.base.expr import ceil_div
from engine.graph.contraction import Window
from engine.graph.movement import Affine, move_dim, pad, permute, replaced, reshape, take
from engine.graph.node import Node
from engine.kernels.gemm.template import Product
from engine.targets.cpu.kernels.blocking import Tile, is_staged

_CONFLICTING = 512  # bytes: a stride that is a multiple of this falls on few cache sets


def _paired(x: Node, dim: int) -> Node:
    """Neighbours along `dim`, two bfloat16 to a uint32."""
    low, high = (
        take(x, dim, start, ceil_div(x.shape[dim], 2), 2).bitcast(uint16).cast(uint32)
        for start in (0, 1)
    )
    return low | high << 16


def stepped(product: Product, tile: Tile) -> list[str]:
    """The labels of the depth that stay the same throughout a step."""
    return [label for label in product.depth if label not in (tile.inner, tile.taps)]


def pack_right(product: Product, tile: Tile) -> Node:
    """[batch, panel, the other depth labels, inner, a tile's columns]: each panel is one stream."""
    inner = [tile.inner] if tile.inner else []
    outer = stepped(product, tile) + ([tile.taps] if tile.taps else [])
    groups = product.batch, outer, inner, product.columns
    order = [product.right_labels.index(label) for group in groups for label in group]
    x = reshape(permute(product.right, order), [product.size(group) for group in groups])
    x = _paired(x, 2) if tile.paired else x.cast(tile.dtype)
    panels = ceil_div(x.shape[3], tile.width)
    x = reshape(take(x, 3, 0, panels * tile.width), replaced(x.shape, 3, panels, tile.width))
    return move_dim(x, 3, 1)


def pack_left(product: Product, tile: Tile) -> tuple[Node, list[str | Window]]:
    """The operand and its axes. Where the inner label is innermost, it is read where it lies.

    bfloat16 is widened in registers, as a wide copy would cost more memory than it saves.
    """
    x, axes = product.left, list(product.left_axes)
    dtype = x.dtype if x.dtype is bfloat16 else tile.dtype
    for dim, axis in enumerate(axes):  # a step has one check, for all of its rows and taps
        if isinstance(axis, Window) and (axis.outer == tile.row or axis.inner == tile.taps):
            low, high = window_bounds(axis, product)
            x = pad(x, dim, max(-low, 0), max(high + 1 - x.shape[dim], 0))
            axes[dim] = axis._replace(offset=axis.offset + max(-low, 0))
    if tile.inner is None:
        return x.cast(dtype), axes

    dim, last = axes.index(tile.inner), x.ndim - 1
    # A convolution wants its channels last, and a transposed operand its rows.
    goal = last - 1 if axes[-1] == tile.row else last
    axes.insert(goal, axes.pop(dim))
    x = move_dim(x, dim, goal)
    if goal == last:
        even = x.shape[last] + x.shape[last] % 2
        return take(x, last, 0, even) if tile.paired else x.cast(dtype), axes
    x = _paired(x, goal) if tile.paired else x.cast(dtype)
    if x.shape[last] * x.dtype.itemsize % _CONFLICTING == 0 and not is_staged(product, tile):
        x = pad(x, last, 0, 64 // x.dtype.itemsize)
    return x, axes


def window_bounds(window: Window, product: Product) -> tuple[int, int]:
    """The lowest and the highest index that a window reads."""
    row = Affine(window.offset, ((0, window.outer_step), (1, window.inner_step)))
    return row.bounds(product.shape((window.outer, window.inner)))
