"""What a contraction's template is given, and what it gives back."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from engine.dtypes import DType
from engine.graph.contraction import Window
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.program import Array, Value


@dataclass(frozen=True, eq=False)
class Product:
    """A contraction seen as batched GEMM: left[batch, rows, depth] × right[batch, depth, columns].

    Each group holds any number of labels, outermost first, and no label has size 1 or 0. A window
    of the left operand has its outer label among the rows and its inner one in the depth:

        convolution, input gradient   rows (image, y, x)        depth (tap y, tap x, channel)
        weight gradient               rows (tap y, tap x, channel)   depth (image, y, x)

    The operands' dimensions are in the order in which they lie in memory, so using one as it is
    costs no copy. `depth` follows the left operand's order; a template may sum in any.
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

    @property
    def dtype(self) -> DType:
        return self.left.dtype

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
        return repr((self.dtype, self.left.shape, self.left_axes, self.right_labels, self.sizes))

    @property
    def flops(self) -> int:
        return 2 * self.size(self.sizes)


class Epilogue(Protocol):
    def __call__(self, row: Value, column: Value, sums: Value, aligned: int) -> None:
        """Apply the fused operations to finished sums, and store the results.

        `row` is the row-major position in [splits, *batch, *rows], and `column` in `columns`.
        `sums` holds consecutive columns, all in range, in float32 (float64 for float64).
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

    @abstractmethod
    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        """Set the grid and write the kernel. Two operands may be one array."""
