"""What identifies a graph together with its gradient, before that gradient is built."""

from __future__ import annotations

import enum
import functools
import types
import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from engine.base.dtypes import DType
from engine.base.opcodes import Op
from engine.frontend.observer import is_engine
from engine.frontend.realize import compute_alone, is_held
from engine.graph.node import Node

_FACTS = attrgetter("op", "shape", "dtype", "requires_grad")
_IRREGULAR = frozenset({Op.CONST, Op.LEAF, Op.SCALAR, Op.SLICE, Op.BUNDLE, Op.TRANSFER})
_PLAIN = (type(None), int, str, DType, enum.Enum, range)


class Outline(NamedTuple):
    """Graphs with equal keys differ only in their buffers, scalars and untracked slices' starts."""

    nodes: list[Node]
    position: dict[Node, int]
    held: list[Node]  # uncomputed, and the value of a live tensor
    key: list[Any]


class _Unknowable(Exception):
    """A gradient that the program defines may do something else each time."""


def outline(roots: Sequence[Node]) -> Outline | None:
    try:
        return _outline(roots)
    except _Unknowable:
        return None


def _outline(roots: Sequence[Node]) -> Outline:
    nodes = list(dict.fromkeys(roots))
    position = {node: n for n, node in enumerate(nodes)}
    links: list[Any] = [position[root] for root in roots]
    held, slots = [], dict[int, int]()
    for node in nodes:
        if node.op in _IRREGULAR:
            argument, sources = _irregular(node, slots)
        else:
            argument, sources = node.arg, node.sources
        links.append((argument, node.buffer is None))
        for source in sources:
            if source not in position:
                position[source] = len(nodes)
                nodes.append(source)
            links.append(position[source])
        if node.holder and node.buffer is None and is_held(node):
            held.append(node)
    key = [[position[node] for node in held], links, list(map(_FACTS, nodes))]
    return Outline(nodes, position, held, key)


def _irregular(node: Node, slots: dict[int, int]) -> tuple[object, Sequence[Node]]:
    """What counts of its argument, and all the nodes that it leads to."""
    op, argument = node.op, node.arg
    if op is Op.CONST:
        return repr(argument), ()  # which tells 0.0 from -0.0
    if op is Op.LEAF:
        return argument() is None, node.sources
    if op is Op.SCALAR:
        return slots.setdefault(id(argument), len(slots)), ()
    if op is Op.SLICE:
        return argument if node.requires_grad else (argument.dim, argument.step), node.sources
    if op is Op.BUNDLE:
        sources = list(node.sources)
        return (len(sources), argument.name, _captured(argument.backward, sources)), sources
    if node.requires_grad:  # its gradient goes to another device
        raise _Unknowable
    compute_alone([node])
    return None, ()


def _captured(value: Any, nodes: list[Node]) -> object:
    """A gradient's rule as plain data. The nodes that it holds are added to `nodes`."""
    kind = type(value)
    if kind is Node:
        nodes.append(value)
        return Node
    if kind is types.FunctionType and is_engine(value.__globals__["__name__"]):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, _captured([*cells, *(value.__defaults__ or ())], nodes)
    if isinstance(value, tuple | list):
        return [_captured(each, nodes) for each in value]
    if isinstance(value, _PLAIN):
        return value
    if kind is float:
        return value.hex()
    if kind is weakref.ref:
        return _captured(value(), nodes)
    if kind is dict:
        return _captured(list(value.items()), nodes)
    if kind is functools.partial:
        return _captured((value.func, value.args, value.keywords), nodes)
    if is_engine(kind.__module__) and not hasattr(kind, "__slots__"):
        return kind, _captured(vars(value), nodes)
    raise _Unknowable
