"""Calls that a loop repeats. Each kind runs its Python once, and from then on makes one node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, ParamSpec, TypeVar

from engine.base.dtypes import DType, Scalar
from engine.base.errors import JitError
from engine.base.opcodes import Op
from engine.base.placement import is_group
from engine.base.quantized import BlockFormat
from engine.frontend import checks
from engine.frontend.cell import Cell
from engine.frontend.modes import modes
from engine.frontend.tracer import Tracer
from engine.frontend.tracing import scalar_node, state
from engine.frontend.views import dense_strides
from engine.graph.gradients import history
from engine.graph.node import Node, Shape, grad_mode, placeholder
from engine.graph.subgraph import Subgraph

P = ParamSpec("P")
R = TypeVar("R")
_MAX_KINDS = 5000  # about ten for each length that a loop meets
_PLAIN = {type(None), bool, int, str, DType, Op, BlockFormat}
_WHOLE = {int}


class _Result(NamedTuple):
    output: int | None  # of the subgraph, if it is a new tensor
    argument: int | None  # which of the tensors given, if it is one of them
    strides: Shape | None


class _Kind(NamedTuple):
    graph: Subgraph
    draws: list[tuple[Callable[[], Scalar], DType, str]]  # its last inputs
    checks: list[checks.Check]
    writes: list[int]  # the tensors that take its first outputs
    results: list[_Result]
    container: Callable[[list[Any]], Any]  # from those to what it returns


def recorded(function: Callable[P, R]) -> Callable[P, R]:
    """For a function that depends on nothing but its arguments, and returns tensors.

    It may draw random numbers, check values and write the tensors given, but return no view of one.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not (state.tracer or modes.anomalies):  # an anomaly names the operation inside
            cells: list[Cell] = []
            if described := _described((*args, *kwargs.values()) if kwargs else args, cells):
                settings = (
                    grad_mode.enabled,
                    modes.autocast,
                    modes.default_dtype,
                    modes.matmul_precision,
                )
                if kind := _kind(function, settings, tuple(kwargs), described):
                    result: R = _called(kind, cells)
                    return result
        return function(*args, **kwargs)

    return call


def _described(arguments: Sequence[Any], cells: list[Cell]) -> tuple[Any, ...] | None:
    """Each as plain data that starts with its type. The tensors go into `cells`, each only once."""
    parts: list[Any] = []
    places: dict[int, int] = {}
    for x in arguments:
        if (kind := type(x)) in _PLAIN:
            parts.append((kind, x))
        elif isinstance(x, Cell):
            if (place := places.setdefault(id(x), len(cells))) == len(cells):
                cells.append(x)
            node = x._value if x._root is None and x._link is None else x._outline
            facts = node.shape, node.dtype, node.device, node.requires_grad, x._strides
            parts.append((Cell, (place, facts)))
        elif kind is float:
            parts.append((kind, x or repr(x)))  # 0.0 and -0.0 are equal
        elif isinstance(x, tuple | list) and set(map(type, x)) <= _WHOLE:
            parts.append((kind, tuple(x)))
        else:
            return None
    return tuple(parts) if cells else None


def _called(kind: _Kind, cells: list[Cell]) -> Any:
    sources = [cell._node for cell in cells]
    sources += [scalar_node(*draw) for draw in kind.draws]
    outputs = kind.graph.called(tuple(sources))
    if kind.checks:
        checks.repeat(kind.checks, dict(zip(kind.graph.inputs, sources, strict=True)), outputs)
    for place, node in zip(kind.writes, outputs, strict=False):
        cells[place]._write(node)
    results: list[Any] = []
    for output, argument, strides in kind.results:
        if output is None:
            results.append(None if argument is None else cells[argument])
        else:
            results.append(tensor := object.__new__(Cell._tensor_type))
            tensor._start(outputs[output])
            tensor._strides = strides
    return kind.container(results)


@functools.lru_cache(_MAX_KINDS)
def _kind(
    function: Callable[..., Any], settings: object, names: tuple[str, ...], described: Any
) -> _Kind | None:
    """None if the call is one to make each time. `settings` are the modes that it runs in."""
    _, dtypes, devices, *_ = zip(*(x[1] for kind, x in described if kind is Cell), strict=True)
    if len(set(devices)) > 1 or is_group(devices[0]):
        return None
    if not any(dtype.is_floating_point for dtype in dtypes):  # checks can peek at plain nodes only
        return None
    state.tracer = tracer = Tracer(draws=False)
    try:
        cells: dict[int, Cell] = {}
        values = [_rebuilt(kind, value, cells) for kind, value in described]
        inputs = [cell._value for cell in cells.values()]
        count = len(values) - len(names)
        returned = function(*values[:count], **dict(zip(names, values[count:], strict=True)))
        return _recording(returned, list(cells.values()), inputs, tracer)
    except JitError:  # it reads a tensor's values
        return None
    finally:
        state.tracer = None


def _rebuilt(kind: Any, value: Any, cells: dict[int, Cell]) -> Any:
    if kind is not Cell:
        return value if kind in _PLAIN else kind(value)
    place, (shape, dtype, device, requires_grad, strides) = value
    if place not in cells:
        node = placeholder(shape, dtype, device, requires_grad and grad_mode.enabled)
        cells[place] = Cell._tensor_type._of(node)
        cells[place]._strides = strides
    return cells[place]


def _recording(
    returned: Any, cells: list[Cell], inputs: list[Node], tracer: Tracer
) -> _Kind | None:
    places = {id(cell): place for place, cell in enumerate(cells)}
    tensors = returned if isinstance(returned, tuple) else (returned,)
    writes = [place for place, cell in enumerate(cells) if cell._value is not inputs[place]]
    outputs, results = [cells[place]._value for place in writes], []
    given = {id(x) for x in tensors}
    if any(inputs[place].requires_grad and id(cells[place]) not in given for place in writes):
        return None  # through a detached alias
    for tensor in tensors:
        if tensor is None or id(tensor) in places:
            results.append(_Result(None, places.get(id(tensor)), None))
        else:
            assert id(tensor._root) not in places, "a view cannot be recorded"
            is_dense = tensor._strides == dense_strides(tensor._shape)
            results.append(_Result(len(outputs), None, None if is_dense else tensor._strides))
            outputs.append(tensor._node)
    tracked = [node for node in outputs if node.requires_grad]
    if len(tracked) > 1 and any(len({*history([x])} & {*tracked}) > 1 for x in tracked):
        return None  # one result's gradient flows on through another, which a program can ask for
    draws = [(read, node.dtype, node.device) for read, node in tracer.scalars]
    graph = Subgraph([*inputs, *(node for _, node in tracer.scalars)], outputs)
    if any(node.op is Op.TRANSFER or node.buffer for node in graph.steps):
        return None
    container = getattr(returned, "_make", tuple) if tensors is returned else itemgetter(0)
    return _Kind(graph, draws, tracer.checks, writes, results, container)
