"""What a contraction's template is given, and what it gives back."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from engine.base.dtypes import DType, float32, tfloat32
from engine.base.expr import round_up
from engine.base.opcodes import Op
from engine.base.quantized import BlockFormat
from engine.graph.contraction import Window
from engine.graph.movement import permute, reshape, take
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.ir.tiles.memory import VECTOR_BYTES

MOST_VARIANTS = 8  # of a product's templates, that tuning measures
GROUP = "group"  # the label of a grouped product's groups


class Packed(NamedTuple):
    words: Node
    form: BlockFormat


class Bound(NamedTuple):
    stop: Node
    of_rows: bool  # or else of the depth


@dataclass(frozen=True, eq=False)
class Product:
    """A contraction seen as batched GEMM: left[batch, rows, depth] × right[batch, depth, columns].

    Each group holds any number of labels, outermost first, and no label has size 1 or 0. A window
    of the left operand has its outer label among the rows and its inner one in the depth:

        convolution, input gradient   rows (image, y, x)        depth (tap y, tap x, channel)
        weight gradient               rows (tap y, tap x, channel)   depth (image, y, x)

    The operands' dimensions are in the order in which they lie in memory, so using one as it is
    costs no copy. `depth` follows the left operand's order; a template may sum in any.

    A grouped product has `bounds`; see `graph.grouped`. They cut its depth if GROUP is its batch.
    Otherwise they cut its rows, and only the right operand has that label.
    """

    left: Node
    left_axes: tuple[str | Window, ...]
    right: Node
    right_labels: tuple[str, ...]
    sizes: Mapping[str, int]
    batch: tuple[str, ...]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    depth: tuple[str, ...]
    packed: Packed | None = None  # what the right operand [columns, depth] is unpacked from
    bounds: Node | None = None
    widens_to: DType | None = None  # the result's type, if that is wider than the operands'
    formats: tuple[DType, ...] = ()  # the 8-bit floats that the left's and the right's bytes are
    fast: bool = False  # see `Contraction`
    tail: tuple[Node, ...] = ()  # two more operands, alike but for their depth, whose product adds
    # A template may stop its rows or its depth here. It may leave out any of the sum past that.
    bound: Bound | None = None

    @property
    def dtype(self) -> DType:
        return self.widens_to or self.left.dtype

    @property
    def operand_types(self) -> tuple[DType, ...]:
        """Those of a matrix instruction that may compute it."""
        if self.fast and self.left.dtype is float32:
            return tfloat32, tfloat32
        return self.formats or (self.left.dtype, self.right.dtype)

    @property
    def windows(self) -> list[Window]:
        return [axis for axis in self.left_axes if isinstance(axis, Window)]

    def shape(self, labels: Iterable[str]) -> tuple[int, ...]:
        return tuple(self.sizes[label] for label in labels)

    def size(self, labels: Iterable[str]) -> int:
        return math.prod(self.shape(labels))

    @property
    def signature(self) -> str:
        """Equal for products that get the same templates."""
        left = self.dtype, self.operand_types, self.fast, self.left.shape, self.left_axes
        right = self.packed.form if self.packed else self.stored_right.dtype, self.right_labels
        return repr(
            (
                *left,
                *right,
                self.sizes,
                *(x.shape for x in self.tail),
                *(self.bound[1:] if self.bound else ()),
                *([GROUP] if self.bounds else []),
            )
        )

    @property
    def stored_right(self) -> Node:
        """The right operand, from before it was widened if it was."""
        right = self.right
        is_widened = right.op is Op.CAST and right.sources[0].dtype.is_half
        return right.sources[0] if is_widened and right.dtype is float32 else right

    @property
    def is_linear(self) -> bool:
        """Whether it is a linear layer's: each result is a dot product with a row of the right.

        The rows are long enough to repay a sum across lanes, and many enough to share the work.
        """
        labels = self.right_labels[bool(self.bounds) :]
        if self.batch or self.windows or labels != (*self.columns, *self.depth):
            return False
        return bool(self.columns) and 64 <= self.size(self.depth) <= 256 * self.size(self.columns)

    def left_rows(self) -> Node:
        """The left operand of a linear layer, as [rows, depth]."""
        order = [self.left_axes.index(label) for label in (*self.rows, *self.depth)]
        return reshape(permute(self.left, order), (self.size(self.rows), self.size(self.depth)))

    @property
    def flops(self) -> int:
        own = 2 * self.size(self.sizes) // (self.sizes[GROUP] if self.bounds else 1)
        return own + (self.of_tail(1).flops if self.tail else 0)

    def of_tail(self, unit: int) -> Product:
        """The tail's own product, with its depth padded to a multiple of `unit`."""
        (label,), axes = self.depth, (self.left_axes, self.right_labels)
        dims = [each.index(label) for each in axes]
        depth = round_up(self.tail[0].shape[dims[0]], unit)
        left, right = (take(x, dim, 0, depth) for x, dim in zip(self.tail, dims, strict=True))
        sizes = {**self.sizes, label: depth}
        return replace(self, left=left, right=right, sizes=sizes, packed=None, tail=())


class Epilogue(Protocol):
    def __call__(self, row: Value, column: Value, sums: Value, aligned: int) -> None:
        """Apply the fused operations to finished sums, and store the results.

        `row` is the row-major position in [splits, *batch, *rows], and `column` in `columns`.
        `sums` holds consecutive columns, all in range, in float32, float64 or int32.
        `column` is a constant or a multiple of `aligned`; that widens the accesses.
        Each call emits the whole epilogue again, so call it from inside a loop.
        """


class Template(ABC):
    """One way to compute one product, which calls the epilogue once for each result."""

    name: str
    # Graphs over the product's operands (movement, casts, padding), each of which the compiler
    # provides in row-major order. One that must be copied is fused with whatever computes it.
    operands: tuple[Node, ...]
    splits: int = 1  # parts of the depth, whose partial sums the compiler adds in a fixed order
    warps: int = 0  # at most, if all of them reach the kernel's end; its epilogue can then reduce
    is_brief: bool = False  # whether it has few rows, and its blocks may run among others'

    @abstractmethod
    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        """Set the grid and write the kernel. Two operands may be one array."""


class Fill(Protocol):
    def __call__(self, staged: Array, meanwhile: Callable[[], None]) -> None:
        """Write the left operand there. It calls `meanwhile` before it uses what it loads."""


class Staged(Template):
    """Each block takes a whole core, and keeps all of the left operand in its shared memory."""

    is_brief = True

    @abstractmethod
    def within(self, cores: int) -> Staged:
        """The same, for a launch that leaves it only so many."""

    @abstractmethod
    def emit_filled(self, k: Builder, fill: Fill, right: Array, epilogue: Epilogue) -> None:
        """As `emit`. All of a block's threads call `fill`."""

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        (left, right), count = operands, self.operands[0].numel
        lanes = math.gcd(VECTOR_BYTES // left.dtype.itemsize, count)

        def copy(staged: Array, meanwhile: Callable[[], None]) -> None:
            """What precedes it, such as attention, mostly leaves time for all other loads."""
            meanwhile()
            starts = range(0, count, k.kernel.threads * lanes)
            places = [k.minimum(k.thread() * lanes + start, count - lanes) for start in starts]
            vectors = [k.load(left, at, lanes, lanes) for at in places]
            for start, at, vector in zip(starts, places, vectors, strict=True):
                with k.when(k.thread() * lanes + start < count):
                    k.store(staged, at, vector, lanes)

        self.emit_filled(k, copy, right, epilogue)


class Templated(NamedTuple):
    """A TEMPLATE's arg."""

    template: Template
    product: Product
