"""A whole pipeline's product, by an instruction that takes its operands from registers.

The tensor cores never wait: operands are loaded one instruction's depth ahead, also across the
barrier between two steps, and the copies start a few at a time between the products.
"""

from __future__ import annotations

from collections.abc import Sequence

from engine.ir.tiles.dot import multiply, operands_at
from engine.ir.tiles.instructions import Grid
from engine.ir.tiles.pipeline import Pipeline
from engine.ir.tiles.registers import ThreadBlock, Tile, TileVariable
from engine.ir.tiles.transfers import Memory


def stream(block: ThreadBlock, sums: TileVariable, pipeline: Pipeline, depth: int) -> None:
    """The pipeline has been started, and its tiles are [rows, depth] and [columns, depth]."""
    k, instruction = block.k, block.instruction
    count = depth // instruction.depth

    def operands(tiles: Sequence[Memory], number: int) -> tuple[Grid, Grid]:
        (left, right), at = tiles, number * instruction.depth
        lefts, rights = operands_at(block, sums.layout, left, right.T, at, instruction.depth)
        return lefts, list(rights)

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
