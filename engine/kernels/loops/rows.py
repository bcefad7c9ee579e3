"""GPU kernels whose threads hold a row in registers for all their passes over it, as in a norm.

A thread has the same columns of every row that it takes. So it can also add up its columns across
those rows, and the gradients of a norm's weights need no pass of their own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.base.dtypes import bool_
from engine.base.expr import ceil_div
from engine.base.opcodes import neutral
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.butterfly import Butterfly
from engine.ir.launch import power_of_two
from engine.ir.program import Array, Value, Variable
from engine.kernels.loops.addressing import known, lane
from engine.kernels.loops.evaluate import Buffers, Evaluator
from engine.kernels.loops.nest import Member, Nest, bind, part_variable, size_of
from engine.kernels.loops.schedule import HELD_THREADS, Tiling, held_lanes
from engine.kernels.loops.sweeps import Bindings


class _Step(NamedTuple):
    """One of a thread's vectors. One past the row's end repeats the last, and does not count."""

    bindings: Bindings
    counts: Value
    totals: dict[Node, Variable]  # of the crossing members


def emit_rows(k: Builder, nest: Nest, buffers: Buffers, tiling: Tiling) -> None:
    _, across, along, rows, _ = tiling
    blocks = nest.crossing[0].node.shape[0] // across if nest.crossing else ceil_div(rows, across)
    _emit_block(k, nest, buffers, tiling, k.grid(blocks, across * along), blocks)


def emit_lead(
    k: Builder, nest: Nest, buffers: Buffers, staged: Array, meanwhile: Callable[[], None]
) -> None:
    """A template's `Fill`: each block runs all of a small nest. A map counts as one row."""
    axes = nest.axes if nest.reduced else [axis._replace(reduced=True) for axis in nest.axes]
    nest = replace(nest, axes=nest.collapse(axes))
    (node,) = (member.node for member in nest.members if member.stored)
    buffers.divert(node, staged)
    lanes, rows = held_lanes(nest), size_of(nest.kept)
    across, extent = power_of_two(rows), size_of(nest.reduced) // lanes
    tiling = Tiling(lanes, across, k.kernel.threads // across, rows, extent)
    _emit_block(k, nest, buffers, tiling, k.const(0, k.index), 1, meanwhile)


def _emit_block(
    k: Builder,
    nest: Nest,
    buffers: Buffers,
    tiling: Tiling,
    block: Value,
    blocks: int,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    lanes, across, along, rows, extent = tiling
    groups, crossing, thread = ceil_div(rows, across), nest.crossing, k.thread()
    slot, turn = thread // along, thread % along

    def step(first: int) -> _Step:
        place, counts = _limited(k, turn + first, first + along, extent)
        starts = {
            m.node: k.const(neutral(m.combine, m.node.dtype), m.node.dtype, lanes) for m in crossing
        }
        totals = {node: k.variable(start) for node, start in starts.items()}
        return _Step(bind(nest.reduced, known(place, extent) * lanes + lane(lanes)), counts, totals)

    steps, share = [step(first) for first in range(0, extent, along)], Butterfly(k, 1, along)

    def take(group: Value) -> None:
        row, active = _limited(k, group * across + slot, groups * across, rows)
        kept = bind(nest.kept, known(row, rows))
        held, is_writer = _Row(k, nest, buffers, kept, active, steps, lanes), turn.eq(0)
        held.load()
        meanwhile()
        held.run(share, is_writer)

    if not crossing:
        take(block)
        return
    k.kernel.resident_blocks = HELD_THREADS // (across * along)
    with k.loop(block, groups, blocks) as group:
        take(group)
    parts = blocks * across
    part = dict.fromkeys(part_variable(parts).variables, known(block * across + slot, parts))
    for bindings, counts, totals in steps:
        with k.when(counts):
            at = Evaluator(k, buffers, nest, {**part, **bindings}, lanes)
            for member in crossing:
                at.store(member.node, member.offset, totals[member.node].get())


def _limited(k: Builder, index: Value, bound: int, size: int) -> tuple[Value, Value]:
    """An index that is below `bound`, brought below `size`, and whether it was already."""
    if bound <= size:
        return index, k.const(True, bool_)
    return k.minimum(index, size - 1), index < size


class _Row:
    def __init__(
        self,
        k: Builder,
        nest: Nest,
        buffers: Buffers,
        kept: Bindings,
        active: Value,
        steps: Sequence[_Step],
        lanes: int,
    ) -> None:
        self._k, self._nest, self._active, self._steps = k, nest, active, steps
        self._results: dict[Node, Value] = {}
        self._evaluator = functools.partial(Evaluator, k, buffers, nest, at_hand=self._results)
        self._kept, self._counts = kept, [active & step.counts for step in steps]
        self._places = [
            self._evaluator({**kept, **step.bindings}, lanes, active=counts)
            for step, counts in zip(steps, self._counts, strict=True)
        ]

    def run(self, share: Butterfly, is_writer: Value) -> None:
        for stage in range(self._nest.last_stage + 1):
            members = [member for member in self._nest.members if member.stage == stage]
            reduced = [member for member in members if member.role == "reduced"]
            own = [self._total(member) for member in reduced]
            self._write([member for member in members if member.role in ("full", "crossing")])
            for member, total in zip(reduced, own, strict=True):
                self._results[member.node] = share(member.combine, total)
            finished = [member for member in members if member.role in ("reduced", "kept")]
            at = self._evaluator(self._kept, 1, active=self._active)
            self._results.update({member.node: at.of(member) for member in finished})
            with self._k.when(self._active & is_writer):
                self._evaluator(self._kept, 1).store_all(finished)

    def load(self) -> None:
        """All of the row at once, so that the waits for memory overlap."""
        nest = self._nest
        rows = {axis.atom for axis in nest.kept}
        for term in nest.plain_loads():
            if not rows or rows & term.arg.offset.variables:
                for at in self._places:
                    at.value(term)

    def _counted(self, member: Member, at: Evaluator, counts: Value) -> Value:
        filler = neutral(member.combine, member.term.dtype)
        return self._k.where(counts, at.vector(member.term), filler)

    def _total(self, member: Member) -> Value:
        k, pairs = self._k, zip(self._places, self._steps, strict=True)
        vectors = (self._counted(member, at, step.counts) for at, step in pairs)
        total = functools.reduce(functools.partial(k.apply, member.combine), vectors)
        return k.fold(member.combine, total)

    def _write(self, members: Sequence[Member]) -> None:
        k, full = self._k, [member for member in members if member.role == "full"]
        for at, step, counts in zip(self._places, self._steps, self._counts, strict=True):
            for member in members:
                if total := step.totals.get(member.node):
                    value = self._counted(member, at, counts)
                    total.set(k.apply(member.combine, total.get(), value))
            values = {member.node: at.of(member) for member in full}
            with k.when(counts):
                # Its own, as the addresses that it computes are not visible after this block.
                inside = self._evaluator({**self._kept, **step.bindings}, at.lanes, at_hand=values)
                inside.store_all(full)
