"""The tiles of a custom kernel: small matrices with an element's operators, and products."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from engine.base.dtypes import DType, int8, int32, int64, widened
from engine.base.errors import CompileError
from engine.base.expr import Expr
from engine.base.opcodes import Op
from engine.custom.elements import Element, Operand, as_value
from engine.custom.loops import Loops
from engine.custom.machine import Content, Shape
from engine.ir.program import Value
from engine.ir.tiles.memory import GlobalTile, SharedTile
from engine.kernels.loops.addressing import known

_SIDE, _LONGEST = 16, 256
_SIDES = (1, *range(_SIDE, _LONGEST + 1, _SIDE))


def checked_shape(shape: Sequence[int]) -> Shape:
    sides = shape if isinstance(shape, Sequence) else ()
    if len(sides) != 2 or not all(type(n) is int and n in _SIDES for n in sides):
        raise CompileError(
            f"a tile has rows and columns, each 1 or a multiple of {_SIDE} up to {_LONGEST}, not "
            f"{shape}; it may reach past the edge of its tensor"
        )
    return sides[0], sides[1]


class Tile(Element):
    """A matrix that a whole program holds. Operators apply to each element, and broadcast."""

    def __init__(self, loops: Loops, content: Content, shape: Shape, dtype: DType) -> None:
        if loops.block.spread is not None:
            raise CompileError(
                "a tile is the whole program's, so it cannot be in k.across or k.sum"
            )
        self._loops, self._block, self._held = loops, loops.block, content
        self._content = loops.k.const(0, dtype)  # it stands for the elements' type
        self.shape: Shape = shape

    def _get(self) -> Content:
        self._visible()
        return self._held

    def _value(self) -> NoReturn:
        raise CompileError(
            "expected one element, but got a tile; write it with y.store(corner, tile)"
        )

    def _each(self, function: Callable[..., Element], operands: Sequence[Any]) -> Tile:
        loops, tiles = self._loops, [x for x in operands if isinstance(x, Tile)]
        shape = max(x.shape[0] for x in tiles), max(x.shape[1] for x in tiles)
        if any(
            side not in (1, whole)
            for x in tiles
            for side, whole in zip(x.shape, shape, strict=True)
        ):
            raise CompileError(f"tiles of the shapes {[x.shape for x in tiles]} do not broadcast")
        scalars = [Element(loops, x._value()) if type(x) is Element else x for x in operands]
        dtypes = []

        def element(*values: Value) -> Value:
            found = iter(values)
            given = (Element(loops, next(found)) if isinstance(x, Tile) else x for x in scalars)
            dtypes.append((result := function(*given)).dtype)
            return result._value()

        content = loops.tiles.map(element, shape, [(x._get(), x.shape) for x in tiles])
        return Tile(loops, content, shape, dtypes[0])

    @property
    def T(self) -> Tile:
        content = self._get()
        if not isinstance(content, GlobalTile | SharedTile):
            content = self._loops.tiles.copy(content, self.shape, self.dtype)
        return Tile(self._loops, content.T, (self.shape[1], self.shape[0]), self.dtype)

    def sum(self) -> Tile:
        """Of each row, as one column. 16-bit floats give float32, and integers int64."""
        return self._reduce(Op.ADD)

    def max(self) -> Tile:
        return self._reduce(Op.MAX)

    def min(self) -> Tile:
        return self._reduce(Op.MIN)

    def _reduce(self, combine: Op) -> Tile:
        dtype = widened(self.dtype) if self.dtype.is_floating_point else int64
        wide: Any = self.to(dtype)
        content = self._loops.tiles.reduce(combine, wide._get(), self.shape)
        return Tile(self._loops, content, (self.shape[0], 1), dtype)


def require_tile(given: object, what: str) -> Tile:
    if not isinstance(given, Tile):
        raise CompileError(
            f"{what} takes a tile, such as x.tile(corner, shape) or a variable's .value, not a "
            f"{type(given).__name__}"
        )
    return given


class TileVariable:
    """A tile that can change, to carry it through the steps of a loop."""

    def __init__(self, start: Tile) -> None:
        self._loops, self._start = start._loops, start
        self._held = self._loops.tiles.variable(start._get(), start.shape, start.dtype)

    def _get(self) -> Any:
        self._start._visible()
        return self._held

    @property
    def value(self) -> Tile:
        shape, dtype = self._start.shape, self._start.dtype
        return Tile(self._loops, self._loops.tiles.read(self._get(), shape), shape, dtype)

    @value.setter
    def value(self, new: Tile) -> None:
        start, new = self._start, require_tile(new, "this variable")
        if new.shape != start.shape or new.dtype.is_floating_point > start.dtype.is_floating_point:
            raise CompileError(
                f"this variable holds {start.dtype} {start.shape}, so it cannot take {new.dtype} "
                f"{new.shape}; start it with a tile like those that it will hold"
            )
        self._loops.tiles.write(self._get(), new._get(), start.shape)


def full(loops: Loops, shape: Sequence[int], value: Operand, dtype: DType | None) -> Tile:
    sides, element = checked_shape(shape), as_value(loops, value, dtype)
    return Tile(loops, loops.tiles.map(lambda: element, sides, []), sides, element.dtype)


def dot(loops: Loops, left: Tile, right: Tile, into: TileVariable | None) -> Tile | None:
    left, right = require_tile(left, "k.dot"), require_tile(right, "k.dot")
    (rows, depth), (inner, columns), dtype = left.shape, right.shape, left.dtype
    if depth != inner or 1 in (rows, depth, columns):
        raise CompileError(
            f"k.dot takes [m, k] and [k, n], with no side of 1, not {left.shape} and {right.shape}"
        )
    if dtype is not right.dtype or not (dtype.is_floating_point or dtype is int8):
        raise CompileError(
            f"k.dot takes two tiles of one floating-point dtype or of int8, not {dtype} and "
            f"{right.dtype}; convert one with .to(dtype)"
        )
    total = int32 if dtype is int8 else widened(dtype)
    sums = TileVariable(full(loops, (rows, columns), 0, total)) if into is None else into
    start = sums._start if isinstance(sums, TileVariable) else None
    if start is None or start.shape != (rows, columns) or start.dtype is not total:
        raise CompileError(f"`into` must be k.variable(k.full({(rows, columns)}, 0, {total}))")
    loops.tiles.dot(sums._get(), left._get(), right._get(), (rows, columns, depth), dtype)
    return None if into else sums.value


def pipeline(
    loops: Loops,
    count: Value,
    most: int,
    fetch: Callable[[Element], Any],
    stages: int,
    current: list[Any],
) -> Iterator[Expr]:
    """Yields each step's index from inside the loop, with its tiles in `current`."""

    def tiles_of(step: Value) -> list[Tile]:
        found = fetch(Element(loops, known(step, most)))
        tiles = list(found) if isinstance(found, tuple | list) else []
        if not tiles or not all(
            isinstance(x, Tile) and isinstance(x._held, GlobalTile) for x in tiles
        ):
            raise CompileError("k.pipeline's function must return a tuple of x.tile(corner, shape)")
        return tiles

    def sources(step: Value) -> list[Any]:
        return [tile._held for tile in tiles_of(step)]

    outer, first = loops.read_ahead, len(loops.read)
    with loops.k.draft():
        likes = tiles_of(count)
    loops.read_ahead = outer + loops.read[first:]
    with loops.tiles.pipeline(count, sources, [x.shape for x in likes], stages) as (step, contents):
        for index in loops.nested(known(step, most)):
            current[:] = (
                Tile(loops, x, like.shape, like.dtype)
                for x, like in zip(contents, likes, strict=True)
            )
            yield index
    loops.read_ahead = outer
