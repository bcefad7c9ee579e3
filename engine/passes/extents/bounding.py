"""A graph at its bounds, which computes the real elements right for any extents up to them.

Padding may hold anything, NaN too. Each operation that would mix it with real elements first has it
filled with a value that does no harm. Inputs and outputs have no padding between their elements.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from engine.base.dtypes import DType, Scalar, int64, widened
from engine.base.opcodes import ELEMENTWISE, Op, neutral
from engine.graph.arguments import Bounds
from engine.graph.contraction import Window
from engine.graph.flat import FlatGraph, Line
from engine.graph.movement import expand, replaced, reshape, take
from engine.graph.node import Node, Shape, const, iota, label, where
from engine.graph.primitives import moving_slice
from engine.passes.extents.axes import Analysis, Axes, Extent, is_packed, joined, varies
from engine.passes.extents.lanes import Lanes
from engine.passes.graph import DEVICE

_LANE_BY_LANE = ELEMENTWISE | {Op.PERMUTE, Op.RESULT}


class Unbounded(Exception):
    """An operation has no form with run-time extents."""


def bounded(
    flat: FlatGraph,
    analysis: Analysis,
    bounds: Shape,
    fixed: Mapping[int, Scalar],
) -> FlatGraph:
    """`fixed` has, by line, the literals and the sizes of checks that do not vary.

    Each of the result's scalars is an `Extent`, or the line of `flat` whose number it takes.
    """
    return _Bounding(flat, analysis, bounds, fixed).graph()


class _Bounding:
    def __init__(
        self, flat: FlatGraph, analysis: Analysis, bounds: Shape, fixed: Mapping[int, Scalar]
    ) -> None:
        self.flat, self.fixed = flat, fixed
        self.axes = [analysis.shapes[kind] for kind in analysis.kinds]
        self.lanes = Lanes(bounds, [_scalar(Extent(n), int64) for n in range(len(bounds))])
        self.nodes: list[Node] = []
        self.zeroed = self._to_be_zeroed()

    def graph(self) -> FlatGraph:
        flat, nodes, kept = self.flat, self.nodes, []
        outputs: dict[int, Any] = dict.fromkeys(flat.outputs)
        for number, line in enumerate(flat.lines):
            with label(flat.labels[number]):
                axes, sources = self.axes[number], [nodes[source] for source in line.sources]
                node = _RULES.get(line.op, _as_it_is)(_Step(self, number, line, sources))
                assert (node.shape, node.dtype) == (self.lanes.shape(axes), line.dtype), line
                kept += [node] * (line.op in (Op.INPUT, Op.CHECK))
                if number in self.zeroed and not self._keeps_zeros(number):
                    node = self.lanes.filled(node, axes, 0)
                nodes.append(node)
                if number in outputs:
                    outputs[number] = self.lanes.stored(node, joined(axes))
        return FlatGraph.of([outputs[line] for line in flat.outputs], also=kept)

    def _to_be_zeroed(self) -> set[int]:
        """The lines whose padding must be zeros. The kernel that computes each then sees to it."""
        lines, zeroed, indices = self.flat.lines, set[int](), set[int]()
        for number, line in reversed(list(enumerate(lines))):
            if number in indices and (line.op is Op.EXPAND or self._keeps_zeros(number)):
                indices.update(line.sources)  # a copy of a real index is in range too
            elif number in indices:
                zeroed.add(number)
            if number in zeroed and self._keeps_zeros(number):
                zeroed.update(line.sources)
            zeroed.update(_summed(line, [self.axes[source] for source in line.sources]))
            indices.update(line.sources[_FIRST_INDEX.get(line.op, len(line.sources)) :])
        return zeroed

    def _keeps_zeros(self, number: int) -> bool:
        op, sources, *_ = self.flat.lines[number]
        if op is Op.RESHAPE:
            return joined(self.axes[number]) == joined(self.axes[sources[0]])
        return op is Op.PERMUTE


_FIRST_INDEX = {Op.GATHER: 1, Op.SCATTER: 2, Op.UNPACK: 1}
_ATTENTION_MATRICES = {"query", "key", "value", "gradient", "output"}


def _summed(line: Line, axes: list[Axes]) -> Iterable[int]:
    """The sources whose padding an operation adds to real elements, or takes for its zero fill."""
    if line.op is Op.CONTRACT:
        spec = line.arg
        left, right = zip(spec.left, axes[0], strict=True), zip(spec.right, axes[1], strict=True)
        if varies(*(axis for name, axis in right if name not in spec.result)):
            return line.sources
        return line.sources[: varies(*(axis for name, axis in left if isinstance(name, Window)))]
    if line.op in (Op.SLICE, Op.SKEW):
        return line.sources[: varies(axes[0][line.arg[0] + (line.op is Op.SKEW)])]
    if line.op is Op.ATTENTION:
        named = zip(line.arg.names, line.sources, strict=True)
        return [source for name, source in named if name in _ATTENTION_MATRICES]
    return ()


def _scalar(source: Extent | int, dtype: DType, shape: Shape = ()) -> Node:
    return expand(Node(Op.SCALAR, (), source, (), dtype, DEVICE), shape)


class _Step:
    """One line, with its padded sources."""

    def __init__(self, whole: _Bounding, number: int, line: Line, sources: list[Node]) -> None:
        self.number, self.line, self.sources, self.lanes = number, line, sources, whole.lanes
        self.axes, self.source_axes = whole.axes[number], [whole.axes[n] for n in line.sources]
        self.shape, self.fixed = self.lanes.shape(self.axes), whole.fixed.get(number)
        self._zeroed: Collection[int] = whole.zeroed

    def node(self, *sources: Node, arg: object = None) -> Node:
        op, _, own, _, dtype = self.line
        return Node(op, sources, own if arg is None else arg, self.shape, dtype, DEVICE)

    def filled(self, source: int, value: Scalar, dims: Iterable[int] | None = None) -> Node:
        if value == 0 and self.line.sources[source] in self._zeroed:
            return self.sources[source]
        return self.lanes.filled(self.sources[source], self.source_axes[source], value, dims)


def _require(condition: object) -> None:
    if not condition:
        raise Unbounded


def _as_it_is(step: _Step) -> Node:
    is_fixed = not any(varies(*axes) for axes in (step.axes, *step.source_axes))
    _require(is_fixed or step.line.op in _LANE_BY_LANE)
    return step.node(*step.sources)


def _input(step: _Step) -> Node:
    if not varies(*step.axes):
        return step.node()
    return reshape(step.lanes.loaded(step.node(), joined(step.axes)), step.shape)


def _const(step: _Step) -> Node:
    if step.fixed is None:
        return _scalar(step.number, step.line.dtype, step.shape)
    return const(step.fixed, step.shape, step.line.dtype, DEVICE)


def _iota(step: _Step) -> Node:
    dim = step.line.arg
    if is_packed(step.axes[dim]):
        return iota(step.shape, dim, DEVICE, step.line.dtype)
    along = replaced((1,) * len(step.shape), dim, step.shape[dim])
    positions = step.lanes.positions(step.axes[dim]).cast(step.line.dtype)
    return expand(reshape(positions, along), step.shape)


def _check(step: _Step) -> Node:
    index = step.filled(0, 0)
    if step.fixed is not None:
        return step.node(index)
    size = _scalar(step.number, int64, step.shape)
    return step.node(index, size, arg=Bounds(None, step.line.arg.wrap))


def _reshape(step: _Step) -> Node:
    (x,), old, new = step.sources, joined(step.source_axes[0]), joined(step.axes)
    _require(varies(old) == varies(new))
    return reshape(x if old == new else step.lanes.moved(x, old, new), step.shape)


def _expand(step: _Step) -> Node:
    pairs = zip(step.source_axes[0], step.axes, strict=True)
    _require(all(old in ((), new) for old, new in pairs))
    return expand(step.sources[0], step.shape)


def _slice(step: _Step) -> Node:
    (x,), (dim, stride) = step.sources, step.line.arg
    if step.fixed is None:
        return moving_slice(x, _scalar(step.number, int64, step.shape), dim, stride)
    return take(x, dim, int(step.fixed), step.shape[dim], stride)


def _unfold(step: _Step) -> Node:
    (x,), (dim, stride) = step.sources, step.line.arg
    return step.node(take(x, dim, 0, (step.shape[dim] - 1) * stride + step.shape[dim + 1]))


def _reduce(step: _Step) -> Node:
    combine, dims = step.line.arg
    return step.node(step.filled(0, neutral(combine, step.line.dtype), dims))


def _scan(step: _Step) -> Node:
    combine, dim = step.line.arg
    dims = [] if is_packed(step.axes[dim]) else [dim]
    return step.node(step.filled(0, neutral(combine, step.line.dtype), dims))


def _argsort(step: _Step) -> Node:
    """The order is stable, so padding that ties with the last real elements stays behind them."""
    (dim, descending), dtype = step.line.arg, step.sources[0].dtype
    highest = math.nan if dtype.is_floating_point else dtype.highest
    return step.node(step.filled(0, dtype.lowest if descending else highest, [dim]))


def _runs_along(step: _Step, axes: Iterable[int | None], selection: Axes) -> bool:
    pairs = zip(axes, step.source_axes[0], strict=True)
    return all(
        own == selection[dim] or not varies(own, selection[dim])
        for dim, own in pairs
        if dim is not None
    )


def _gather(step: _Step) -> Node:
    _require(_runs_along(step, step.line.arg, step.axes))
    return step.node(*step.sources)


def _scatter(step: _Step) -> Node:
    (axes, combine), (base, values, first, *others) = step.line.arg, step.sources
    _require(_runs_along(step, axes, step.source_axes[1]))
    dims = [dim for dim in range(values.ndim) if dim not in axes]
    if (real := step.lanes.real(step.source_axes[1], dims)) is None:
        return step.node(*step.sources)
    _require(combine is not Op.ANY)
    if combine is not None:
        return step.node(base, step.filled(1, neutral(combine, base.dtype), dims), first, *others)
    dim = axes.index(None)  # it gets one more place, for the padding to be written to
    longer, size = take(base, dim, 0, base.shape[dim] + 1), base.shape[dim]
    written = longer.derive(
        Op.SCATTER, step.line.arg, longer.shape, values, where(real, first, size), *others
    )
    return take(written, dim, 0, size)


def _unpack(step: _Step) -> Node:
    _require(not varies(*step.source_axes[0], *step.axes[len(step.sources) - 1 :]))
    return step.node(*step.sources)


def _grouped(step: _Step) -> Node:
    """Padded rows lie past the last group."""
    left, right, bounds = step.source_axes
    _require(not varies(*left[2:], *right[2:], *bounds))
    return step.node(*step.sources)


def _attention(step: _Step) -> Node:
    spec = step.line.arg
    axes = dict(zip(spec.names, step.source_axes, strict=True))
    query, key, value = axes["query"], axes["key"], axes["value"]
    _require(not varies(query[1], query[3], key[1], value[3]))
    pairs = (*query[:3], key[2])
    shape = step.lanes.shape(pairs)
    fills = {"logs": math.inf, "bias": -math.inf, "documents": shape[3] - 1}
    named = {name: step.filled(n, fills.get(name, 0)) for n, name in enumerate(spec.names)}
    hides_padding = "bias" in named or "documents" in named
    if varies(key[2]) and not (hides_padding or (spec.scores.causal and query[2] == key[2])):
        zeros = const(0, shape, widened(named["query"].dtype), DEVICE)
        named["bias"] = step.lanes.filled(zeros, pairs, -math.inf, [3])
    return step.node(*named.values(), arg=spec._replace(names=tuple(named)))


_RULES: dict[Op, Callable[[_Step], Node]] = {
    Op.INPUT: _input,
    Op.CONST: _const,
    Op.SCALAR: lambda step: _scalar(step.number, step.line.dtype, step.shape),
    Op.IOTA: _iota,
    Op.CHECK: _check,
    Op.RESHAPE: _reshape,
    Op.EXPAND: _expand,
    Op.SLICE: _slice,
    Op.UNFOLD: _unfold,
    Op.SKEW: lambda step: step.node(*step.sources),
    Op.CONTRACT: lambda step: step.node(*step.sources),
    Op.DENSE: lambda step: step.node(*step.sources),
    Op.REDUCE: _reduce,
    Op.SCAN: _scan,
    Op.ARGSORT: _argsort,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.UNPACK: _unpack,
    Op.GROUPED: _grouped,
    Op.ATTENTION: _attention,
}
