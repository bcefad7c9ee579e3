"""A product in the one form that the tiled templates read.

The plain labels of each group merge into one, and each operand gets a contiguous dimension that
copies can follow in vectors. The left operand's decides between two shapes of problem:

    along the depth   rows (ROW, outer labels)   depth (inner labels, DEPTH)   a convolution
    along the rows    rows (outer labels, ROW)   depth (DEPTH, inner labels)   its weight gradient

A matrix product is either of them without windows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from engine.base.expr import round_up
from engine.graph.contraction import Window
from engine.graph.movement import pad, permute, reshape
from engine.graph.node import Node
from engine.ir.program import Value
from engine.kernels.gemm.template import Product

ROW, COLUMN, DEPTH = "(row)", "(column)", "(depth)"
_LINE = 8  # vectors in a line of the cache
_LONG = 64  # vectors in a dimension that is worth whole lines

Label = str | Window


@dataclass(frozen=True)
class Axis:
    """Labels that one position runs through, outermost first."""

    labels: tuple[str, ...]
    sizes: tuple[int, ...]

    @cached_property
    def size(self) -> int:
        return math.prod(self.sizes)

    def split(self, position: Value) -> dict[str, Value]:
        """Each label's index. Past the end, the first label's is the one out of range."""
        indices = {}
        for label, size in zip(self.labels[:0:-1], self.sizes[:0:-1], strict=True):
            indices[label], position = position % size, position // size
        return {self.labels[0]: position, **indices} if self.labels else {}

    def join(self, indices: Mapping[str, Value]) -> Value:
        position = indices[self.labels[0]]
        for label, size in zip(self.labels[1:], self.sizes[1:], strict=True):
            position = position * size + indices[label]
        return position


@dataclass(frozen=True)
class Operand:
    """A row-major tensor whose last dimension is a whole number of vectors."""

    node: Node
    axes: tuple[Label, ...]

    @property
    def transposed(self) -> bool:
        """Whether it is contiguous along the rows or columns, and not along the depth."""
        return self.axes[-1] != DEPTH

    def size(self, axis: Label) -> int:
        return self.node.shape[self.axes.index(axis)]

    def stride(self, axis: Label) -> int:
        return math.prod(self.node.shape[self.axes.index(axis) + 1 :])


@dataclass(frozen=True)
class Problem:
    product: Product
    left: Operand
    right: Operand
    sizes: Mapping[str, int]  # how far each label is run through, padding included
    tail: Problem | None = None  # whose operands lie as these do

    @property
    def nodes(self) -> tuple[Node, ...]:
        """A template's operands."""
        more = self.tail.nodes if self.tail else bound[:1] if (bound := self.product.bound) else ()
        return self.left.node, self.right.node, *more

    @cached_property
    def windows(self) -> list[Window]:
        return self.product.windows

    def axis(self, *labels: str) -> Axis:
        return Axis(labels, tuple(self.sizes[label] for label in labels))

    @cached_property
    def batch(self) -> Axis:
        return self.axis(*self.product.batch)

    @cached_property
    def rows(self) -> Axis:
        outer = [window.outer for window in self.windows]
        return self.axis(*outer, ROW) if self.left.transposed else self.axis(ROW, *outer)

    @cached_property
    def columns(self) -> Axis:
        return self.axis(COLUMN)

    @cached_property
    def depth(self) -> Axis:
        inner = [window.inner for window in self.windows]
        return self.axis(DEPTH, *inner) if self.left.transposed else self.axis(*inner, DEPTH)

    @cached_property
    def results(self) -> int:
        return self.product.size((*self.product.batch, *self.product.rows, *self.product.columns))

    @cached_property
    def operand_bytes(self) -> int:
        return self.left.node.nbytes + self.right.node.nbytes

    def resized(self, sizes: Mapping[str, int]) -> Problem:
        return replace(self, sizes={**self.sizes, **sizes})

    def result_row(self, row: Value) -> tuple[Value, list[Value]]:
        """Where one of `rows` lies among the product's rows, and tests that it is no padding."""
        product, rows = self.product, self.rows
        plain = _groups(product)[ROW]
        real = {**product.sizes, ROW: product.size(plain)}
        order = [part for label in rows.labels for part in (plain if label == ROW else [label])]
        padded = [label for label in rows.labels[1:] if self.sizes[label] != real[label]]
        if not padded and tuple(order) == product.rows:
            return row, [row < product.size(product.rows)]
        indices = rows.split(row)
        tests = [indices[label] < real[label] for label in (rows.labels[0], *padded)]
        indices |= Axis(plain, product.shape(plain)).split(indices[ROW])
        return Axis(product.rows, product.shape(product.rows)).join(indices), tests


