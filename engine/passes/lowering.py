"""Giving products and attention to the target's kernels, and every node a layout.

The two go together: a kernel is chosen for the layouts of its operands, and sets its result's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from engine.base.opcodes import MOVEMENT, Op
from engine.graph import unfused_attention
from engine.graph.arguments import Copy
from engine.graph.node import Node
from engine.kernels.attention.paged import Paged
from engine.kernels.attention.problem import Problem
from engine.kernels.gemm.template import Packed
from engine.kernels.unpacking import unpacked
from engine.passes import grouping, products
from engine.passes.graph import Graph, Rewriter
from engine.passes.layout import Layouts
from engine.passes.options import Options
from engine.passes.routines import Launcher


def lower(graph: Graph, options: Options) -> Graph:
    return _Lowering(options).graph(graph)


class _Lowering:
    def __init__(self, options: Options) -> None:
        self._options, self._layouts = options, Layouts()
        self._new = Rewriter(self._lowered, self._layouts.assign)
        self._results: dict[Node, Sequence[Node]] = {}  # of the nodes that have several
        self._packed: dict[Node, Packed] = {}  # what each unpacked matrix comes from

    def graph(self, old: Graph) -> Graph:
        new, wanted = self._new, set(old.outputs)
        inputs = tuple(map(new.add, old.inputs))
        outputs: dict[Node, Node] = {}
        taken: set[Node] = set()
        for node in old.nodes:
            new.origin = node.origin
            if node in wanted:
                taken.add(outputs.setdefault(node, self._output(node, taken)))
            else:
                new.enter(node)
        effects = [new.add(self._results.get(x, [x])[0]) for x in map(new.add, old.effects)]
        results = tuple(outputs[node] for node in old.outputs)
        return replace(
            old, inputs=inputs, outputs=results, effects=(*effects,), layouts=self._layouts
        )

    def _output(self, copy: Node, taken: set[Node]) -> Node:
        """It needs no copy if it is computed in row-major order, and for no other output."""
        new = self._new
        value = new.made[copy.sources[0]]
        output = new.add(self._layouts.dense(value))
        if output.op is Op.INPUT or output in taken:
            output = new.add(value.copy(copy.arg))
        is_free = not value.sources or value.op in MOVEMENT
        if output.op is Op.DENSE and output.sources == (value,) and not is_free:
            new.made[copy.sources[0]] = output  # later nodes read the copy
        return output

    def _lowered(self, node: Node) -> Node | None:
        backend, target, add = self._options.backend, self._options.target, self._new.add
        match node.op:
            case Op.CONTRACT:
                product = products.describe(node, self._layouts, add, self._packed)
                return products.lower(node, product, self._layouts, self._options, add)
            case Op.GROUPED:
                return grouping.lower(node, self._layouts, self._options, add, self._packed)
            case Op.SCATTER:  # its kernel writes into its base, which must be a copy of its own
                base, *rest = node.sources
                why = Copy("scatter", (node.arg, *rest))
                return None if base.arg == why else node.over([base.copy(why), *rest])
            case Op.PAGED:
                problem = Paged(node.arg, *node.sources)
                return backend.paged_attention(problem, self._launcher(node), target)
            case Op.UNPACK:
                matrix = add(unpacked(node, self._launcher(node), target))
                if len(node.sources) == 1:
                    self._packed[matrix] = Packed(node.sources[0], node.arg.form)
                return matrix
            case Op.ATTENTION:
                self._results[node] = self._attention(node)
            case Op.CUSTOM:
                self._results[node] = self._launcher(node).launch(node.arg.routine, node.sources)
            case Op.COLLECTIVE:
                self._results[node] = self._launcher(node).launch(node.arg, node.sources)
                add(self._results[node][0])  # its turn is now, on every device
            case Op.RESULT if node.sources[0] in self._results:
                return self._results[node.sources[0]][node.arg]
        return None

    def _launcher(self, node: Node) -> Launcher:
        return Launcher(self._layouts, self._new.add, node)

    def _attention(self, node: Node) -> Sequence[Node]:
        backend, target, launcher = (
            self._options.backend,
            self._options.target,
            self._launcher(node),
        )
        (scores, _, to_bias), (operands, saved) = node.arg, node.arg.parts(node.sources)
        if not saved:
            results = backend.attention(Problem(scores, operands), launcher, target)
            return [x for x in results or unfused_attention.attend(scores, operands) if x]
        problem = Problem(scores, operands, saved.peaks, to_bias)
        gradients = backend.attention_backward(problem, saved, launcher, target)
        return gradients or unfused_attention.attend_backward(scores, operands, saved, to_bias)
