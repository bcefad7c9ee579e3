"""Running a recurrent cell over time, with the same few kernels for every step.

A step's number is a value in memory, so no kernel has it built in. What does not depend on the
step before, the input's projection and the weights' gradients, is one product over all steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from engine.base.dtypes import int64
from engine.base.opcodes import Op
from engine.graph.contraction import contract
from engine.graph.gradients import differentiate
from engine.graph.movement import concatenate, expand, reshape, take
from engine.graph.node import Node, const, where
from engine.graph.primitives import call, reduce, scatter
from engine.nn.functional.operands import select, spread, wide

State = Sequence[Node]  # each [batch, features]; the first is also the step's output
# From the projections of the input and of the last output, the old state and any further weights,
# to the new state. The projections and the result are in float32 or wider.
Cell = Callable[[Node, Node, State, Sequence[Node]], State]


def _stored(x: Node) -> Node:
    return x.copy()


def _alias(x: Node) -> Node:
    """A node of its own, which keeps its gradient apart from those of x's other uses."""
    return x.derive(Op.RESHAPE, None, x.shape)


def step_numbers(count: int, device: str) -> list[Node]:
    numbers = [_stored(const(0, (), int64, device))]
    while len(numbers) < count:
        numbers.append(_stored(numbers[-1] + 1))
    return numbers


def stacked_steps(parts: Sequence[Node], numbers: Sequence[Node]) -> Node:
    """Each part is written into its place as soon as it is made."""
    first = parts[0]
    whole = const(0, (len(parts), *first.shape), first.dtype, first.device)
    for part, number in sorted(zip(parts, numbers, strict=True), key=lambda pair: pair[0].serial):
        whole = scatter(whole, [expand(number, part.shape), *range(part.ndim)], part)
    return whole


def times(x: Node, weight: Node) -> Node:
    """[batch, in] by [out, in]."""
    result = {"batch": x.shape[0], "out": weight.shape[0]}
    return contract(x, ["batch", "in"], weight, ["out", "in"], result)


def advance(
    cell: Cell, input: Node, product: Node, bias: Node | None, state: State, others: Sequence[Node]
) -> State:
    """One step, which computes in float32 or wider and rounds once."""
    recurrent = wide(product) if bias is None else wide(product) + expand(wide(bias), product.shape)
    new = cell(wide(input), recurrent, [wide(x) for x in state], others)
    return [x.cast(old.dtype) for x, old in zip(new, state, strict=True)]


def recur(
    cell: Cell,
    projected: Node,
    initial: State,
    weight: Node,
    bias: Node | None,
    others: Sequence[Node],
    active: Node | None,
) -> tuple[Node, State]:
    """The outputs [time, batch, features] and the last state, from the projected input.

    `weight` and `bias` project the last output. Row b of the state changes only at the steps for
    which `active`, a boolean [time, batch], is true.
    """
    count = projected.shape[0]
    numbers = step_numbers(count, projected.device)
    initial, others = [_alias(x) for x in initial], [_alias(x) for x in others]
    state: State = initial
    inputs, products, outputs = [], [], []
    for number in numbers:
        inputs.append(select(projected, 0, number))
        products.append(times(state[0], weight))
        new = advance(cell, inputs[-1], products[-1], bias, state, others)
        if active is not None:
            running = select(active, 0, number)
            new = [
                where(spread(running, 0, x.shape), x, old)
                for x, old in zip(new, state, strict=True)
            ]
        state = new
        outputs.append(state[0])
    stacked = stacked_steps(outputs, numbers)

    def backward(gradients: list[Node | None]) -> Sequence[Node | None]:
        whole, *last = gradients
        pairs = [(x, g) for x, g in zip(state, last, strict=True) if g is not None]
        if whole is not None:
            pairs += [(x, select(whole, 0, n)) for x, n in zip(outputs, numbers, strict=True)]
        targets = [x for x in (*inputs, *products, *initial, *others) if x.requires_grad]
        found = differentiate([x for x, _ in pairs], [g for _, g in pairs], targets)

        def of_all(steps: Sequence[Node]) -> Node:
            return stacked_steps([found.get(x) or x.full_like(0) for x in steps], numbers)

        each = of_all(products)
        first = reshape(initial[0], (1, *initial[0].shape))
        before = concatenate([first, take(stacked, 0, 0, count - 1)], 0)
        sizes = dict(zip(("out", "in"), weight.shape, strict=True))
        return [
            of_all(inputs),
            contract(each, ["time", "batch", "out"], before, ["time", "batch", "in"], sizes),
            *([] if bias is None else [reshape(reduce(each, Op.ADD, [0, 1]), bias.shape)]),
            *(found.get(x) for x in (*initial, *others)),
        ]

    sources = [projected, weight, *([] if bias is None else [bias]), *initial, *others]
    stacked_outputs, *final = call("recurrence", sources, [stacked, *state], backward)
    return stacked_outputs, final
