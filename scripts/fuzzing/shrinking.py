"""Making a failing program as short and as small as it can be while it still fails."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from fuzzing.program import NAME, Input, Program, Step


def shrink(program: Program, fails: Callable[[Program], bool], seconds: float) -> Program:
    deadline, tried = time.monotonic() + seconds, {program}
    improved = True
    while improved:
        improved = False
        for simplify in (_fewer_calls, _fewer_outputs, _fewer_steps, _plainer_inputs, _smaller):
            candidates = simplify(program)
            while (candidate := next(candidates, None)) and time.monotonic() < deadline:
                candidate = candidate.pruned()
                if candidate not in tried and candidate.steps:
                    tried.add(candidate)
                    if fails(candidate):
                        program, candidates, improved = candidate, simplify(candidate), True
    return program


def _fewer_calls(program: Program) -> Iterator[Program]:
    for count in range(1, len(program.turns)):
        yield replace(program, turns=program.turns[:count])
    if not any(program.turns):
        first = re.compile(r"\(([^(),]+), [^()]+\)\[turn\]")
        steps = tuple(replace(s, text=first.sub(r"(\1)", s.text)) for s in program.steps)
        yield replace(program, steps=steps)


def _fewer_outputs(program: Program) -> Iterator[Program]:
    for place, step in enumerate(program.steps):  # stop early
        outputs = (step.name,) if step.name else ()
        if place + 1 < len(program.steps) or len(outputs) < len(program.outputs):
            yield replace(program, steps=program.steps[: place + 1], outputs=outputs)
    for name in program.outputs:
        yield replace(program, outputs=tuple(other for other in program.outputs if other != name))


def _fewer_steps(program: Program) -> Iterator[Program]:
    """Without a statement, or with a new input or an operand in place of a result."""
    for step in reversed(program.steps):
        rest = replace(program, steps=tuple(other for other in program.steps if other is not step))
        if step.name is None:
            yield rest
            continue
        name = f"x{max((int(x.name[1:]) for x in program.inputs), default=0) + 1}"
        learned = "float" in step.dtype and any(x.requires_grad for x in program.inputs)
        fresh = Input(name, step.shape, step.dtype, "uniform", learned)
        yield _renamed(replace(rest, inputs=(*rest.inputs, fresh)), step.name, name)
        for operand in step.operands:
            yield _renamed(rest, step.name, operand)


def _renamed(program: Program, old: str, new: str) -> Program:
    def rename(text: str) -> str:
        return NAME.sub(lambda match: new if match[0] == old else match[0], text)

    steps = (
        replace(step, text=rename(step.text), target=step.target and rename(step.target))
        for step in program.steps
    )
    return replace(program, steps=tuple(steps), outputs=tuple(map(rename, program.outputs)))


def _plainer_inputs(program: Program) -> Iterator[Program]:
    for x in program.inputs:
        for plainer in (replace(x, requires_grad=False), replace(x, state=False)):
            yield replace(program, inputs=tuple(plainer if y is x else y for y in program.inputs))


def _smaller(program: Program) -> Iterator[Program]:
    """One size changes wherever it is written, which usually keeps the shapes in agreement."""
    for old in sorted({size for x in program.inputs for size in x.shape}, reverse=True):
        for new in sorted({1, 2, 3, old // 8, old // 2}):
            if 0 < new < old:
                yield _resized(program, old, new)


def _resized(program: Program, old: int, new: int) -> Program:
    def shape(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(new if size == old else size for size in sizes)

    def resized_input(x: Input) -> Input:
        values = {old: new, -old: -new}.get(x.values, x.values)
        return replace(x, shape=shape(x.shape), values=values)

    def resized_step(step: Step) -> Step:
        # A small number in the text is more likely a dimension or a stride than a size.
        text = re.sub(rf"(?<![\w.]){old}(?![\w.])", str(new), step.text) if old > 5 else step.text
        return replace(step, text=text, shape=shape(step.shape))

    inputs, steps = map(resized_input, program.inputs), map(resized_step, program.steps)
    return replace(program, inputs=tuple(inputs), steps=tuple(steps))
