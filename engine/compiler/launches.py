"""Each nest as a launch: its kernel's source, its grid, its buffers and its name."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence

from engine import settings
from engine.backends import toolchain
from engine.compiler.emit import emit
from engine.compiler.emit.evaluate import Buffers
from engine.compiler.emit.schedule import index_type
from engine.compiler.likeness import likeness
from engine.compiler.nest import Nest, size_of
from engine.expr import Expr
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.program import Kernel
from engine.kernels.routine import Collective
from engine.opcodes import ELEMENTWISE, Op
from engine.plan import Exchange, Launch
from engine.target import Target

_FIRST = {Op.KERNEL: 0, Op.TEMPLATE: 1}


class Emitter:
    def __init__(self, target: Target, aliases: Mapping[Node, Node], scalars: Node | None) -> None:
        # With the nodes behind their buffers. They have no slots yet: `written` counts among those.
        self.launches: list[tuple[Launch, list[Node | None]]] = []
        self._sources: dict[str, int] = {}  # with their positions among the plan's binaries
        self._target, self._aliases, self._scalars = target, aliases, scalars
        self._emitted: dict[object, tuple[Kernel, str, int, list[int | None]]] = {}

    def sources_of(self, nests: Sequence[Nest]) -> Iterator[str]:
        """Makes the nests' launches, and gives each new source as soon as it is written.

        Routines and templates come first, as they take the longest to compile.
        """
        made = {}
        for nest in sorted(nests, key=lambda x: _FIRST.get(x.head.op, 2) if x.head else 2):
            known, made[nest] = len(self._sources), self._launch(nest)
            if len(self._sources) > known:
                yield next(reversed(self._sources))
        self.launches = [made[nest] for nest in nests]

    def _launch(self, nest: Nest) -> tuple[Launch, list[Node | None]]:
        aliases, head, exchange = self._aliases, nest.head, None
        if head and head.op is Op.KERNEL and isinstance(head.arg[0], Collective):
            nodes = [aliases.get(x, x) for x in (*head.sources, *nest.results.values())]
            sizes = tuple(node.nbytes for node in nodes)
            exchange = Exchange(head.arg[0].name, head.sources[0].dtype.name, sizes)
            kernel, name, binary, used = Kernel(), _name(nest), -1, list[Node | None](nodes)
        else:
            kernel, name, binary, used = self._kernel(nest)
        # A buffer that it reads is written only as the alias of what it computes.
        computed = {aliases.get(member.node, member.node) for member in nest.members}
        read = {aliases.get(node, node) for node in nest.reads()}
        only_read = read - computed
        overwritten = () if head and head.op is Op.SCATTER else read & computed  # count twice
        launch = Launch(
            name=name,
            origin=_origin(nest),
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

    def _kernel(self, nest: Nest) -> tuple[Kernel, str, int, list[Node | None]]:
        key, around = likeness(nest, self._aliases)
        if key not in self._emitted:
            k = Builder(self._target, index_type(self._target, _reach(nest, around)))
            buffers = Buffers(k, self._aliases, None if nest.head else self._scalars)
            emit(k, nest, buffers)
            source = toolchain.source_of(k.kernel, self._target)
            places = [None if node is None else around.index(node) for node in buffers.nodes]
            binary = self._sources.setdefault(source, len(self._sources))
            self._emitted[key] = k.kernel, _name(nest), binary, places  # a template knows it now
            if settings.debug_level() >= 2:
                print(f"; {_name(nest)}\n{source}", file=sys.stderr)
        kernel, name, binary, places = self._emitted[key]
        return kernel, name, binary, [None if at is None else around[at] for at in places]


def _reach(nest: Nest, nodes: Sequence[Node]) -> int:
    """A bound on the indices that the kernel computes."""

    def bound(index: Expr) -> int:
        inner = (bound(atom.operand) for atom in index.terms if atom.kind != "variable")
        return max(-index.low, index.high, *inner)

    indices = (bound(index) for term in nest.terms() for index in term.expressions)
    return max(size_of(nest.axes), *(node.numel for node in nodes), *indices)


def _flops(nest: Nest) -> int:
    if nest.head and nest.head.op is Op.TEMPLATE:
        return int(nest.head.arg[1].flops)
    if nest.head and nest.head.op is Op.KERNEL:
        return int(nest.head.arg[0].flops)
    return size_of(nest.axes) * sum(term.op in ELEMENTWISE for term in nest.terms())


def _name(nest: Nest) -> str:
    """The kind of kernel, with its sizes. Brackets mark the reduced axes."""
    if nest.head and nest.head.op is Op.KERNEL:
        return str(nest.head.arg[0].name)
    if nest.head and nest.head.op is Op.TEMPLATE:
        template, product = nest.head.arg
        groups = [product.batch] if product.batch else []
        groups += [product.rows, product.columns, product.depth]
        return f"{template.name} {'x'.join(str(product.size(group)) for group in groups)}"
    kind = nest.head.op.value if nest.head else "reduce" if nest.reduced else "map"
    sizes = (f"[{axis.size}]" if axis.reduced else str(axis.size) for axis in nest.axes)
    return f"{kind} {'x'.join(sizes) or 1}"


def _origin(nest: Nest) -> str:
    """The first few modules whose results the kernel computes."""
    nodes = [*([nest.head] if nest.head else []), *(member.node for member in nest.members)]
    return ", ".join([*dict.fromkeys(node.origin for node in nodes if node.origin)][:3])
