"""Keeping a long row in shared memory between the passes of a GPU block over it."""

from __future__ import annotations

from engine.ir.builder import Builder
from engine.kernels.loops.evaluate import Evaluator
from engine.kernels.loops.nest import Nest, position, size_of
from engine.kernels.loops.schedule import LONG_ROW
from engine.kernels.loops.terms import TermKind, reachable

_ROOM = 0.45  # of the shared memory, so that two blocks fit


class Stash:
    """What the first pass loads. A thread takes the same elements in each pass, so none waits.

    It holds nothing unless the block has one row, which is too long for the caches and fits here.
    """

    def __init__(self, k: Builder, nest: Nest, is_one_row: bool) -> None:
        length, own = size_of(nest.reduced), {member.node for member in nest.members}
        first = reachable(m.term for m in nest.members if not m.stage and m.role != "kept")
        loads = [term for term in first if term.op is TermKind.LOAD and term.arg.node not in own]
        streamed = [term for term in loads if term.arg.node.numel >= size_of(nest.axes)]
        fits = length * sum(x.dtype.itemsize for x in streamed) <= _ROOM * k.target.shared_bytes
        pays = is_one_row and nest.last_stage and length >= LONG_ROW and fits
        self._arrays = {term: k.shared(term.dtype, length) for term in streamed if pays}
        self._length, self._place = length, position(nest.reduced)

    def __call__(self, at: Evaluator, stage: int) -> None:
        for term, array in self._arrays.items():
            if stage:
                at.recall(term, array, self._length, self._place)
            else:
                at.remember(term, array, self._place)
