"""From a flat graph to the passes' own nodes, with each varying literal as a run-time scalar."""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.dtypes import UNSIGNED, DType, bool_, carrier, int64
from engine.base.opcodes import Op
from engine.graph.arguments import Copy
from engine.graph.flat import FlatGraph
from engine.graph.movement import expand, reshape, take
from engine.graph.node import Node, label
from engine.graph.primitives import moving_slice
from engine.graph.threefry import Words, rounds
from engine.passes.float8 import on_bytes
from engine.passes.graph import DEVICE, Graph


def read(flat: FlatGraph, varying: Sequence[int]) -> Graph:
    """`varying` lists the lines whose values come from the last input, in its order."""
    kinds = [(x.shape, carrier(x.dtype)) for x in flat.inputs] + [((len(varying),), int64)] * bool(
        varying
    )
    inputs = [Node(Op.INPUT, (), n, *kind, DEVICE, "") for n, kind in enumerate(kinds)]
    slots, results = {line: slot for slot, line in enumerate(varying)}, set(flat.outputs)
    has_float8 = any(line.dtype.is_float8 for line in flat.lines)
    nodes: list[Node] = []
    outputs, encrypted = {}, dict[tuple[Node, ...], Words]()
    for number, (op, earlier, arg, shape, dtype) in enumerate(flat.lines):
        sources = tuple([nodes[source] for source in earlier])
        if op is Op.INPUT:
            node = inputs[arg]
        elif number in slots:
            with label(number):
                node = _scalar(
                    inputs[-1], slots[number], int64 if sources else carrier(dtype), shape
                )
                node = moving_slice(sources[0], node, *arg) if sources else node
        elif op is Op.THREEFRY:
            if sources not in encrypted:
                with label(number):
                    encrypted[sources] = rounds((sources[0], sources[1]), (sources[2], sources[3]))
            node = encrypted[sources][arg]
        elif op is Op.SLICE:
            with label(number):
                node = take(sources[0], arg[0], int(flat.literals[number]), shape[arg[0]], arg[1])
        else:
            node = Node(op, sources, flat.literals.get(number, arg), shape, dtype, DEVICE, number)
            if has_float8 and any(flat.lines[n].dtype.is_float8 for n in (number, *earlier)):
                with label(number):
                    node = on_bytes(node, [flat.lines[source].dtype for source in earlier])
        nodes.append(node)
        if number in results:
            why = Copy("output", number)
            outputs[number] = Node(Op.DENSE, (node,), why, shape, node.dtype, DEVICE, number)
    effects = tuple(node for node in nodes if node.op in (Op.CHECK, Op.COLLECTIVE))
    return Graph(tuple(inputs), tuple(outputs[n] for n in flat.outputs), effects, bool(varying))


def _scalar(scalars: Node, slot: int, dtype: DType, shape: Sequence[int]) -> Node:
    bits = reshape(take(scalars, 0, slot, 1), ())
    value = bits.ne(0) if dtype is bool_ else bits.cast(UNSIGNED[dtype.itemsize]).bitcast(dtype)
    return expand(value, shape)
