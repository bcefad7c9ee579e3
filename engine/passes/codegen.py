"""Each nest as a launch: its kernel's source, its grid, its buffers and its name."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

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
from engine.runtime.plan import Exchange, Launch

_FIRST = {Op.KERNEL: 0, Op.TEMPLATE: 1}


def generate(
    graph: Graph, options: Options, build: Callable[[str], int]
) -> list[tuple[Launch, list[Node | None]]]:
    """Each nest's launch, and the nodes behind its buffers, among which `written` counts so far.

    `build` takes a source. Routines and templates come first, as they take the longest to compile.
    """
    emitter = _Emitter(graph, options, build)
    urgent_first = sorted(graph.nests, key=lambda x: _FIRST.get(x.head.op, 2) if x.head else 2)
    made = {nest: emitter.launch(nest) for nest in urgent_first}
    return [made[nest] for nest in graph.nests]


class _Emitter:
    def __init__(self, graph: Graph, options: Options, build: Callable[[str], int]) -> None:
        self._backend, self._target, self._build = options.backend, options.target, build
        self._aliases, self._scalars = graph.aliases, graph.inputs[-1] if graph.scalars else None
        self._is_dry = options.dry
        self._emitted: dict[object, tuple[Kernel, int, list[int | None]]] = {}

    def launch(self, nest: Nest) -> tuple[Launch, list[Node | None]]:
        aliases, head, exchange = self._aliases, nest.head, None
        if head and head.op is Op.KERNEL and isinstance(head.arg.routine, Collective):
            nodes = [aliases.get(x, x) for x in (*head.sources, *nest.results.values())]
            sizes = tuple(node.nbytes for node in nodes)
            kind, _, _, axis, devices = head.arg.routine
            exchange = Exchange(kind, head.sources[0].dtype.name, sizes, axis, devices)
            kernel, binary, used = Kernel(), -1, list[Node | None](nodes)
        elif self._is_dry:
            kernel, binary = Kernel(), -1
            used = list(dict.fromkeys(aliases.get(x, x) for x in buffers_of(nest)))
        else:
            kernel, binary, used = self._kernel(nest)
        # A buffer that it reads is written only as the alias of what it computes.
        computed = {aliases.get(member.node, member.node) for member in nest.members}
        read = {aliases.get(node, node) for node in nest.reads()}
        only_read = read - computed
        overwritten = () if head and head.op is Op.SCATTER else read & computed  # count twice
        made = [*([head] if head else []), *(member.node for member in nest.members)]
        launch = Launch(
            name=_name(nest, kernel),
            lines=tuple(dict.fromkeys(x.origin for x in made if isinstance(x.origin, int))),
            binary=binary,
            blocks=kernel.blocks,
            threads=kernel.threads,
            shared_bytes=kernel.shared_bytes,
            slots=(),
            written=tuple(place for place, node in enumerate(used) if node not in only_read),
            constants=tuple(kernel.constants),
            tensor_maps=tuple(kernel.tensor_maps),
            flops=0 if exchange else _flops(nest),
            bytes=sum(node.nbytes for node in (*used, *overwritten) if node is not None),
            exchange=exchange,
        )
        return launch, used

    def _kernel(self, nest: Nest) -> tuple[Kernel, int, list[Node | None]]:
        key, around = kernel_key(nest, self._aliases)
        if key not in self._emitted:
            k = Builder(self._target, index_type(self._target, _reach(nest, around)))
            buffers = Buffers(k, self._aliases, None if nest.head else self._scalars)
            emit(k, nest, buffers)
            source = self._backend.print(k.kernel, self._target)
            places = [None if node is None else around.index(node) for node in buffers.nodes]
            self._emitted[key] = k.kernel, self._build(source), places
            if (level := settings.debug_level()) >= 2:
                shown = f"{describe(k.kernel)}\n{source}" if level >= 3 else source
                print(f"; {_name(nest, k.kernel)}\n{shown}", file=sys.stderr)
        kernel, binary, places = self._emitted[key]
        return kernel, binary, [None if at is None else around[at] for at in places]


def _reach(nest: Nest, nodes: Sequence[Node]) -> int:
    """A bound on the indices that the kernel computes."""

    def bound(index: Expr) -> int:
        inner = (bound(atom.operand) for atom in index.terms if atom.kind != "variable")
        return max(-index.low, index.high, *inner)

    indices = (bound(index) for term in nest.terms() for index in term.expressions)
    return max(size_of(nest.axes), *(node.numel for node in nodes), *indices)


def _flops(nest: Nest) -> int:
    if nest.head and nest.head.op is Op.TEMPLATE:
        return int(nest.head.arg.product.flops)
    if nest.head and nest.head.op is Op.KERNEL:
        return int(nest.head.arg.routine.flops)
    return size_of(nest.axes) * sum(term.op in ELEMENTWISE for term in nest.terms())


def _name(nest: Nest, kernel: Kernel) -> str:
    """The kind of kernel, with its sizes. Brackets mark the reduced axes."""
    if nest.head and nest.head.op is Op.KERNEL:
        return str(nest.head.arg.routine.name)
    if nest.head and nest.head.op is Op.TEMPLATE:
        product = nest.head.arg.product
        groups = [product.batch] if product.batch else []
        groups += [product.rows, product.columns, product.depth]
        return f"{kernel.name} {'x'.join(str(product.size(group)) for group in groups)}"
    kind = nest.head.op.value if nest.head else "reduce" if nest.reduced else "map"
    sizes = (f"[{axis.size}]" if axis.reduced else str(axis.size) for axis in nest.axes)
    return f"{kind} {'x'.join(sizes) or 1}"
