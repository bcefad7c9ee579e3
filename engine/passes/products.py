"""Turning a product into a template's kernel, or into a multiplication and a sum."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from engine.base.dtypes import bfloat16, int8, int32, widened
from engine.base.opcodes import Op
from engine.graph.contraction import Window
from engine.graph.movement import Affine, move_dim, permute, reshape, take, view
from engine.graph.node import Node
from engine.graph.primitives import reduce
from engine.kernels.gemm.depthwise import Depthwise, as_depthwise
from engine.kernels.gemm.template import Bound, Packed, Product, Template, Templated
from engine.passes.float8 import decoded
from engine.passes.layout import Layouts
from engine.passes.options import Options

Axes = Sequence[str | Window]


def lower(
    node: Node, product: Product, layouts: Layouts, options: Options, add: Callable[[Node], Node]
) -> Node:
    """`add` enters a node into the program, which gives it a layout."""
    if product.windows and options.target.free_row_order:  # a filter's gradient keeps its taps last
        product = replace(product, rows=tuple(x for x in node.arg.result if x in product.rows))
    templates: Sequence[Template]
    if by_channel := as_depthwise(product):
        product, templates = by_channel, [Depthwise(by_channel, options.target)]
    else:
        templates = options.backend.templates(product, options.target)
    labels = (*product.batch, *product.rows, *product.columns)
    if templates:
        result = templated(product, templates, layouts, options, add).cast(node.dtype)
    elif product.tail:
        return node.over(node.sources[:2]) + node.over(node.sources[2:])
    elif node.dtype is not node.sources[0].dtype:
        return _widened(node)
    else:
        result = _multiply_and_sum(replace(product, widens_to=None), labels).cast(node.dtype)
    order = [labels.index(label) for label in node.arg.result if label in labels]
    return reshape(permute(reshape(result, product.shape(labels)), order), node.shape)


def _widened(node: Node) -> Node:
    """The same product of the next wider operands, which is then lowered in its turn."""
    if formats := node.arg.formats:
        pairs = zip(node.sources, formats, strict=True)
        sources = [decoded(x, kind).cast(bfloat16) for x, kind in pairs]
    else:
        sources = [x.cast(node.dtype) for x in node.sources]
    spec = replace(node.arg, fast=False, formats=())
    return Node(Op.CONTRACT, tuple(sources), spec, node.shape, node.dtype, "")


def templated(
    product: Product,
    templates: Sequence[Template],
    layouts: Layouts,
    options: Options,
    add: Callable[[Node], Node],
) -> Node:
    choice = dict(options.variants).get(product.signature, options.variant)
    template = templates[choice % len(templates)]
    operands = tuple(layouts.dense(add(operand)) for operand in template.operands)
    shape = (template.splits, *product.shape((*product.batch, *product.rows, *product.columns)))
    chosen = Templated(template, product)
    sums = Node(Op.TEMPLATE, operands, chosen, shape, widened(product.dtype), "")
    result = reduce(sums, Op.ADD, [0]).cast(product.dtype)
    # Keep the narrow value rather than the sums, and where a launch is cheap their total.
    if result.op is Op.CAST or (template.splits > 1 and not options.target.costly_launches):
        return result.copy()
    return result


def describe(
    node: Node, layouts: Layouts, add: Callable[[Node], Node], packed: Mapping[Node, Packed]
) -> Product:
    spec, (left, right, *tail) = node.arg, node.sources
    stop = tail.pop() if spec.bounded else None
    every = dict(zip((*spec.result, *spec.right), node.shape + right.shape, strict=True))
    sizes = {label: size for label, size in every.items() if size > 1}
    result = [label for label in spec.result if label in sizes]
    left_axes, right_axes, formats = spec.left, spec.right, spec.formats
    if not spec.windows and result and result[-1] not in right_axes:
        # The columns are innermost, so let them hold the result's last dimension.
        left, left_axes, right, right_axes = right, right_axes, left, left_axes
        formats, tail = formats[::-1], tail[::-1]

    words, (*outputs, inputs) = packed.get(right), right_axes or ("",)

    def arranged(operands: Sequence[Node], axes: Axes) -> tuple[list[Node], Axes]:
        """In the order in which the first lies."""
        found = [_without_trivial_axes(operand, axes, every) for operand in operands]
        nodes, axes = [add(operand) for operand, _ in found], found[0][1]
        order = layouts.order[nodes[0]]
        return [permute(x, order) for x in nodes], [axes[dim] for dim in order]

    (left, *left_tail), left_axes = arranged([left, *tail[:1]], left_axes)
    (right, *right_tail), right_axes = arranged([right, *tail[1:]], right_axes)
    in_right = tuple(map(str, right_axes))  # it has no windows
    in_left = [
        label
        for axis in left_axes
        for label in ((axis.outer, axis.inner) if isinstance(axis, Window) else (axis,))
    ]
    total = int32 if node.dtype is int8 else node.dtype  # whose low byte is the same
    product = Product(
        left=left,
        left_axes=tuple(left_axes),
        right=right,
        right_labels=in_right,
        sizes=sizes,
        batch=tuple(x for x in result if x in in_left and x in right_axes),
        rows=tuple(x for x in in_left if x in result and x not in right_axes),
        columns=tuple(x for x in in_right if x in result and x not in in_left),
        depth=tuple(x for x in in_left if x not in result),
        widens_to=None if total is left.dtype else total,
        formats=formats,
        fast=spec.fast,
        tail=(*left_tail, *right_tail),
    )
    if stop and (spec.bounded,) in (product.rows, product.depth) and not product.batch:
        product = replace(product, bound=Bound(stop, spec.bounded in product.rows))
    is_layer = (product.columns, product.depth) == (tuple(outputs), (inputs,))
    return replace(product, packed=words) if is_layer and not product.windows else product


def _without_trivial_axes(operand: Node, axes: Axes, sizes: dict[str, int]) -> tuple[Node, Axes]:
    """A window with a label of size 1 is a slice, and a dimension of size 1 needs no label."""
    plain = list(axes)
    for dim, axis in enumerate(axes):
        if isinstance(axis, Window) and 1 in (sizes[axis.outer], sizes[axis.inner]):
            moving = axis if sizes[axis.inner] == 1 else axis.swapped()
            operand = take(operand, dim, axis.offset, sizes[moving.outer], moving.outer_step)
            plain[dim] = moving.outer
    kept = [d for d, axis in enumerate(plain) if isinstance(axis, Window) or sizes[axis] > 1]
    return reshape(operand, [operand.shape[d] for d in kept]), [plain[d] for d in kept]


def _multiply_and_sum(product: Product, labels: Sequence[str]) -> Node:
    space = (*labels, *product.depth)

    def row(axis: str | Window) -> Affine:
        if isinstance(axis, str):
            return Affine(0, ((space.index(axis), 1),))
        outer, inner = map(space.index, (axis.outer, axis.inner))
        return Affine(axis.offset, ((outer, axis.outer_step), (inner, axis.inner_step)))

    def spread(operand: Node, axes: Axes) -> Node:
        rows = list(map(row, axes))
        return view(operand, rows, product.shape(space)).cast(widened(product.dtype))

    right, right_labels = product.right, list(product.right_labels)
    if product.windows and product.left_axes[-1] in right_labels[:-1]:
        # A depthwise filter is read along its channels, as the image is.
        dim = right_labels.index(str(product.left_axes[-1]))
        right_labels.append(right_labels.pop(dim))
        right = move_dim(right, dim, right.ndim - 1).copy()
    terms = spread(product.left, product.left_axes) * spread(right, right_labels)
    return reduce(terms, Op.ADD, range(len(labels), len(space)))
