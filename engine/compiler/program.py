"""The graph under compilation: simplified, without duplicates, and laid out, as it is built."""

from __future__ import annotations

from collections.abc import Sequence

from engine.compiler import products, routines, segments, simplify
from engine.compiler.layout import Layouts
from engine.compiler.listing import Line, Listing
from engine.compiler.options import Options
from engine.compiler.padding import Padding
from engine.dtypes import UNSIGNED, DType, bool_, int64
from engine.graph.movement import expand, replaced, reshape, take
from engine.graph.node import Node, ancestors, apply, const, iota, where
from engine.graph.primitives import gather
from engine.kernels.template import Packed, Product
from engine.opcodes import MOVEMENT, Op

DEVICE = ""  # a plan runs on any device of its target


class Program:
    def __init__(self, listing: Listing, varying: Sequence[int], options: Options) -> None:
        """`varying` lists the lines whose values come from the last input, in its order."""
        self.options, self.layouts = options, Layouts()
        self.products: dict[str, Product] = {}  # by signature
        self.effects: list[Node] = []  # checks and collectives, which run even if unused
        self._origin = ""  # of the line being read
        self._results: dict[Node, Sequence[Node]] = {}
        self._packed: dict[Node, Packed] = {}  # what each unpacked matrix comes from
        self._padding = Padding()
        self._settled: dict[Node, Node] = {}
        self._by_content: dict[object, Node] = {}
        self.inputs = [self._input(n, x.shape, x.dtype) for n, x in enumerate(listing.inputs)]
        self._slots = {line: slot for slot, line in enumerate(varying)}
        if varying:
            self.inputs.append(self._input(len(self.inputs), (len(varying),), int64))

        results = dict.fromkeys(listing.outputs)
        outputs: dict[int, Node] = {}
        taken: set[Node] = set()
        nodes: list[Node] = []
        for number, line in enumerate(listing.lines):
            self._origin = line.origin
            sources = tuple(nodes[source] for source in line.sources)
            node = self.add(self._read(number, line, sources, listing))
            if number in results:
                output = self.add(self.layouts.dense(node))
                if output.op is Op.INPUT or output in taken:
                    output = self.add(node.derive(Op.DENSE, number, node.shape))
                outputs[number] = output
                taken.add(output)
                if output.sources[:1] == (node,) and output.op is Op.DENSE:
                    # Later lines read the copy, unless the original costs nothing to compute.
                    node = output if node.sources and node.op not in MOVEMENT else node
            nodes.append(node)
        self.outputs = [outputs[number] for number in listing.outputs]
        self.effects += (node for node in nodes if node.op is Op.CHECK)

    def _input(self, position: int, shape: Sequence[int], dtype: DType) -> Node:
        return self.add(Node(Op.INPUT, (), position, tuple(shape), dtype, DEVICE))

    def _scalar(self, line: int, dtype: DType, shape: Sequence[int]) -> Node:
        bits = reshape(take(self.inputs[-1], 0, self._slots[line], 1), ())
        value = bits.ne(0) if dtype is bool_ else bits.cast(UNSIGNED[dtype.itemsize]).bitcast(dtype)
        return expand(value, shape)

    def _read(self, number: int, line: Line, sources: tuple[Node, ...], listing: Listing) -> Node:
        if line.op is Op.SLICE:
            (dim, step), (source,) = line.arg, sources
            if number not in self._slots:
                return take(source, dim, int(listing.literals[number]), line.shape[dim], step)
            return _moving_slice(source, dim, self._scalar(number, int64, line.shape), step)
        if number in self._slots:
            return self._scalar(number, line.dtype, line.shape)
        arg = listing.literals.get(number, line.arg)
        return Node(line.op, sources, arg, line.shape, line.dtype, DEVICE)

    def add(self, root: Node) -> Node:
        """The program's own node for `root`. Its serial is its place in the order of work."""
        settled = self._settled
        for node in ancestors([root], lambda node: () if node in settled else node.sources):
            if node not in settled:
                settled[node] = self._settle(node, tuple(settled[s] for s in node.sources))
        return settled[root]

    def _settle(self, draft: Node, sources: tuple[Node, ...]) -> Node:
        arg = repr(draft.arg) if draft.op is Op.CONST else draft.arg
        content = draft.op, sources, arg, draft.shape, draft.dtype
        if content not in self._by_content:
            node = Node(draft.op, sources, draft.arg, draft.shape, draft.dtype, DEVICE)
            better = simplify.rewrite(node)
            if node.op is Op.SCATTER and better is None and self.options.target.is_gpu:
                better = segments.in_segments(node)
            if node.op is Op.REDUCE and better is None and self.options.target.is_gpu:
                better = self._padding.reduction(node)
            if better is None and node.op is Op.CONTRACT:
                better = self._lower_product(node)
            if node.op in (Op.CUSTOM, Op.ATTENTION, Op.COLLECTIVE):
                launcher = routines.Launcher(self.layouts, self.add, node)
                self._results[node] = routines.results_of(node, launcher, self.options.target)
                if node.op is Op.COLLECTIVE:
                    self.effects.append(self.add(self._results[node][0]))
            elif better is None and node.op in (Op.UNPACK, Op.PAGED):
                launcher = routines.Launcher(self.layouts, self.add, node)
                better = self.add(routines.result_of(node, launcher, self.options.target))
                if node.op is Op.UNPACK and len(sources) == 1:
                    self._packed[better] = Packed(sources[0], node.arg.form)
            elif better is None and node.op is Op.RESULT and sources[0] in self._results:
                better = self._results[sources[0]][node.arg]
            if better is None:
                node.origin = self._origin
                self.layouts.assign(node)
                self._padding.note(node)
                self._settled[node] = node
            self._by_content[content] = node if better is None else self.add(better)
        return self._by_content[content]

    def _lower_product(self, node: Node) -> Node:
        product = products.describe(node, self.layouts, self.add, self._packed)
        if self.options.target.is_gpu and (wider := self._padding.product(node, product)):
            return wider
        self.products[product.signature] = product
        return products.lower(node, product, self.layouts, self.options, self.add)


def _moving_slice(source: Node, dim: int, start: Node, step: int) -> Node:
    """A slice whose start is known only at run time. `start` has the slice's shape."""
    size = source.shape[dim]
    if not size:
        return const(0, start.shape, source.dtype, DEVICE)
    index = start + iota(start.shape, dim, DEVICE) * step
    indices: list[Node | int] = list(replaced(range(source.ndim), dim, 0))
    indices[dim] = apply(Op.MAX, index, 0)
    return where((index >= 0) & (index < size), gather(source, indices), 0)
