"""Gathering the stored nodes into as few loop nests as their dependencies allow.

Nodes come in program order. Each joins a nest that makes one of its operands or reads the same
large one, provided that it needs from that nest only what is at hand at the same index.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from engine.base.opcodes import Op
from engine.graph.node import Node
from engine.kernels.loops.nest import (
    Axis,
    Member,
    Nest,
    Role,
    axes_of,
    combining,
    in_parts,
    position,
    size_of,
    split,
)
from engine.kernels.loops.schedule import crossing_parts, parts_for
from engine.kernels.loops.terms import TermKind, load_term, reachable
from engine.passes.formulas import Formulas
from engine.passes.graph import Graph
from engine.passes.options import Options
from engine.passes.rematerialization import Rematerializer
from engine.passes.storage import HEADS, is_unrolled

_MAX_BUFFERS, _MAX_TERMS, _MAX_STAGES, _MAX_CROSSING = 64, 400, 4, 3
_PLAIN_SUM = 6  # terms, with the loads and casts
_BY_WARPS = Op.MAX, Op.MIN, Op.ADD
_RECENT = 8  # turns
_LARGE = 1 << 20  # bytes


def fuse(graph: Graph, options: Options) -> Graph:
    fuser = _Fuser(graph, options)
    for node in graph.nodes:
        if node in graph.stored and node.op is not Op.INPUT and node.numel:
            fuser.place(node)
    nests = sorted(fuser.turn, key=fuser.turn.__getitem__)
    needed = {*graph.outputs, *(node for node, readers in fuser.readers.items() if readers)}
    for nest in nests:
        nest.members = [replace(member, stored=member.node in needed) for member in nest.members]
        if nest.head and nest.template and nest.head in needed:
            offset = position(nest.axes)
            nest.members.append(Member(nest.head, "full", load_term(nest.head, offset), offset))
    return replace(graph, nests=tuple(nests))


def split_reductions(graph: Graph, options: Options) -> Graph:
    """A long reduction becomes one kernel over its parts and another that combines them."""
    nests = []
    for nest in graph.nests:
        while not (nest.head or nest.last_stage) and (parts := parts_for(nest, options.target)) > 1:
            first, nest = split(nest, parts)
            nests.append(first)
        nests.append(nest)
    return replace(graph, nests=tuple(nests))


def _stands_alone(node: Node) -> bool:
    """A fence must wait for its turn, and the copy of a scatter's base may yet be dropped."""
    return node.op is Op.DENSE and node.arg.purpose in ("fence", "scatter")


def _are_twins(first: Nest, second: Nest) -> bool:
    """Products of the same few rows share a launch, unless an epilogue reads the other's result."""
    heads = [x.head for x in (first, second) if x.head and x.template and x.template.is_brief]
    return len(set(heads)) == 2 and heads[0].sources[0] is heads[1].sources[0]


def _totals(graph: Graph) -> dict[Node, Node]:
    """For a sum or an extreme that is only on the way to one number, that number."""
    uses = Counter(source for node in graph.nodes for source in node.sources)
    found: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.op is Op.REDUCE and node.arg.combine in _BY_WARPS and node.numel == 1:
            (source,) = node.sources
            if source.op is Op.RESHAPE and uses[source] == 1 and source not in graph.stored:
                (source,) = source.sources
            is_step = source.op is Op.REDUCE and source.arg.combine is node.arg.combine
            is_step &= uses[source] == 1 and source not in graph.outputs
            found[source if is_step and node in graph.stored else node] = node
    return found


