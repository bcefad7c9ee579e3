"""The program that belongs to a seed."""

import contextlib
from dataclasses import replace

from fuzzing.draft import Draft
from fuzzing.native import MAX_ELEMENTS, Invalid
from fuzzing.program import Program
from fuzzing.reference import Reference
from fuzzing.rules import RULES
from fuzzing.rules.updates import gradient

_ATTEMPTS = 1000  # that one seed has to itself


def _draw(d: Draft) -> Program:
    # Each program favours a few rules, so that rare ones also meet each other.
    weights = [weight * d.pick(0.2, 1, 1, 4) for weight in RULES.values()]
    d.new(d.shape(), d.dtype)
    length = d.pick(3, 6, 9, 12, 16, 24) if d.chance(0.95) else 60
    for _ in range(4 * length):
        if len(d.steps) < length:
            (rule,) = d.rng.choices(list(RULES), weights)
            with contextlib.suppress(Invalid):
                rule(d, d.values[-1] if d.chance(0.65) else d.pick(*d.values))
    if d.gradients:
        with contextlib.suppress(Invalid):
            gradient(d, d.values[-1])
    results = [step.name for step in d.steps if step.name]
    if not results:
        raise Invalid("no rule applied")
    used = {name for step in d.steps for name in step.operands}
    outputs = [name for name in results if d.chance(0.1 if name in used else 0.8)]
    outputs = list(dict.fromkeys([*outputs, results[-1]]))
    return Program(tuple(d.inputs), tuple(d.steps), tuple(outputs), d.turns).pruned()


def generate(seed: int, max_elements: int = MAX_ELEMENTS) -> Reference:
    """`max_elements` bounds the first input; other tensors may be a few times as large."""
    for attempt in range(seed * _ATTEMPTS, (seed + 1) * _ATTEMPTS):
        with contextlib.suppress(Invalid):
            program = _draw(Draft(attempt, max_elements))
            with contextlib.suppress(Invalid):
                return Reference(program)
            return Reference(replace(program, turns=(0,)))  # only the first call was vetted
    raise Invalid(f"seed {seed} gives no valid program")
