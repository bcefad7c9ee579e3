"""The product of two tiles, by any matrix instruction."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from engine.base.dtypes import DType, int32
from engine.ir.builder import Builder
from engine.ir.program import Value
from engine.ir.tiles.instructions import Asynchrony, Grid, MatrixInstruction, Sums
from engine.ir.tiles.layout import Digit, Dimension, Layout
from engine.ir.tiles.memory import SharedTile
from engine.ir.tiles.registers import ThreadBlock, Tile, TileVariable
from engine.ir.tiles.transfers import Memory, arrangement_for, load, store_shared

_UNROLLED = 16  # multiply-adds to each sum, in one turn of their loop
Rows = Iterable[Sequence[Value]]


def dot(
    block: ThreadBlock,
    sums: TileVariable,
    left: Tile | Memory,
    right: Memory,
    depth: int,
    adds: bool = True,
    meanwhile: Callable[[], None] | None = None,
) -> None:
    """sums += left × right. Use it inside `products`, and `wait` before reading the sums.

    A left tile in registers comes from `as_operand` or `held`. The sums are zeros if it does not
    add. `meanwhile` runs while the first operands are on their way to registers, if they go there.
    """
    instruction = block.instruction
    if instruction.asynchrony:
        (_in_parts if instruction.promoted else _asynchronously)(
            block, sums, left, right, depth, adds
        )
        return
    operands = functools.partial(operands_at, block, sums.layout, left, right)
    if instruction.depth == 1:  # a loop, whose turns are a vector long if an operand lies so
        assert not isinstance(left, Tile)
        step = 1 if left.transposed and not right.transposed else 4
        if meanwhile:
            meanwhile()
        unroll = min(depth, _UNROLLED if step == 1 else _UNROLLED // 2) // step
        with block.k.loop(block.k.const(0, block.thread.dtype), depth, step, unroll) as at:
            multiply(instruction, sums.grid, *operands(at, step))
        return
    fragments: Iterable[tuple[Grid, Rows]]
    fragments = (operands(at, instruction.depth) for at in range(0, depth, instruction.depth))
    for lefts, rights in _ahead(fragments, meanwhile) if meanwhile else fragments:
        multiply(instruction, sums.grid, lefts, rights)


def operands_at(
    block: ThreadBlock,
    sums: Layout,
    left: Tile | Memory,
    right: Memory,
    at: Value | int,
    depth: int,
) -> tuple[Grid, Rows]:
    """What `multiply` takes for some of the depth. The right one is loaded as it is needed."""
    instruction = block.instruction
    rows = _in_place_of(sums.rows, instruction.sums.rows, instruction.left.rows)
    columns = _in_place_of(sums.columns, instruction.sums.columns, instruction.right.rows)
    if isinstance(left, Tile):
        assert isinstance(at, int)
        lefts = _words(instruction, left, at)
    else:
        lefts = list(_fragment(block, left.at(0, at), rows, depth, True))
    return lefts, _fragment(block, right.T.at(0, at), columns, depth, False)


def _ahead(
    fragments: Iterable[tuple[Grid, Rows]], meanwhile: Callable[[], None]
) -> Iterator[tuple[Grid, Rows]]:
    """Each depth's are loaded before those of the one before are used."""
    loaded = ((lefts, list(rights)) for lefts, rights in fragments)
    first = next(loaded)
    meanwhile()
    return (current for current, _ in itertools.pairwise(itertools.chain([first], loaded, [first])))


def _in_place_of(whole: Dimension, old: Dimension, new: Dimension) -> Dimension:
    return new.inside(*whole.digits[: len(whole.digits) - len(old.digits)])