class _Fuser:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.formulas = Formulas(graph.layouts, graph.stored)
        self.rematerializer = Rematerializer(graph.nodes, graph.stored, self.formulas)
        self.layouts, self.target = graph.layouts, options.target
        self.overwrites = graph.donations(options)
        self._state = set(self.overwrites.values())
        self.turn: dict[Nest, int] = {}
        self.readers: defaultdict[Node, list[Nest]] = defaultdict(list)  # other than its own nest
        self._home: dict[Node, Nest] = {}
        self._pinned: set[Nest] = set()  # that a later nest waits for
        self._parts: dict[Node, Node] = {}  # that a nest computes of a reduction across its rows
        self._totals = _totals(graph)
        self._turns = itertools.count()
        self._of_scalars: Nest | None = None  # the last such; unrelated ones can share its launch
        self._late = {graph.inputs[number] for number in options.late}
        self._closed: set[Nest] | None = None  # those before the first to read a late input

    def place(self, node: Node) -> None:
        if node.op is Op.RESULT:
            self._home[node] = self._home[node.sources[0]]
            self._home[node].results[node.arg] = node
            return
        if node in self._home or self._join_turned(node) or self._join_total(node):
            return
        alone = self._alone(node)
        self._place(node, alone)
        if parts := self._parts.pop(node, None):
            self._home[parts] = self._home[node]
            self._place(node, combining(alone, {node: parts}))

    def _place(self, node: Node, alone: Nest) -> None:
        reads = alone.reads()
        before = [self._home[read] for read in reads if read in self._home]
        if node in self.overwrites:
            before += self.readers[self.overwrites[node]]
        if self._closed is None and not self._late.isdisjoint(reads):
            self._closed = set(self.turn)
        nest, closed = alone, self._closed or ()
        may_join = not (alone.head or _stands_alone(node))
        for candidate in self._candidates(alone, reads) if may_join else ():
            if candidate in closed or any(_are_twins(candidate, other) for other in before):
                continue
            others = [self.turn[other] for other in before if other is not candidate]
            early = max(others, default=-1) > self.turn[candidate]
            if not (early and self._cannot_wait(candidate)) and self._join(candidate, node, alone):
                nest = candidate
                if early:
                    self.turn[nest] = next(self._turns)
                break
        if nest is alone:
            self.turn[nest] = next(self._turns)
            if may_join and not nest.axes and self.target.costly_launches:
                self._of_scalars = nest
        self._home[node] = nest
        self._pinned.update(other for other in before if other is not nest)
        for read in reads:
            if self._home.get(read) is not nest:
                self.readers[read].append(nest)

    def _join_turned(self, node: Node) -> bool:
        """A transposed copy of bytes, which is their last use, is made along with them."""
        is_copy = node.op is Op.DENSE and node.arg.purpose == "layout" and node.dtype.itemsize == 1
        if not (is_copy and self.target.simt) or node in self.overwrites:
            return False
        if len(axes := axes_of(self.layouts.shape(node))) != 2:
            return False
        term = self.formulas.definition(node, self.layouts.index(node, [x.variable for x in axes]))
        if term.op is not TermKind.LOAD or term.arg.offset != position(axes[::-1]):
            return False
        nest, (columns, rows) = self._home.get(source := term.arg.node), axes
        if not nest or nest.head or nest.reduced or self.rematerializer.lives_on(source, node):
            return False
        if size_of(nest.axes) != node.numel or nest.axes[-1].size != columns.size:
            return False
        if not any(m.node is source and m.role == "full" for m in nest.members):
            return False
        offset = nest.axes[-1].variable * rows.size + position(nest.axes[:-1])
        nest.members.append(Member(node, "turned", load_term(source, position(nest.axes)), offset))
        self._home[node] = nest
        return True

    def _join_total(self, node: Node) -> bool:
        """A product's epilogue finds the total of each warp, and a small nest that of those."""
        if not (whole := self._totals.get(node)) or is_unrolled(node) or whole in self.overwrites:
            return False
        reads = (alone := self._alone(node)).reads()
        homes = [self._home[read] for read in reads if read in self._home]
        nest = max(homes, key=self.turn.__getitem__, default=alone)
        if not (nest.head and nest.template and self._late.isdisjoint(reads)):
            return False
        template, product = nest.head.arg
        if not (warps := template.warps) or (product.bound and product.bound.of_rows):
            return False
        member = replace(alone.members[0], node=whole, offset=position([]))
        parts = replace(in_parts(member, warps), role="crossing")
        if not self._join(nest, parts.node, Nest(axes_of(alone.shape), [parts])):
            return False
        self._pinned.update(home for home in homes if home is not nest)
        for read in (x for x in reads if self._home.get(x) is not nest):
            self.readers[read].append(nest)
        self._home[parts.node] = nest
        self._place(whole, combining(Nest([], [member]), {whole: parts.node}))
        return True

    def _cannot_wait(self, nest: Nest) -> bool:
        """A sum of large temporaries, such as a bias's gradient, would keep them all that time."""
        if nest in self._pinned or self.target.costly_launches:
            return nest in self._pinned
        made = max((member.node.nbytes for member in nest.members), default=0)
        sizes = (read.nbytes for read in nest.reads() if read.op is not Op.INPUT)
        return any(size >= max(2 * made, _LARGE) for size in sizes)

    def _candidates(self, alone: Nest, reads: Sequence[Node]) -> Iterator[Nest]:
        producers = {self._home[read] for read in reads if read in self._home}
        yield from sorted(producers, key=lambda nest: -self.turn[nest])
        large = [read for read in reads if read.numel >= size_of(alone.axes)]
        siblings = {nest for read in large for nest in self.readers[read][-2:]} - producers
        if alone.members[0].node.op is Op.DENSE:  # made long before its use, a copy holds memory
            now = next(self._turns)
            siblings = {nest for nest in siblings if now - self.turn[nest] <= _RECENT}
        yield from sorted((s for s in siblings if not s.head), key=lambda nest: -self.turn[nest])
        if self._of_scalars and not alone.axes:
            yield self._of_scalars

    def _alone(self, node: Node) -> Nest:
        """The nest that would compute just this node."""
        if node.op in HEADS:
            return self._headed(node)
        if node.op is not Op.REDUCE or is_unrolled(node):
            axes = axes_of(self.layouts.shape(node))
            return Nest(axes, [self._elementwise(node, "full", axes)])
        (source,) = node.sources
        dims = zip(axes_of(self.layouts.shape(source)), self.layouts.dims(source), strict=True)
        axes = [axis._replace(reduced=dim in node.arg.axes) for axis, dim in dims]
        index = self.layouts.index(source, [axis.variable for axis in axes])
        offset = position([axis for axis in axes if not axis.reduced])
        term = self.rematerializer.summand(node, index)
        return Nest(axes, [Member(node, "reduced", term, offset)])

    def _elementwise(self, node: Node, role: Role, axes: Sequence[Axis]) -> Member:
        index = self.layouts.index(node, [axis.variable for axis in axes])
        return Member(node, role, self.rematerializer.definition(node, index), position(axes))

    def _headed(self, node: Node) -> Nest:
        """The members of a scan, a scatter or a routine hold the formulas that it consumes."""
        if node.op is Op.SCATTER:
            (axes_in_base, combine), (_, values, *indices) = node.arg, node.sources
            dims = [dim for dim, size in enumerate(values.shape) if size > 1]
            free = axes_of(values.shape)
            index = tuple(axis.variable for axis in free)
            where = self.formulas.indexed(node, axes_in_base, indices, index)
            ordered = [dim for dim in dims if dim not in axes_in_base and combine is not Op.ANY]
            axes = [free[dim]._replace(reduced=dim in ordered) for dim in dims]
            target = self.formulas.value(node, where)
            ends = [self.formulas.value(x, index) for x in indices[axes_in_base.count(None) :]]
            terms = self.formulas.bundle([self.formulas.value(values, index), target, *ends])
            return Nest(axes, [Member(node, "full", terms, target.arg.offset)], node)
        if node.op is Op.KERNEL:
            return self._routine(node)
        axes = axes_of(self.layouts.shape(node))
        if node.op is not Op.SCAN:
            return Nest(axes, head=node)
        along = self.layouts.dims(node).index(node.arg.dim)
        axes[along] = axes[along]._replace(reduced=True)
        index = self.layouts.index(node, [axis.variable for axis in axes])
        term = self.formulas.value(node.sources[0], index)
        return Nest(axes, [Member(node, "full", term, position(axes))], node)

    def _routine(self, node: Node) -> Nest:
        """A result that nobody reads still needs memory, so each starts with a node."""
        routine, operands, _ = node.arg
        results = {
            number: Node(Op.RESULT, (), number, shape, dtype, node.device)
            for number, (shape, dtype) in enumerate(routine.results)
        }
        if len(node.sources) == operands:
            return Nest([], [], node, results)
        axes = axes_of(node.sources[-1].shape)
        index = tuple(axis.variable for axis in axes)
        terms = (self.formulas.value(source, index) for source in node.sources[operands:])
        return Nest(axes, [Member(node, "full", x, position(axes)) for x in terms], node, results)

    def _updates_state(self, member: Member) -> bool:
        """As an optimizer does. A GPU's few epilogue threads would wait for each of its loads."""
        loaded = (load.node for load in member.loads if load.node.numel == member.node.numel)
        is_sum = len(reachable([member.term])) <= _PLAIN_SUM
        return self.target.simt and not is_sum and not self._state.isdisjoint(loaded)

    def _join(self, nest: Nest, node: Node, alone: Nest) -> bool:
        """Add the node to the nest if it fits there."""
        member, axes = alone.members[0], nest.axes
        if nest.members and _stands_alone(nest.members[0].node):
            return False
        if nest.head and (not nest.template or alone.reduced):
            return False
        if nest.head and self._updates_state(member):
            return False
        if alone.reduced and nest.turned:
            return False
        if alone.reduced and nest.reduced and nest.axes != alone.axes:
            crosses = [axis._replace(reduced=not axis.reduced) for axis in axes] == alone.axes
            has_room = len(nest.crossing) < _MAX_CROSSING
            if not (crosses and has_room and (parts := crossing_parts(nest, self.target))):
                return False
            member = replace(in_parts(member, parts), role="crossing")
        elif alone.reduced:
            if alone.shape != nest.shape:
                return False
            axes = alone.axes
        elif alone.shape != nest.shape:
            if not nest.reduced or alone.shape != tuple(axis.size for axis in nest.kept):
                return False
            member = self._elementwise(node, "kept", nest.kept)
        elif position(alone.axes) != position(axes):  # the nest combines parts, on its own axis
            return False

        inside = {other.node: other for other in nest.members}
        for load in member.loads:
            if other := inside.get(load.node):
                if (
                    load.offset != other.offset
                    or load.unsure
                    or other.role in ("crossing", "turned")
                ):
                    return False
                if (member.role, other.role) == ("kept", "full"):
                    return False
                waits = other.role != "full" and member.role != "kept"
                member = replace(member, stage=max(member.stage, other.stage + waits))
            elif load.node is nest.head and (load.offset != position(axes) or load.unsure):
                return False

        joined = Nest(axes, [*nest.members, member], nest.head)
        if joined.last_stage and (
            member.stage >= _MAX_STAGES or parts_for(joined, self.target) > 1
        ):
            return False
        terms = reachable(other.term for other in joined.members)
        if len(terms) > _MAX_TERMS or len(joined.reads()) + len(joined.members) > _MAX_BUFFERS:
            return False
        nest.axes, nest.members = axes, joined.members
        if member.role == "crossing" and not nest.head:
            self._parts[node] = member.node
        return True
