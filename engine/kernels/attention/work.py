"""How one pass of attention is cut into tiles and steps, and what it keeps in shared memory.

A tile is some rows of the scores, which a block walks in steps of some columns. The rows are
queries and the columns keys, except for the gradients of keys and values, where it is the other way
round. So every result has one owner, which sums it in a fixed order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from engine.base.dtypes import float32
from engine.base.expr import ceil_div, round_up
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.ir.tiles.instructions import MatrixInstruction
from engine.ir.tiles.memory import Padded, Swizzled
from engine.ir.tiles.transfers import arrangement_for
from engine.kernels.attention.problem import Problem
from engine.kernels.routine import Strided

_FEATURES = 32  # that results are padded to, so that a row's threads store whole vectors
_MOST_SUMS = 256  # features of a row's results together, which take half a register each
_SPARE_BYTES = 256  # for barriers and alignment


class Role(NamedTuple):
    """What a pass loads and computes. It streams two matrices, with a row for each column."""

    name: str
    own: int  # matrices with a row for each of the tile's
    scored: tuple[int, ...]  # the streams that the first own matrices are multiplied with
    summed: tuple[int, ...]  # the streams whose weighted sums are the results
    products: int  # that count as useful work

    @property
    def owns_keys(self) -> bool:
        return len(self.summed) == 2


FORWARD = Role("attention", 1, (0,), (1,), 2)
TO_QUERY = Role("attention_to_query", 3, (0, 1), (0,), 1)
TO_KEY = Role("attention_to_key", 2, (0, 1), (0, 1), 4)


@dataclass(frozen=True)
class Tiling:
    """With no stages, the matrices are read where they lie."""

    instruction: MatrixInstruction
    groups: int  # of the instruction's threads
    columns: int  # of a step
    stages: int  # steps that shared memory holds at once
    own_stages: int = 1  # tiles whose own matrices it holds at once
    slabs: int = 1  # instructions down the rows, for each group
    held: bool = False  # whether the own matrices stay in registers
    lagged: bool = False  # whether a step's sums run during the next step's softmax

    @property
    def threads(self) -> int:
        return self.groups * self.instruction.threads

    @property
    def rows(self) -> int:
        return self.groups * self.slabs * self.instruction.sums.rows.size


class Matrix(NamedTuple):
    """An operand [batch, head, position, feature] in global memory."""

    array: Array
    layout: Strided
    shape: tuple[int, ...]


class Bundle(NamedTuple):
    """What is loaded together: rows of matrices, and perhaps a float32 number for each row."""

    matrices: tuple[Matrix, ...]
    numbers: Array | None = None  # [batch, head, padded query]


class Place(NamedTuple):
    batch: Value
    head: Value
    position: Value


class WorkTile(NamedTuple):
    place: Place  # of its first row
    part: Value  # of the results' features
    first_column: Value
    steps: Value  # at least 1


@dataclass(frozen=True)
class Work:
    problem: Problem
    role: Role
    tiling: Tiling
    padded_queries: int  # in an array with a number for each query

    @property
    def features(self) -> int:
        """With the padding."""
        features = self.problem.features
        return round_up(features, _FEATURES if features <= _MOST_SUMS // 2 else _MOST_SUMS // 2)

    @property
    def feature_bound(self) -> int | None:
        """Where the padding starts, if there is any."""
        return self.problem.features if self.problem.features < self.features else None

    @property
    def parts(self) -> int:
        """Results too wide for the registers are computed in parts, each with its own scores."""
        return ceil_div(self.features * len(self.role.summed), _MOST_SUMS)

    @property
    def width(self) -> int:
        return self.features // self.parts

    def arrangement(self, lines: int) -> Swizzled | Padded:
        """Of a matrix in shared memory."""
        dtype = self.problem.query.dtype
        return arrangement_for(self.tiling.instruction, dtype, lines, self.features)

    @property
    def shared_bytes(self) -> int:
        tiling, role = self.tiling, self.role
        own = role.own * self.arrangement(tiling.rows).nbytes + 4 * tiling.rows
        stream = self.arrangement(tiling.columns).nbytes + 4 * tiling.columns * role.owns_keys
        total = tiling.own_stages * own + tiling.stages * 2 * stream + _SPARE_BYTES
        if tiling.instruction.depth == 1:  # weights and rows' totals pass through shared memory too
            weights = arrangement_for(tiling.instruction, float32, tiling.rows, tiling.columns)
            total += weights.nbytes + tiling.rows * tiling.instruction.sums.columns.size
        return total

    @property
    def length(self) -> int:
        return self.problem.keys if self.role.owns_keys else self.problem.queries

    @property
    def heads(self) -> int:
        return self.problem.shared_heads if self.role.owns_keys else self.problem.heads

    @property
    def tiles_down(self) -> int:
        covered = self.problem.keys if self.role.owns_keys else self.padded_queries
        return ceil_div(covered, self.tiling.rows)

    @property
    def count(self) -> int:
        return self.problem.batch * self.heads * self.parts * self.tiles_down

    @property
    def covered(self) -> tuple[int, int]:
        """The queries and the keys that the tiles and their steps reach."""
        rows, columns = self.tiles_down * self.tiling.rows, self.tiling.columns
        if self.role.owns_keys:
            return round_up(self.problem.queries, columns), rows
        return rows, round_up(self.problem.keys, columns)

    def tile(self, k: Builder, number: Value, paired: bool = False) -> WorkTile:
        """A head's longest tiles come first. If `paired`, one of the shortest follows each."""
        problem, rows, columns = self.problem, self.tiling.rows, self.tiling.columns
        matrix, rank = number // self.tiles_down, number % self.tiles_down
        last = self.tiles_down - 1
        if paired:
            rank = k.where((rank % 2).eq(0), rank // 2, last - rank // 2)
        head, first = matrix // self.parts, k.const(0, number.dtype)
        if self.role.owns_keys:
            row, stop = rank * rows, ceil_div(problem.queries, columns)
            first = k.minimum(problem.first_query(row) // columns, stop - 1)
            steps = (stop - first) * problem.group
        else:
            row = (last - rank) * rows
            steps = problem.last_key(row + (rows - 1)) // columns + 1
        place = Place(head // self.heads, head % self.heads, row)
        return WorkTile(place, matrix % self.parts, first * columns, steps)

    def step(self, tile: WorkTile, number: Value) -> Place:
        """Where a step's columns start."""
        (batch, head, _), group, columns = tile.place, self.problem.group, self.tiling.columns
        if not self.role.owns_keys:
            return Place(batch, head // group, number * columns)
        position = tile.first_column + number // group * columns
        return Place(batch, head * group + number % group, position)

    def number_offset(self, k: Builder, place: Place) -> Value:
        """Of a query in an array [batch, head, padded query]."""
        row = place.batch.cast(k.index) * self.problem.heads + place.head
        return row * self.padded_queries + place.position
