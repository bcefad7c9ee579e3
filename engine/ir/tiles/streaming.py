"""A whole pipeline's product, by an instruction that takes its operands from registers.

The tensor cores never wait: operands are loaded one instruction's depth ahead, also across the
barrier between two steps, and the copies start a few at a time between the products.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from engine.ir.program import Value
from engine.ir.tiles.dot import multiply, operands_at
from engine.ir.tiles.instructions import Grid
from engine.ir.tiles.memory import GlobalTile, SharedTile
from engine.ir.tiles.pipeline import Copies, HeldCopy, Pipeline, is_plain
from engine.ir.tiles.registers import ThreadBlock, Tile, TileVariable
from engine.ir.tiles.transfers import Memory


def _operands(
    block: ThreadBlock, sums: TileVariable, tiles: Sequence[Memory], number: int
) -> tuple[Grid, Grid]:
    (left, right), depth = tiles, block.instruction.depth
    lefts, rights = operands_at(block, sums.layout, left, right.T, number * depth, depth)
    return lefts, list(rights)


def stream(block: ThreadBlock, sums: TileVariable, pipeline: Pipeline, depth: int) -> None:
    """The pipeline has been started, and its tiles are [rows, depth] and [columns, depth]."""
    k, instruction = block.k, block.instruction
    count, operands = depth // instruction.depth, partial(_operands, block, sums)
    first = operands(pipeline.take(k.const(0, k.index)), 0)
    carried = [TileVariable.of(Tile(sums.layout, grid)) for grid in first]
    with pipeline.loop() as step:
        current = carried[0].get().grid, carried[1].get().grid
        for number in range(1, count):
            coming = operands(pipeline.tiles(step), number)
            pipeline.refill(step, number - 1, count - 1)
            multiply(instruction, sums.grid, *current)
            current = coming
        pipeline.commit()
        coming = operands(pipeline.take(step + 1), 0)  # after the last step they are not used
        multiply(instruction, sums.grid, *current)
        for variable, grid in zip(carried, coming, strict=True):
            variable.set(Tile(sums.layout, grid))


def stream_through_one_slot(
    copies: Copies,
    sums: TileVariable,
    slots: Sequence[SharedTile],
    sources: Callable[[Value], Sequence[GlobalTile]],
    steps: Value,
    depth: int,
) -> None:
    """For copies that go through registers. One slot allows larger tiles, at constant addresses.

    A step's last operands wait in registers, and are multiplied while the slot is filled again.
    """
    block, k, instruction = copies.block, copies.k, copies.block.instruction

    def routes(step: Value) -> list[tuple[SharedTile, GlobalTile]]:
        return list(zip(slots, sources(k.minimum(step, steps - 1)), strict=True))

    for route in routes(k.const(0, k.index)):
        copies.start(*route)
    copies.commit()
    second = routes(k.const(1, k.index))
    held = [HeldCopy(block, *x) for x in second] if all(is_plain(*x) for x in second) else []
    k.barrier()
    with k.loop(0, steps) as step:
        for route in () if held else routes(step + 1):
            copies.start(*route)
        current = _operands(block, sums, slots, 0)
        for number in range(1, depth // instruction.depth):
            coming = _operands(block, sums, slots, number)
            multiply(instruction, sums.grid, *current)
            current = coming
        k.barrier()
        copies.commit()
        for copy, route in zip(held, routes(step + 2), strict=False):
            copy.swap(*route)
        multiply(instruction, sums.grid, *current)
        k.barrier()
