"""Printing the graph of any stage, and verifying what the next pass relies on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter

from engine.base.errors import CompileError
from engine.base.expr import Atom, Expr
from engine.base.opcodes import ELEMENTWISE, IDENTITIES, Op
from engine.graph import arguments
from engine.graph.attention import Attention, Scores
from engine.graph.contraction import Contraction
from engine.graph.node import Node
from engine.kernels.gemm.template import Templated
from engine.kernels.loops.nest import Nest
from engine.kernels.loops.terms import TermKind
from engine.kernels.routine import Launched
from engine.passes.graph import Graph

_ARGUMENTS: dict[Op, type] = {
    **dict.fromkeys((Op.INPUT, Op.IOTA, Op.RESULT, Op.MERGE), int),
    **dict.fromkeys((Op.PERMUTE, Op.GATHER, Op.VIEW), tuple),
    **dict.fromkeys((Op.UNFOLD, Op.SKEW), arguments.Stepping),
    Op.SLICE: arguments.Slicing,
    Op.REDUCE: arguments.Reduction,
    Op.SCAN: arguments.Scanning,
    Op.ARGSORT: arguments.Sorting,
    Op.CHECK: arguments.Bounds,
    Op.SCATTER: arguments.Scattering,
    Op.DENSE: arguments.Copy,
    Op.CONTRACT: Contraction,
    Op.ATTENTION: Attention,
    Op.PAGED: Scores,
    Op.TEMPLATE: Templated,
    Op.KERNEL: Launched,
}
_OF_THE_FRONT_END = IDENTITIES | {Op.BUFFER, Op.SCALAR, Op.BUNDLE, Op.TRANSFER, Op.SHARD}
_OF_THE_FRONT_END |= {Op.RECORDED}
_PRODUCTS = {Op.CONTRACT, Op.GROUPED, Op.ATTENTION, Op.PAGED}
_BEFORE_LOWERING = _PRODUCTS | {Op.UNPACK, Op.CUSTOM, Op.COLLECTIVE}


def describe(graph: Graph) -> str:
    """Its nodes, with a * on those that are stored, or its loop nests once it has any."""
    names: dict[Node, str] = defaultdict(lambda: f"%{len(names)}")
    lines = []
    for node in graph.nodes:
        line = f"{names[node]} = {node.op}({', '.join(names[x] for x in node.sources)})"
        line += (
            f" {node.dtype.name}{list(node.shape)}{'*' * (node in graph.stored)} {_detail(node)}"
        )
        if node in graph.layouts.order and not graph.layouts.is_row_major(node):
            line += f" order={list(graph.layouts.order[node])}"
        lines.append(line.rstrip())
    if graph.nests:
        lines = [line for nest in graph.nests for line in _loops(nest, names)]
        lines += (f"{names[new]} lies in {names[old]}" for new, old in graph.aliases.items())
    return "\n".join([*lines, f"return {', '.join(names[node] for node in graph.outputs)}"])


def _detail(node: Node) -> str:
    match node.arg:
        case Contraction(left, right, result):
            return " ".join(map(str, (*left, "×", *right, "→", *result)))
        case arguments.Copy(purpose, _):
            return purpose
        case Templated(named, _) | Launched(named, _, _):
            return named.name
    return "" if node.arg is None else str(node.arg)


def _loops(nest: Nest, names: Mapping[Node, str]) -> Iterator[str]:
    if nest.lead:
        yield from (f"in each block: {line}" for line in _loops(nest.lead, names))
    axes = (f"{'reduce ' * x.reduced}{_index(x.variable)} < {x.size}" for x in nest.axes)
    head = f", from {names[nest.head]} = {nest.head.op} {_detail(nest.head)}" if nest.head else ""
    yield f"for {', '.join(axes) or 'once'}{head}".rstrip()
    texts = {}
    for term in TopologicalSorter({x: x.sources for x in nest.terms()}).static_order():
        if term.op is TermKind.LOAD:
            texts[term] = f"{names[term.arg.node]}[{_index(term.arg.offset)}]"
        elif term.op is Op.CONST or term.op is TermKind.INDEX:
            texts[term] = str(term.arg)
        else:
            texts[term] = f"t{len(texts)}"
            name = term.dtype.name if term.op is Op.CAST else term.op
            yield f"  {texts[term]} = {name}({', '.join(texts[x] for x in term.sources)})"
    for member in nest.members:
        sign = f"{member.combine}=" if member.role in ("reduced", "crossing") else "="
        note = "" if member.stored else "  # not stored"
        yield f"  {names[member.node]}[{_index(member.offset)}] {sign} {texts[member.term]}{note}"


def _index(index: Expr) -> str:
    def atom(x: Atom) -> str:
        return (
            str(x.operand) if x.kind == "variable" else f"({_index(x.operand)}) {x.kind} {x.bound}"
        )

    parts = [atom(x) + f" * {factor}" * (factor != 1) for x, factor in index.terms.items()]
    return " + ".join(parts + [str(index.constant)] * (index.constant != 0 or not parts))


def verify(graph: Graph) -> None:
    for fault in _faults(graph):
        raise CompileError(f"a pass made a faulty graph: {fault}; please report this")


def _faults(graph: Graph) -> Iterator[str]:
    is_lowered = bool(graph.layouts.order)
    for node in graph.nodes:
        if (
            node.op in _OF_THE_FRONT_END
            or node.buffer
            or (is_lowered and node.op in _BEFORE_LOWERING)
        ):
            yield f"{node} belongs to an earlier stage"
        if not isinstance(node.arg, _ARGUMENTS.get(node.op, object)):
            yield f"{node} has the arg {node.arg!r}"
        if node.op in ELEMENTWISE and any(x.shape != node.shape for x in node.sources):
            yield f"{node} has the sources {node.sources}"
        if node.op is Op.RESHAPE and node.numel != node.sources[0].numel:
            yield f"{node} cannot hold {node.sources[0]}"
        if is_lowered and node not in graph.layouts.order:
            yield f"{node} has no layout"
    ready = {*graph.inputs, *(node for node in graph.nodes if not node.numel)}
    for nest in graph.nests:
        if early := [x for x in nest.reads() if x not in ready and x not in graph.aliases]:
            yield f"{early[0]} is read before it is computed"
        ready.update(filter(None, [nest.head, *nest.results.values()]))
        ready.update(member.node for member in nest.members if member.stored)
    if graph.nests and not ready.issuperset(graph.outputs):
        yield "an output is never computed"