def _words(instruction: MatrixInstruction, operand: Tile, at: int) -> Grid:
    """One instruction's part of a packed operand."""
    count = len(instruction.left.columns.offsets) // instruction.packing
    return [row[at // instruction.depth * count :][:count] for row in operand.grid]


def _fragment(
    block: ThreadBlock, memory: Memory, outer: Dimension, depth: int, is_left: bool
) -> Rows:
    """This thread's packed elements of an operand [outer, depth]."""
    instruction = block.instruction
    if instruction.load and isinstance(memory, SharedTile):
        own = memory.at(block.warps_first(outer), 0)
        if rows := instruction.load(block.lane, own, outer.offsets, is_left):
            return rows
    along = (instruction.left if is_left else instruction.right).columns
    layout = Layout(outer, along.inside(Digit(depth // instruction.depth)))
    return load(block, memory, layout, instruction.element).packed(instruction.element).grid


def multiply(instruction: MatrixInstruction, sums: Sums, lefts: Grid, rights: Rows) -> None:
    k, rights = sums[0][0].builder, iter(rights)
    down, across = (len(dimension.offsets) for dimension in instruction.sums)
    words = max(len(instruction.left.columns.offsets) // instruction.packing, 1)
    right_words = max(len(instruction.right.columns.offsets) // instruction.packing, 1)
    for column in range(0, len(sums[0]), across):
        right = [next(rights) for _ in instruction.right.rows.offsets]
        for n, row in itertools.product(range(len(lefts[0]) // words), range(0, len(sums), down)):
            totals = [x[column : column + across] for x in sums[row : row + down]]
            a = [x[n * words :][:words] for x in lefts[row : row + down]]
            b = [x[n * right_words :][:right_words] for x in right]
            parts = _zeros_like(totals) if instruction.promoted else totals
            instruction.multiply(k, parts, a, b, True)
            if instruction.promoted:
                _add(totals, parts)


def _zeros_like(sums: Sums) -> Sums:
    return [[x.builder.variable(x.builder.const(0, x.dtype)) for x in row] for row in sums]


def _add(totals: Sums, parts: Sums) -> None:
    for total, part in zip(itertools.chain(*totals), itertools.chain(*parts), strict=True):
        total.set(total.get() + part.get())


def _in_parts(
    block: ThreadBlock,
    sums: TileVariable,
    left: Tile | Memory,
    right: Memory,
    depth: int,
    adds: bool,
) -> None:
    """One instruction's rows at a time, so that their short sums take few more registers.

    It is a loop, or the assembler would give each part registers of its own.
    """
    assert adds and not isinstance(left, Tile)
    k, rows = block.k, block.instruction.sums.rows
    down = len(rows.offsets)
    count = len(sums.grid) // down
    with k.loop(k.const(0, int32), count) as number:
        parts = TileVariable(sums.layout, _zeros_like(sums.grid[:down]))
        with _grouped(k, block.instruction.asynchrony):
            _asynchronously(block, parts, left.at(number * rows.size, 0), right, depth, False)
        wait(block, 0, parts)
        for n in range(count):
            with k.when(count == 1 or number.eq(n)):
                _add(sums.grid[n * down :][:down], parts.grid)


def _asynchronously(
    block: ThreadBlock,
    sums: TileVariable,
    left: Tile | Memory,
    right: Memory,
    depth: int,
    adds: bool,
) -> None:
    instruction, rows = block.instruction, sums.layout.rows
    down, warps = len(instruction.sums.rows.offsets), instruction.threads // block.warp_size
    first = rows.index(block.warp // warps * instruction.threads)
    for at, row in itertools.product(
        range(0, depth, instruction.depth), range(0, len(sums.grid), down)
    ):
        a: Grid | Memory
        if isinstance(left, Tile):
            a = _words(instruction, left, at)[row : row + down]
        else:
            a = left.at(first, at).at(rows.offsets[row], 0)
        instruction.multiply(
            block.k, sums.grid[row : row + down], a, right.T.at(0, at), adds or at > 0
        )


def as_operand(block: ThreadBlock, tile: Tile, dtype: DType) -> Tile | Memory:
    """A left operand of `dtype` from a tile of sums. It stays in registers if the two lie alike."""
    if block.instruction.chains:
        return tile.packed(dtype)
    arrangement = arrangement_for(block.instruction, dtype, *(x.size for x in tile.layout))
    array = block.scratch(arrangement.nbytes, arrangement.alignment).viewed_as(dtype)
    block.k.barrier()
    store_shared(block, memory := SharedTile(array=array, arrangement=arrangement), tile)
    block.barrier()
    return memory


def held(block: ThreadBlock, memory: Memory, rows: Dimension, depth: int) -> Tile:
    """A left operand in registers, for several products."""
    step = block.instruction.depth
    parts = [_fragment(block, memory.at(0, at), rows, step, True) for at in range(0, depth, step)]
    return Tile(Layout(rows), [list(itertools.chain(*row)) for row in zip(*parts, strict=True)])


def products(block: ThreadBlock) -> contextlib.AbstractContextManager[None]:
    """Makes the products inside it one group, which `wait` counts. Promoted ones end at once."""
    return _grouped(block.k, None if block.instruction.promoted else block.instruction.asynchrony)


@contextlib.contextmanager
def _grouped(k: Builder, asynchrony: Asynchrony | None) -> Iterator[None]:
    if asynchrony:
        asynchrony.begin(k)
    yield
    if asynchrony:
        asynchrony.commit(k)


def wait(block: ThreadBlock, pending: int, *finished: TileVariable) -> None:
    """Until at most `pending` groups of products are unfinished, and so these sums are done."""
    if asynchrony := block.instruction.asynchrony:
        asynchrony.wait(block.k, pending)
        for sums in finished:
            sums.set(pinned(block, sums.get()))


def pinned(block: ThreadBlock, tile: Tile) -> Tile:
    """Has it computed by this point, and used only after it, beside products that are running."""
    if not (asynchrony := block.instruction.asynchrony):
        return tile
    values = iter(asynchrony.pin(block.k, [value for row in tile.grid for value in row]))
    return Tile(tile.layout, [[next(values) for _ in row] for row in tile.grid])
