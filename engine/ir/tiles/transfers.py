"""Loading a tile from memory into registers, and storing it from there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from engine.base.dtypes import DType, int32
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.ir.tiles.instructions import MatrixInstruction
from engine.ir.tiles.layout import Layout
from engine.ir.tiles.memory import VECTOR_BYTES, Access, GlobalTile, Padded, SharedTile, Swizzled
from engine.ir.tiles.registers import ThreadBlock, Tile

Memory = SharedTile | GlobalTile


def arrangement_for(
    instruction: MatrixInstruction, dtype: DType, lines: int, length: int
) -> Swizzled | Padded:
    """The one from which the instruction reads best."""
    if instruction.depth > 1 and instruction.swizzles:
        return Swizzled(dtype, lines, length)
    period = instruction.sums.columns.run if instruction.depth == 1 else 1
    return Padded(dtype, lines, length, period, VECTOR_BYTES // dtype.itemsize)


def fetch(k: Builder, array: Array, access: Access, lanes: int) -> Value:
    """Out of range it gives any value. So nothing waits for it yet, as `read` does."""
    return k.load(array, k.where(access.inside, access.offset + access.shift, 0), lanes, lanes)


def read(k: Builder, array: Array, access: Access, lanes: int) -> Value:
    return k.where(access.inside, fetch(k, array, access, lanes), 0)


def load(block: ThreadBlock, memory: Memory, layout: Layout, dtype: DType) -> Tile:
    k, (lines, along) = block.k, memory.by_lines(*layout)
    first, lanes = (block.first(lines), block.first(along)), math.gcd(along.run, memory.lanes)
    moves = along.offsets[::lanes]
    if isinstance(memory, SharedTile):
        offset = memory.offsets(*first)
        vectors = [
            k.load(memory.array, offset(a, b), lanes, lanes) for a in lines.offsets for b in moves
        ]
    else:
        accesses = memory.accesses(*first, lines.offsets, moves)
        vectors = [read(k, memory.array, access, lanes) for *_, access in accesses]
    values = [vector[n] for vector in (x.cast(dtype) for x in vectors) for n in range(lanes)]
    grid = [values[n : n + len(along.offsets)] for n in range(0, len(values), len(along.offsets))]
    return Tile(layout, list(zip(*grid, strict=True)) if memory.transposed else grid)


def store_shared(block: ThreadBlock, memory: SharedTile, tile: Tile) -> None:
    k, (rows, columns), dtype = block.k, tile.layout, memory.array.dtype
    offset = memory.offsets(block.first(rows), block.first(columns))
    lanes = math.gcd(columns.run, memory.lanes)
    for row, values in zip(rows.offsets, tile.grid, strict=True):
        vectors = _vectors(values, lanes, dtype)
        for column, vector in zip(columns.offsets[::lanes], vectors, strict=True):
            k.store(memory.array, offset(row, column), vector, lanes)


def store(block: ThreadBlock, memory: GlobalTile, tile: Tile) -> None:
    """Where the threads of a row each have one word in turn, they first trade to get vectors."""
    k, (rows, columns), dtype = block.k, tile.layout, memory.array.dtype
    lanes = math.gcd(columns.run, memory.lanes)
    first, moves = block.first(columns), columns.offsets[::lanes]
    grid = [list(_vectors(values, lanes, dtype)) for values in tile.grid]
    size, stride = columns.digits[-2] if len(columns.digits) > 1 else (1, 0)
    is_word = lanes == columns.run and lanes * dtype.itemsize == 4
    makes_vectors = stride == 1 and size * lanes <= memory.lanes and not len(moves) % size
    if is_word and makes_vectors and k.target.warp:
        grid = [
            [_traded(block, row[n : n + size]) for n in range(0, len(row), size)] for row in grid
        ]
        first += block.lane % size * (lanes * (size - 1))
        moves, lanes = moves[::size], lanes * size
    accesses = memory.accesses(block.first(rows), first, rows.offsets, moves)
    for (_, _, access), vector in zip(accesses, (x for row in grid for x in row), strict=True):
        with k.when(access.inside):
            k.store(memory.array, access.offset + access.shift, vector, lanes)


def _vectors(values: Sequence[Value], lanes: int, dtype: DType) -> Iterator[Value]:
    k = values[0].builder
    return (k.pack(values[n : n + lanes]).cast(dtype) for n in range(0, len(values), lanes))


def _traded(block: ThreadBlock, parts: Sequence[Value]) -> Value:
    """Word n of a row's thread m becomes word m of its thread n."""
    k, words = block.k, [part.bitcast(int32) for part in parts]
    for mask in (1 << n for n in range(len(words).bit_length() - 1)):
        is_high = (block.lane & mask).ne(0)
        for low in (n for n in range(len(words)) if not n & mask):
            a, b = words[low], words[low + mask]
            given = k.exchange(k.where(is_high, a, b), mask)
            words[low], words[low + mask] = k.where(is_high, given, a), k.where(is_high, b, given)
    return k.pack(words).bitcast(parts[0].dtype)
