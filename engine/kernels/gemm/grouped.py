"""The grouped product on any GPU: the tiled GEMM, with tiles that find their rows at run time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from engine.base.errors import CompileError
from engine.base.expr import ceil_div
from engine.graph.movement import take
from engine.graph.node import const
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.ir.target import Target
from engine.kernels.gemm.gemv import Gemv, QuantizedGemv
from engine.kernels.gemm.groups import Groups, goes_row_by_row, most_tiles
from engine.kernels.gemm.problem import Operand, Problem, arrange
from engine.kernels.gemm.template import GROUP, Epilogue, Product, Template
from engine.kernels.gemm.tiled import TiledProduct
from engine.kernels.gemm.tiling import Tiling, WorkTile

# Unpacking a matrix into memory and reading it back moves as much as so many reads of its words.
_UNPACKING_READS = 8


def ranked(
    product: Product, target: Target, vector: int, rank: Callable[[Problem], Iterable[object]]
) -> Sequence[Template]:
    """`rank` gives the target's templates for a batch of average groups, the best first."""
    if goes_row_by_row(product, _UNPACKING_READS if product.packed else 1):
        return [(QuantizedGemv if product.packed else Gemv)(product, target)]
    problem = _arranged(product, vector)
    for average in rank(arrange(_average(product), vector)):
        if not isinstance(average, TiledProduct) or average.splits > 1:
            continue
        if average.tiling.stages * average.stage_bytes <= target.shared_bytes:  # for any depth
            return [GroupedProduct(problem, average.tiling)]
    raise CompileError(
        f"a grouped product needs larger blocks than this device's {target.max_threads} threads "
        f"and {target.shared_bytes:,} shared bytes; use another device"
    )


def _plain(product: Product, batch: tuple[str, ...], sizes: dict[str, int]) -> Product:
    """Of operands that lie as this product's do, for their shapes alone."""
    sizes = {**product.sizes, **sizes}
    axes = product.left_axes, product.right_labels
    left, right = ((*batch, *(str(x) for x in own if x != GROUP)) for own in axes)
    first, second = (const(0, [sizes[x] for x in own], product.dtype, "") for own in (left, right))
    groups = product.rows, product.columns, product.depth
    return Product(first, left, second, right, sizes, batch, *groups)


def _average(product: Product) -> Product:
    (ragged,) = product.depth if product.batch else product.rows
    count = min(product.sizes[GROUP], rows := product.sizes[ragged])
    return _plain(product, (GROUP,), {GROUP: count, ragged: ceil_div(rows, count)})


def _arranged(product: Product, vector: int) -> Problem:
    """As one plain product's, but with the whole operands."""
    one = arrange(_plain(product, (), {}), vector)
    left, right = (
        take(node, node.ndim - 1, 0, like.node.shape[-1])
        for node, like in ((product.left, one.left), (product.right, one.right))
    )
    own = iter(one.right.axes)
    axes = tuple(GROUP if label == GROUP else next(own) for label in product.right_labels)
    return replace(
        one, product=product, left=Operand(left, one.left.axes), right=Operand(right, axes)
    )


class GroupedProduct(TiledProduct):
    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        super().__init__(problem, tiling)
        assert problem.product.bounds
        self.name, self.operands = f"grouped_{self.name}", (*self.operands, problem.product.bounds)

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        product, tiling, schedule = self.problem.product, self.tiling, self.schedule
        *matrices, bounds = operands
        groups = Groups(k, product, bounds)
        if product.batch:  # a group's rows are the depth
            tile = schedule.tile(k, k.grid(schedule.count, tiling.threads))
            _, first, stop, _ = groups.whole(tile.batch[GROUP])
            steps = k.maximum(stop - first + (tiling.depth - 1), 0) // tiling.depth
            tile = tile._replace(stop_step=steps, first_depth=first, stop_depth=stop)
            self.multiply(k, tile._replace(first_step=k.const(0, k.index)), matrices, epilogue)
            return
        number = k.grid(most_tiles(product, tiling.rows) * schedule.across, tiling.threads)
        group, first, stop, real = groups.of_tile(number // schedule.across, tiling.rows)
        zero, column = k.const(0, k.index), number % schedule.across * tiling.columns
        steps = k.where(real, k.const(schedule.steps, k.index), 0)
        tile = WorkTile(zero, {GROUP: group}, first, column, zero, steps, stop_row=stop)
        with k.when(first < stop):
            self.multiply(k, tile, matrices, epilogue)

    def depth_of(self, tile: WorkTile, step: Value) -> Value:
        """With no steps at all, a pipeline may still fetch the one before the first."""
        return step.builder.maximum(step, 0) * self.tiling.depth + tile.first_depth
