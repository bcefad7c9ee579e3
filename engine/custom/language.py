"""What a custom kernel's function works with: `k`, and references to its tensors."""

from __future__ import annotations

import dis
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from engine.base import expr
from engine.base.dtypes import DType, Scalar, bool_, int64, widened
from engine.base.errors import CompileError
from engine.base.expr import Expr
from engine.base.opcodes import Op, neutral
from engine.custom import elements, tiles
from engine.custom.elements import Element, Operand, as_value, require_dtype
from engine.custom.loops import Loops
from engine.custom.tiles import Tile, TileVariable
from engine.ir.program import Array, Value
from engine.ir.tiles.memory import Axis, GlobalTile, strided
from engine.kernels.loops.addressing import checked, known

_MOST_STAGES, _MOST_STEPS = 8, 1 << 20  # the second of a loop whose length is read from a tensor


def _sizes(sizes: Sequence[object], what: str, least: int = 0) -> tuple[int, ...]:
    for size in sizes:
        if not isinstance(size, int) or size < least:
            raise CompileError(f"{what} takes Python integers of {least} or more, not {size!r}")
    return tuple(size for size in sizes if isinstance(size, int))


def _require_integer(given: object, what: str, remedy: str = "") -> None:
    if not (type(given) is int or (type(given) is Element and given.dtype.is_integer)):
        kind = given.dtype if type(given) is Element else type(given).__name__
        raise CompileError(f"{what} is one integer, not a {kind}{remedy}")


def _reads_first(frame: FrameType, name: str) -> bool:
    """Whether the body of the loop at which the frame stands reads a name before assigning it."""
    for x in dis.get_instructions(frame.f_code):
        names = x.argval if isinstance(x.argval, tuple) else (x.argval,)  # some act on two
        if x.offset > frame.f_lasti and x.opcode in dis.haslocal + dis.hasfree and name in names:
            return re.findall("LOAD|STORE|DELETE", x.opname)[names.index(name)] == "LOAD"
    return False


