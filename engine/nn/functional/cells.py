"""The arithmetic of one step of each recurrent layer. See `recurrence.Cell`."""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.opcodes import Op
from engine.frontend.ops.operands import wrap
from engine.graph.movement import expand, reshape, take
from engine.graph.node import Node, apply, iota, where
from engine.graph.primitives import call
from engine.nn.functional.recurrence import Cell, State, times


def _gates(x: Node, count: int) -> list[Node]:
    """Equal runs of columns. Their gradients are joined by selection, with no padding to add."""
    batch, width = x.shape[0], x.shape[1] // count
    shape = (batch, count, width)

    def backward(gradients: list[Node | None]) -> list[Node]:
        joined, which = reshape(x, shape).full_like(0), iota(shape, 1, x.device)
        for gate, gradient in enumerate(gradients):
            if gradient is not None:
                part = expand(reshape(gradient, (batch, 1, width)), shape)
                joined = where(which.eq(gate), part, joined)
        return [reshape(joined, x.shape)]

    return call("gates", [x], [take(x, 1, gate * width, width) for gate in range(count)], backward)


def _sigmoid(x: Node) -> Node:
    return wrap(x).sigmoid()._node


def _tanh(input: Node, recurrent: Node, state: State, others: Sequence[Node]) -> State:
    return [apply(Op.TANH, input + recurrent)]


def _relu(input: Node, recurrent: Node, state: State, others: Sequence[Node]) -> State:
    return [wrap(input + recurrent).relu()._node]


def _lstm(input: Node, recurrent: Node, state: State, others: Sequence[Node]) -> State:
    admit, keep, news, show = _gates(input + recurrent, 4)
    memory = _sigmoid(keep) * state[1] + _sigmoid(admit) * apply(Op.TANH, news)
    output = _sigmoid(show) * apply(Op.TANH, memory)
    for projection in others:
        output = times(output.cast(projection.dtype), projection)
    return [output, memory]


def _gru(input: Node, recurrent: Node, state: State, others: Sequence[Node]) -> State:
    given, recalled = _gates(input, 3), _gates(recurrent, 3)
    reset, keep = (_sigmoid(given[gate] + recalled[gate]) for gate in (0, 1))
    news = apply(Op.TANH, given[2] + reset * recalled[2])
    return [news + keep * (state[0] - news)]


# By PyTorch's name for the mode: the cell, and how many gates it has.
CELLS: dict[str, tuple[Cell, int]] = {
    "RNN_TANH": (_tanh, 1),
    "RNN_RELU": (_relu, 1),
    "LSTM": (_lstm, 4),
    "GRU": (_gru, 3),
}
