"""Turning a grouped product into a template's kernel for each of its parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from engine.base.opcodes import Op
from engine.base.quantized import PANEL
from engine.graph.movement import concatenate, permute, reshape, take
from engine.graph.node import Node
from engine.kernels.gemm.template import GROUP, Packed, Product
from engine.passes.layout import Layouts
from engine.passes.options import Options
from engine.passes.products import templated


def lower(
    node: Node,
    layouts: Layouts,
    options: Options,
    add: Callable[[Node], Node],
    packed: Mapping[Node, Packed],
) -> Node:
    if node.shape[-1] == 1:  # a template has columns
        left, right, bounds = node.sources
        wider = take(right, right.ndim - 1, 0, 2)
        whole = left.derive(Op.GROUPED, None, (*node.shape[:-1], 2), wider, bounds)
        return take(whole, node.ndim - 1, 0, 1)
    parts = []
    for number in range(node.shape[0]):
        left, right, bounds = (add(_part(source, number)) for source in node.sources)
        product = _describe(left, right, bounds, layouts, packed)
        templates = options.backend.templates(product, options.target)
        result = templated(product, templates, layouts, options, add)
        parts.append(reshape(result, (1, *node.shape[1:])))
    return concatenate(parts, 0)


def _part(x: Node, number: int) -> Node:
    """Matrices that all parts share are used where they lie."""
    is_shared = x.op is Op.EXPAND and x.sources[0].shape == (1, *x.shape[1:])
    return reshape(x.sources[0] if is_shared else take(x, 0, number, 1), x.shape[1:])


def _describe(
    left: Node, right: Node, bounds: Node, layouts: Layouts, packed: Mapping[Node, Packed]
) -> Product:
    words = None
    if right.ndim == 2:
        batch, left_axes, labels = [GROUP], ("depth", "row"), ["depth", "column"]
    else:
        batch, left_axes, words = [], ("row", "depth"), _stacked_words(right, packed)
        order = layouts.order[right]
        order = order if order[-1] else (0, *order[:-1])
        right, labels = permute(right, order), [(GROUP, "depth", "column")[dim] for dim in order]
    sizes = dict(zip((*left_axes, *labels), left.shape + right.shape, strict=True))
    sizes[GROUP] = bounds.numel - 1
    groups = ("row",), ("column",), ("depth",)
    return Product(left, left_axes, right, (*labels,), sizes, (*batch,), *groups, words, bounds)


def _stacked_words(matrices: Node, packed: Mapping[Node, Packed]) -> Packed | None:
    """If the matrices are one quantized matrix's runs of whole panels, each transposed."""
    if matrices.op is not Op.PERMUTE or matrices.arg != (0, 2, 1) or matrices.shape[2] % PANEL:
        return None
    (stacked,) = matrices.sources
    is_cut = stacked.op is Op.RESHAPE and stacked.sources[0].shape[1:] == stacked.shape[2:]
    return packed.get(stacked.sources[0]) if is_cut else None