class Ref:
    """A tensor inside a kernel. An argument can be read and an output written."""

    def __init__(self, k: Language, shape: tuple[int, ...], dtype: DType, is_output: bool) -> None:
        if dtype.is_float8:
            raise CompileError(
                f"a kernel cannot take or give {dtype}; cast it, or view it as uint8"
            )
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self._k, self._loops, self._is_output = k, k._loops, is_output
        self._array, self._written = k._loops.k.buffer(dtype), False

    def __getitem__(self, index: Any) -> Element:
        return self.load(*(index if isinstance(index, tuple) else (index,)))

    def load(self, *index: Element | int, fill: Scalar | None = None) -> Element:
        """With `fill`, an index may be out of range, and then gives that value."""
        if self._is_output:
            raise CompileError("an output cannot be read; keep the value in a Python variable")
        loops, parts = self._loops, self._parts(index)
        k, at, size = loops.k, loops.addressing(), math.prod(self.shape)
        if fill is None:
            return Element(loops, at.load(self._array, size, self._checked_offset(parts)))
        safe, inside = [], k.const(size > 0, bool_)
        for part, length in zip(parts, self.shape, strict=True):
            fits = k.below(at.index(part) if isinstance(part, Expr) else part, length)
            safe.append(part if isinstance(part, Expr) else known(k.where(fits, part, 0), length))
            inside &= fits
        if not size:
            return Element(loops, k.const(fill, self.dtype))
        value = at.load(self._array, size, expr.ravel(safe, self.shape), safe)
        return Element(loops, k.where(inside, value, fill))

    def __setitem__(self, index: Any, value: Operand) -> None:
        if not self._is_output:
            raise CompileError("an argument cannot be written; make an output with k.output")
        loops = self._loops
        offset = self._checked_offset(self._parts(index if isinstance(index, tuple) else (index,)))
        spread = loops.block.spread
        if spread is not None and spread.variables and not offset.variables:
            raise CompileError(
                "every step of k.across writes this one element; use k.sum for totals"
            )
        converted, self._written = as_value(loops, value, self.dtype), True
        with loops.storing():
            loops.addressing().store(self._array, offset, converted)

    def tile(self, corner: Sequence[Element | int], shape: Sequence[int]) -> Tile:
        """From `corner` on, along the last two dimensions. Past an edge are zeros."""
        if self._is_output:
            raise CompileError("an output cannot be read; keep the tile in a Python variable")
        sides = tiles.checked_shape(shape)
        return Tile(self._loops, self._view(corner, sides), sides, self.dtype)

    def store(self, corner: Sequence[Element | int], tile: Tile) -> None:
        """Write a tile from `corner` on. What lies past an edge is left out."""
        if not self._is_output:
            raise CompileError("an argument cannot be written; make an output with k.output")
        tile, self._written = tiles.require_tile(tile, "store"), True
        self._loops.tiles.store(self._view(corner, tile.shape), tile._get(), tile.shape)

    def _view(self, corner: Sequence[Element | int], sides: tuple[int, int]) -> GlobalTile:
        """A tensor of one dimension is one row."""
        loops, k, parts = self._loops, self._loops.k, self._parts(corner)
        if not self.shape or 0 in self.shape:
            raise CompileError(f"a tensor of shape {list(self.shape)} has no tiles")
        zero, (height, width) = expr.constant(0), (1, *self.shape)[-2:]
        start = self._checked_offset([*parts[:-2], *[zero] * len(parts[-2:])])
        row, column = (zero, *parts)[-2:]

        def axis(first: Any, side: int, size: int, stride: int, start: Value | int) -> Axis:
            if not isinstance(first, Expr):
                return strided(k.minimum(k.maximum(first, -side), size), stride, size, start)
            if first.high <= -side or first.low >= size:  # it may be too large for an index
                first = expr.constant(size)
            is_inside = first.low >= 0 and first.high + side <= size
            return strided(
                loops.addressing().index(first), stride, None if is_inside else size, start
            )

        axes = (
            axis(row, sides[0], height, width, loops.addressing().index(start)),
            axis(column, sides[1], width, 1, 0),
        )
        aligned = column.alignment if isinstance(column, Expr) else 1
        most = max(k.target.vector_bytes // self.dtype.itemsize, 1)
        return GlobalTile(
            array=self._array, axes=axes, lanes=math.gcd(aligned, width, sides[1], most, 16)
        )

    def _parts(self, index: Sequence[Any]) -> list[Any]:
        """Each an expression, or an int64 value."""
        if not self._loops.started:
            raise CompileError("call k.program before reading or writing a tensor")
        if len(index) != self.ndim:
            raise CompileError(
                f"a tensor of shape {list(self.shape)} takes {self.ndim} indices, not {len(index)}"
            )
        parts = []
        for part in index:
            _require_integer(
                part, "an index", "; loop with k.across, or take x.tile(corner, shape)"
            )
            content = expr.constant(part) if isinstance(part, int) else part._visible()
            parts.append(content if isinstance(content, Expr) else content.cast(int64))
        return parts

    def _checked_offset(self, parts: Sequence[Any]) -> Expr:
        """What cannot be proved in range now is checked when the kernel runs."""
        safe = []
        for part, size in zip(parts, self.shape, strict=True):
            if isinstance(part, Expr) and part.low >= 0 and part.high < size:
                safe.append(part)
                continue
            if not size:
                raise CompileError("no index fits a dimension of size 0; use .load(..., fill=0)")
            if isinstance(part, Expr):
                if self._k._exact_ranges and all(atom.kind == "variable" for atom in part.terms):
                    raise CompileError(
                        f"an index reaches {part.low if part.low < 0 else part.high} in a "
                        f"dimension of size {size}; to read past an edge, use .load(..., fill=0)"
                    )
                part = self._loops.addressing().index(part).cast(int64)
            safe.append(known(checked(self._loops.k, part, size, False, self._k._faults()), size))
        return expr.ravel(safe, self.shape)


class Variable:
    """A value that can change, to carry it through the steps of `k.range`."""

    def __init__(self, loops: Loops, start: Operand) -> None:
        value, self._loops, self._block = as_value(loops, start), loops, loops.block
        self._register = loops.k.variable(loops.k.fit(value, value.dtype, loops.block.lanes))

    def _check_visible(self) -> None:
        if not self._loops.is_open(self._block):
            raise CompileError("this variable was made inside a loop that has ended")

    @property
    def value(self) -> Element:
        self._check_visible()
        self._loops.read.append(self)
        return Element(self._loops, self._register.get())

    @value.setter
    def value(self, new: Operand) -> None:
        self._check_visible()
        block = self._loops.block
        if self in self._loops.read_ahead:
            raise CompileError(
                "k.pipeline's function reads this variable some steps ahead, so the loop cannot "
                "change it; compute the corner from the step"
            )
        if block.spread is not self._block.spread or block.lanes != self._block.lanes:
            raise CompileError(
                "the steps of k.program and k.across run at once, so they cannot change a variable "
                "from outside; make it inside, or use k.sum, k.max or k.min"
            )
        if (
            as_value(self._loops, new).dtype.is_floating_point
            > self._register.dtype.is_floating_point
        ):
            raise CompileError(
                f"this variable holds {self._register.dtype} and would cut off the fraction; "
                "start it with a float, as in k.variable(0.0)"
            )
        self._register.set(as_value(self._loops, new, self._register.dtype))


class Language:
    """The first argument of a custom kernel's function."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._outputs: list[Ref] = []
        self._fault_record: Array | None = None
        self._exact_ranges = True  # of loop indices; a length known only at run time is bounded

    def _faults(self) -> Array:
        self._fault_record = self._fault_record or self._loops.k.buffer(int64)
        return self._fault_record

    def output(self, shape: Sequence[int], dtype: DType) -> Ref:
        """A new tensor, for the function to fill and return. What is not written is undefined."""
        if self._loops.started:
            raise CompileError("make the outputs before calling k.program")
        shape, dtype = _sizes(shape, "an output's shape"), require_dtype(dtype)
        self._outputs.append(Ref(self, shape, dtype, is_output=True))
        return self._outputs[-1]

    def program(self, *sizes: int) -> Any:
        """Run the rest of the function in parallel, once for each index. Returns that index."""
        sizes = _sizes(sizes, "k.program")
        if not all(sizes):
            raise NothingToDo
        index = [Element(self._loops, part) for part in self._loops.program(sizes or (1,))]
        return index[0] if len(sizes) <= 1 else tuple(index)

    def across(self, size: int) -> Iterator[Element]:
        """A loop whose steps are independent. They are spread over vector lanes and threads."""
        return self._steps(self._loops.across(*_sizes([size], "k.across")), sys._getframe(1))

    def range(self, *bounds: int) -> Iterator[Element]:
        """A loop in order, with the arguments of Python's `range`."""
        if any(isinstance(bound, Element) for bound in bounds):
            raise CompileError(
                "k.range takes Python integers; run to the greatest bound and mask with k.where, "
                "or loop over tiles with k.pipeline, whose length may be an element"
            )
        steps = range(*bounds)
        indices = self._loops.in_order(steps.start, steps.stop, steps.step)
        return self._steps(indices, sys._getframe(1))

    def _steps(self, indices: Iterator[Expr], caller: FrameType) -> Iterator[Element]:
        """Python runs the body just once, so a Python variable carries nothing between steps."""
        for index in indices:
            before, element = dict(caller.f_locals), Element(self._loops, index)
            yield element
            for name, new in caller.f_locals.items():
                old = before.get(name)
                if new is old or new is element or not self._is_usable(old):
                    continue
                if isinstance(new, Element) or (
                    isinstance(new, Scalar) and _reads_first(caller, name)
                ):
                    raise CompileError(
                        f"the loop assigns to `{name}`, which would not reach its next step; use "
                        "k.variable or k.sum, or another name for a new value"
                    )

    def _is_usable(self, x: object) -> bool:
        return isinstance(x, Scalar) or (isinstance(x, Element) and self._loops.is_open(x._block))

    def sum(self, size: int, term: Callable[[Element], Operand]) -> Element:
        """The sum of `term(i)` for i below `size`. 16-bit floats add up to a float32."""
        return self._reduce(Op.ADD, size, term)

    def max(self, size: int, term: Callable[[Element], Operand]) -> Element:
        return self._reduce(Op.MAX, size, term)

    def min(self, size: int, term: Callable[[Element], Operand]) -> Element:
        return self._reduce(Op.MIN, size, term)

    def _reduce(self, combine: Op, size: int, term: Callable[[Element], Operand]) -> Element:
        loops, k = self._loops, self._loops.k
        _sizes([size], "a reduction's size", least=1)
        with k.when(False):  # a step that never runs, to learn the dtype
            (dtype,) = {as_value(loops, term(index)).dtype for index in self.across(size)}
        dtype = widened(dtype) if dtype.is_floating_point else int64
        lanes = loops.lanes_for(size)
        total = k.variable(k.const(neutral(combine, dtype), dtype, lanes))
        for index in self.across(size):
            value = k.fit(as_value(loops, term(index), dtype), dtype, loops.block.lanes)
            value = k.filled_up(value, lanes, neutral(combine, dtype))
            total.set(k.apply(combine, total.get(), value))
        return Element(loops, loops.combined(combine, total.get()))

    def variable(self, start: Operand) -> Any:
        """Read and assign its `.value`. It keeps the dtype of `start`, and a tile's shape."""
        return TileVariable(start) if isinstance(start, Tile) else Variable(self._loops, start)

    def where(self, condition: Operand, then: Operand, otherwise: Operand) -> Element:
        return elements.where(self._loops, condition, then, otherwise)

    def full(self, shape: Sequence[int], value: Operand, dtype: DType | None = None) -> Tile:
        return tiles.full(self._loops, shape, value, dtype)

    def row_numbers(self, count: int) -> Tile:
        """A tile of one column, which holds 0, 1, 2 and so on."""
        return self._numbers(tiles.checked_shape((count, 1)))

    def column_numbers(self, count: int) -> Tile:
        return self._numbers(tiles.checked_shape((1, count)))

    def _numbers(self, shape: tuple[int, int]) -> Tile:
        return Tile(self._loops, self._loops.tiles.numbers(shape), shape, int64)

    def copy(self, tile: Tile) -> Tile:
        """The tile in shared memory, for the products of many steps."""
        tile = tiles.require_tile(tile, "k.copy")
        content = self._loops.tiles.copy(tile._get(), tile.shape, tile.dtype)
        return Tile(self._loops, content, tile.shape, tile.dtype)

    def dot(self, left: Tile, right: Tile, into: TileVariable | None = None) -> Any:
        """Their matrix product, on the target's matrix unit if it has one for their dtype.

        With `into`, it is added to that variable. 16-bit floats give float32, and int8 int32.
        """
        return tiles.dot(self._loops, left, right, into)

    def pipeline(
        self, steps: Element | int, fetch: Callable[[Element], Sequence[Tile]], stages: int = 4
    ) -> Iterator[tuple[Element, tuple[Tile, ...]]]:
        """A loop that gives each step, and the tiles `fetch(step)`, which are copied ahead of it.

        It holds up to `stages` steps' tiles at once, or as many as fit the shared memory.
        """
        loops, k, current = self._loops, self._loops.k, list[Tile]()
        if not 1 <= _sizes([stages], "stages")[0] <= _MOST_STAGES:
            raise CompileError(f"stages must lie from 1 to {_MOST_STAGES}, not {stages}")
        _require_integer(steps, "k.pipeline's count of steps", "; divide with //")
        self._exact_ranges &= not isinstance(steps, Element)
        if not isinstance(steps, Element):
            most, count = max(*_sizes([steps], "k.pipeline"), 1), k.const(steps, k.index)
        elif isinstance(content := steps._visible(), Expr):
            most, count = max(content.high, 1), steps._value()
        else:
            most, count = _MOST_STEPS, k.maximum(steps._value().cast(int64), 0)
            count = checked(k, count, most + 1, False, self._faults())
        indices = tiles.pipeline(loops, count.cast(k.index), most, fetch, stages, current)
        return ((step, tuple(current)) for step in self._steps(indices, sys._getframe(1)))


class NothingToDo(Exception):
    """There are no programs to run."""
