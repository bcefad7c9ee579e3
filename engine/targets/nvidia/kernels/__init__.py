"""Tensor-core templates for NVIDIA GPUs, and the choice among them."""

import bisect
from collections.abc import Sequence
from operator import itemgetter

from engine.ir.builder import Builder
from engine.ir.program import Array
from engine.ir.target import Target
from engine.ir.tiles.memory import VECTOR_BYTES
from engine.kernels.gemm import grouped, multiply_add
from engine.kernels.gemm.epilogues import EpilogueCost, measure
from engine.kernels.gemm.gemv import for_few_rows
from engine.kernels.gemm.problem import Problem, arrange
from engine.kernels.gemm.template import MOST_VARIANTS, Epilogue, Product, Template
from engine.targets.nvidia.kernels import quantized, streamed
from engine.targets.nvidia.kernels.candidates import Candidate, candidates, instructions_for
from engine.targets.nvidia.kernels.cost import cycles

_LEAST_PRODUCTS = 512  # in one batch entry; fewer leave even the smallest tile nearly empty
_FEW_ROWS = 4  # up to which ordinary arithmetic keeps up with memory
_MOST_KNOWN = 64
_Costed = tuple[float, Candidate]  # with its cycles, if its epilogue is a plain store
_known: dict[object, list[_Costed]] = {}  # by kind of product, the cheapest first


class _Choice(Template):
    """Its operands and splits are settled at once, and its tiling when the epilogue is known."""

    def __init__(self, problem: Problem, rivals: Sequence[_Costed], place: int) -> None:
        """It is the one of `rivals`, which have equal splits, that comes at `place` by cost."""
        self._rivals, self._place = rivals, place
        self.name, self.splits = rivals[place][1].name, rivals[place][1].splits
        self.operands, self.warps = problem.nodes, max(x.launched_warps for _, x in rivals)

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        (_, first), best = self._rivals[0], list[_Costed]()
        cost = measure(k, epilogue, first.pieces.lanes, first.tiling.instruction.total)
        stores_less = cost.stored_bytes < EpilogueCost().stored_bytes
        for plain, rival in self._rivals:
            if not stores_less and len(best) > self._place and plain > best[self._place][0]:
                break  # The others cost more than that even with a plain store.
            bisect.insort(best, (cycles(rival, k.target, cost), rival), key=itemgetter(0))
        _, chosen = best[self._place]
        k.kernel.name = chosen.name
        chosen.emit(k, operands, epilogue)


def ranked(product: Product, target: Target) -> Sequence[Template]:
    """The cheapest first. None for products so small or thin that tensor cores would not help."""
    if found := _on_tensor_cores(product, target):
        return found
    is_tiny = product.dtype.is_half and instructions_for(product, target)
    return (
        [] if product.widens_to or product.tail or is_tiny else multiply_add.ranked(product, target)
    )


def arranged(product: Product, target: Target) -> Problem:
    """Only 16-bit floats can be transposed as they leave shared memory.

    A step's worth of float32 is few enough to be read one by one, where that saves a copy.
    """
    best = instructions_for(product, target)[0]
    transposes = best.transposes and best.operand.itemsize > 1
    return arrange(product, VECTOR_BYTES // best.operand.itemsize, transposes)


def _on_tensor_cores(product: Product, target: Target) -> Sequence[Template]:
    if not instructions_for(product, target) or (product.windows and product.widens_to):
        return []

    def costed(problem: Problem) -> list[_Costed]:
        every = ((cycles(x, target, EpilogueCost()), x) for x in candidates(problem, target))
        return sorted(every, key=itemgetter(0))

    def by_cost(problem: Problem) -> list[Candidate]:
        return [template for _, template in costed(problem)]

    if product.bounds:
        return grouped.ranked(product, target, VECTOR_BYTES // product.dtype.itemsize, by_cost)
    if found := streamed.ranked(product, target) or quantized.ranked(product, target):
        return found
    few = 1 if product.formats else 0 if product.widens_to else _FEW_ROWS
    if found := for_few_rows(product, target, few):
        return found
    groups = product.rows, product.columns, product.depth
    if not all(groups) or product.size(sum(groups, ())) < _LEAST_PRODUCTS:
        return []
    problem = arranged(product, target)
    if (every := _known.get(key := (product.signature, product.batch, target))) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = every = costed(problem)
    by_splits: dict[int, list[_Costed]] = {}
    places = []
    for entry in every:
        places.append((rivals := by_splits.setdefault(entry[1].splits, []), len(rivals)))
        rivals.append(entry)
    return [_Choice(problem, *place) for place in places[:MOST_VARIANTS]]
