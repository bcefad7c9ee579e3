"""Tensor-core templates for NVIDIA GPUs, and the choice among them."""

from collections.abc import Sequence

from engine.ir.builder import Builder
from engine.ir.program import Array
from engine.ir.target import Target
from engine.kernels.gemm import grouped, multiply_add
from engine.kernels.gemm.epilogues import EpilogueCost, measure
from engine.kernels.gemm.gemv import for_few_rows
from engine.kernels.gemm.problem import Problem, arrange
from engine.kernels.gemm.template import MOST_VARIANTS, Epilogue, Product, Template
from engine.targets.nvidia.kernels import quantized
from engine.targets.nvidia.kernels.candidates import Candidate, candidates
from engine.targets.nvidia.kernels.cost import cycles
from engine.targets.nvidia.kernels.sizes import VECTOR

_LEAST_PRODUCTS = 512  # in one batch entry; fewer leave even the smallest tile nearly empty
_FEW_ROWS = 4  # up to which ordinary arithmetic keeps up with memory
_MOST_KNOWN = 64
_known: dict[object, list[Candidate]] = {}  # by kind of product, the cheapest first


class _Choice(Template):
    """Its operands and splits are settled at once, and its tiling when the epilogue is known."""

    def __init__(self, problem: Problem, rivals: Sequence[Candidate], place: int) -> None:
        """It is the one of `rivals`, which have equal splits, that comes at `place` by cost."""
        self._rivals, self._place = rivals, place
        self.name, self.splits = rivals[place].name, rivals[place].splits
        self.operands = problem.left.node, problem.right.node

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        cost = measure(k, epilogue, self._rivals[0].pieces.lanes)
        chosen = sorted(self._rivals, key=lambda rival: cycles(rival, k.target, cost))[self._place]
        k.kernel.name = chosen.name
        chosen.emit(k, operands, epilogue)


def ranked(product: Product, target: Target) -> Sequence[Template]:
    """The cheapest first. None for products so small or thin that tensor cores would not help."""
    if not product.dtype.is_half:
        return multiply_add.ranked(product, target)

    def by_cost(problem: Problem) -> list[Candidate]:
        plain = EpilogueCost()
        return sorted(candidates(problem, target), key=lambda x: cycles(x, target, plain))

    if product.bounds:
        return grouped.ranked(product, target, VECTOR, by_cost)
    if found := quantized.ranked(product, target) or for_few_rows(product, target, _FEW_ROWS):
        return found
    groups = product.rows, product.columns, product.depth
    if not all(groups) or product.size(sum(groups, ())) < _LEAST_PRODUCTS:
        return []
    problem = arrange(product, VECTOR)
    if (every := _known.get(key := (product.signature, product.batch, target))) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = every = by_cost(problem)
    by_splits: dict[int, list[Candidate]] = {}
    places = []
    for template in every:
        places.append((rivals := by_splits.setdefault(template.splits, []), len(rivals)))
        rivals.append(template)
    return [_Choice(problem, *place) for place in places[:MOST_VARIANTS]]
