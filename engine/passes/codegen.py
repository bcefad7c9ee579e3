"""Each nest as a launch: its kernel's source, its grid, its buffers and its name."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.base import settings
from engine.base.expr import Expr
from engine.base.opcodes import ELEMENTWISE, Op
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.program import Kernel
from engine.ir.text import describe
from engine.kernels.loops.emit import emit
from engine.kernels.loops.evaluate import Buffers
from engine.kernels.loops.nest import Nest, size_of
from engine.kernels.loops.schedule import index_type
from engine.kernels.routine import Collective
from engine.passes.graph import Graph
from engine.passes.kernel_key import kernel_key
from engine.passes.memory import buffers_of
from engine.passes.options import Options
from engine.passes.side_by_side import is_brief, side_by_side, with_shares
from engine.runtime.plan import Exchange, Launch

_FIRST = {Op.KERNEL: 0, Op.TEMPLATE: 1}


def generate(
    graph: Graph, options: Options, build: Callable[[str], int]
) -> list[tuple[Launch, list[Node | None]]]:
    """The launches, and the nodes behind each one's buffers, among which `written` counts so far.

    `build` takes a source. Routines and templates come first, as they take the longest to compile.
    """
    emitter, groups = _Emitter(graph, options, build), [[nest] for nest in graph.nests]
    if emitter.is_early and not options.dry:
        groups = side_by_side(graph.nests, graph.aliases, emitter.threads)
    urgent_first = sorted(groups, key=lambda x: _FIRST.get(x[0].head.op, 2) if x[0].head else 2)
    made = {group[0]: emitter.launch(group) for group in urgent_first}
    return [made[group[0]] for group in groups]


class _Emitted(NamedTuple):
    kernel: Kernel
    name: str
    places: list[int | None]  # of its buffers, among the nodes that its key numbers


class _Emitter:
    def __init__(self, graph: Graph, options: Options, build: Callable[[str], int]) -> None:
        self._backend, self._target, self._build = options.backend, options.target, build
        self._aliases, self._scalars = graph.aliases, graph.inputs[-1] if graph.scalars else None
        self._is_dry = options.dry
        self.is_early = options.target.early_launches and is_brief(graph.nests)
        self._settled = set(graph.inputs) - set(graph.aliases.values()) if self.is_early else set()
        self._emitted: dict[object, _Emitted] = {}
        self._binaries: dict[int, int] = {}  # by the kernel's id

    def threads(self, nest: Nest) -> int:
        return self._emit([nest])[0].kernel.threads

    def launch(self, nests: Sequence[Nest]) -> tuple[Launch, list[Node | None]]:
        aliases, head, exchange = self._aliases, (nest := nests[0]).head, None
        kernel, binary, name = Kernel(), -1, _name(nest, "")
        if head and head.op is Op.KERNEL and isinstance(head.arg.routine, Collective):
            nodes = [aliases.get(x, x) for x in (*head.sources, *nest.results.values())]
            sizes = tuple(node.nbytes for node in nodes)
            kind, _, _, axis, devices = head.arg.routine
            exchange = Exchange(kind, head.sources[0].dtype.name, sizes, axis, devices)
            used = list[Node | None](nodes)
        elif self._is_dry:
            used = list(dict.fromkeys(aliases.get(x, x) for x in buffers_of(nest)))
        else:
            (kernel, name, places), around = self._emit(nests)
            used = [None if at is None else around[at] for at in places]
            binary = self._binary(kernel, name)
        # A buffer that it reads is written only as the alias of what it computes.
        members = [member.node for each in nests for member in each.members]
        computed = {aliases.get(node, node) for node in members}
        read = {aliases.get(node, node) for each in nests for node in each.reads()}
        only_read = read - computed
        heads = [each.head for each in nests if each.head]
        overwritten = () if any(x.op is Op.SCATTER for x in heads) else read & computed  # twice
        led = (member.node for each in nests if each.lead for member in each.lead.members)
        made = [*led, *heads, *members]
        launch = Launch(
            name=name,
            lines=tuple(dict.fromkeys(x.origin for x in made if isinstance(x.origin, int))),
            binary=binary,
            blocks=kernel.blocks,
            threads=kernel.threads,
            shared_bytes=kernel.shared_bytes,
            slots=(),
            written=tuple(place for place, node in enumerate(used) if node not in only_read),
            constants=tuple(kernel.constants),
            tensor_maps=tuple(kernel.tensor_maps),
            flops=0 if exchange else sum(map(_flops, nests)),
            bytes=sum(node.nbytes for node in (*used, *overwritten) if node is not None),
            exchange=exchange,
            is_early=kernel.settled is not None,
        )
        return launch, used

    def _emit(self, nests: Sequence[Nest]) -> tuple[_Emitted, list[Node]]:
        key, around = kernel_key(nests, self._aliases)
        if (key := (key, *(node in self._settled for node in around))) not in self._emitted:
            reach = max(_reach(nest, around) for nest in nests)
            k = Builder(self._target, index_type(self._target, reach))
            buffers, names, first = Buffers(k, self._aliases), [], 0
            for nest in with_shares(nests, self._target.cores):
                buffers.scalars = None if nest.head else self._scalars
                blocks = self._emit([nest])[0].kernel.blocks if len(nests) > 1 else 0
                with k.part(first, blocks) if blocks else contextlib.nullcontext():
                    emit(k, nest, buffers)
                names.append(_name(nest, k.kernel.name))
                first += blocks
            if self.is_early:
                settled = (n for n, node in enumerate(buffers.nodes) if node in self._settled)
                k.kernel = replace(k.kernel, settled=frozenset(settled))
            places = [None if node is None else around.index(node) for node in buffers.nodes]
            self._emitted[key] = _Emitted(k.kernel, " + ".join(names), places)
        return self._emitted[key], around

    def _binary(self, kernel: Kernel, name: str) -> int:
        if id(kernel) not in self._binaries:
            source = self._backend.print(kernel, self._target)
            self._binaries[id(kernel)] = self._build(source)
            if (level := settings.debug_level()) >= 2:
                shown = f"{describe(kernel)}\n{source}" if level >= 3 else source
                print(f"; {name}\n{shown}", file=sys.stderr)
        return self._binaries[id(kernel)]


def _reach(nest: Nest, nodes: Sequence[Node]) -> int:
    """A bound on the indices that the kernel computes."""

    def bound(index: Expr) -> int:
        inner = (bound(atom.operand) for atom in index.terms if atom.kind != "variable")
        return max(-index.low, index.high, *inner)

    indices = (bound(index) for term in nest.terms() for index in term.expressions)
    led = _reach(nest.lead, nodes) if nest.lead else 0
    return max(led, size_of(nest.axes), *(node.numel for node in nodes), *indices)


def _flops(nest: Nest) -> int:
    if nest.head and nest.template:
        return int(nest.head.arg.product.flops)
    if nest.head and nest.head.op is Op.KERNEL:
        return int(nest.head.arg.routine.flops)
    return size_of(nest.axes) * sum(term.op in ELEMENTWISE for term in nest.terms())


def _name(nest: Nest, template: str) -> str:
    """The kind of kernel, with its sizes. Brackets mark the reduced axes."""
    if nest.head and nest.head.op is Op.KERNEL:
        return str(nest.head.arg.routine.name)
    if nest.head and nest.template:
        product = nest.head.arg.product
        groups = [product.batch] if product.batch else []
        groups += [product.rows, product.columns, product.depth]
        return f"{template} {'x'.join(str(product.size(group)) for group in groups)}"
    kind = nest.head.op.value if nest.head else "reduce" if nest.reduced else "map"
    sizes = (f"[{axis.size}]" if axis.reduced else str(axis.size) for axis in nest.axes)
    return f"{kind} {'x'.join(sizes) or 1}"