def _groups(product: Product) -> dict[Label, tuple[str, ...]]:
    """The plain labels that each merged label stands for."""
    slid = {label for window in product.windows for label in (window.outer, window.inner)}
    # Where the operands order the depth differently, the smaller one is copied.
    order = product.right_labels if product.right.numel > product.left.numel else product.depth
    return {
        ROW: tuple(label for label in product.rows if label not in slid),
        COLUMN: product.columns,
        DEPTH: tuple(label for label in order if label in product.depth and label not in slid),
    }


class _Source:
    """One of the product's operands as it lies in memory."""

    def __init__(self, product: Product, node: Node, axes: Sequence[Label]) -> None:
        self.node, self.axes, self.groups = node, axes, _groups(product)

    def dims(self, label: Label) -> list[int]:
        return [self.axes.index(member) for member in self.groups.get(label, [label])]

    def place(self, label: Label) -> int:
        return max(self.dims(label), default=-1)

    def nearest_order(self, labels: Sequence[Label], contiguous: Sequence[Label]) -> list[Label]:
        """The order in memory, but for the innermost of `contiguous`, which goes last."""
        last = max(contiguous, key=self.place)
        return [*sorted((label for label in labels if label != last), key=self.place), last]

    def arranged(self, order: Sequence[Label], vector: int) -> Operand:
        parts = [self.dims(label) for label in order]
        shape = [math.prod(self.node.shape[dim] for dim in dims) for dims in parts]
        node = reshape(permute(self.node, [dim for dims in parts for dim in dims]), shape)
        # A long dimension that needs padding at all gets whole lines, which load faster.
        unit = vector * (_LINE if shape[-1] % vector and shape[-1] > _LONG * vector else 1)
        return Operand(pad(node, len(shape) - 1, 0, -shape[-1] % unit), tuple(order))


def _slides_along_rows(product: Product) -> bool:
    """Whether the windows' pixels are the rows, and their taps part of the depth."""
    last = product.left_axes[-1]
    if last in product.rows or last in product.depth:  # the channels are contiguous already
        return last in product.depth
    pixels = product.size(window.outer for window in product.windows)
    taps = product.size(window.inner for window in product.windows)
    return pixels >= taps


def arrange(product: Product, vector: int, transposes: bool = True) -> Problem:
    """The contiguous dimensions are padded to multiples of `vector`.

    Unless the template `transposes`, they are the depth wherever windows allow.
    """
    left = _Source(product, product.left, product.left_axes)
    right = _Source(product, product.right, product.right_labels)
    batch, windows, choices = product.batch, product.windows, 1 + transposes
    inner = [window.inner for window in windows]
    sizes = {str(label): product.size(members) for label, members in left.groups.items()}
    right_order = right.nearest_order([*batch, *inner, DEPTH, COLUMN], [DEPTH, COLUMN][:choices])
    if not windows:
        left_order = left.nearest_order([*batch, ROW, DEPTH], [DEPTH, ROW][:choices])
    elif _slides_along_rows(product):
        left_order = [ROW, *windows, *batch, DEPTH]
    else:
        left_order = [DEPTH, *windows, *batch, ROW]
        right_order = [DEPTH, *inner, *batch, COLUMN]
    operands = left.arranged(left_order, vector), right.arranged(right_order, vector)
    for label in {str(operand.axes[-1]) for operand in operands}:
        sizes[label] = round_up(sizes[label], vector)
    # A matrix instruction is two vectors deep.
    tail = arrange(product.of_tail(2 * vector), vector, transposes) if product.tail else None
    return Problem(product, *operands, {**product.sizes, **sizes}, tail)
