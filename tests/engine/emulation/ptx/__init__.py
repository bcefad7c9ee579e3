"""Inline PTX, interpreted by its text with the meaning that the PTX ISA gives it.

Each module has a table from patterns of opcodes to rules. A rule takes the pattern's named groups
as keywords, after the parsed operands, and gives a step of the interpreter.
"""

import inspect
import re

from tests.engine.emulation.memory import Fault
from tests.engine.emulation.ptx import bulk, copies, fragments, mbarriers, warps, wgmma
from tests.engine.emulation.ptx.operands import Register, parse

_TURING = warps.RULES | fragments.RULES
_AMPERE = _TURING | copies.RULES | fragments.AMPERE_RULES
_ADA = _AMPERE | fragments.ADA_RULES
_HOPPER = _ADA | warps.HOPPER_RULES | fragments.HOPPER_RULES
_HOPPER |= mbarriers.RULES | bulk.RULES | wgmma.RULES
_RULES = {"sm_75": _TURING, "sm_80": _AMPERE, "sm_89": _ADA, "sm_90a": _HOPPER}
# A loop that polls until a predicate is true. The instruction in it then counts as one that waits.
_POLL = re.compile(
    r"\{ *\.reg \.pred (?P<flag>\w+); *(?P<label>\w+\$\{:uid\}): *"
    r"(?P<opcode>mbarrier\.try_wait\S*) (?P=flag),(?P<operands>[^;]*); *"
    r"@!(?P=flag) bra (?P=label); *\}"
)


def step_of(instruction, registers, target):
    text, tied, _ = instruction.detail
    values = *instruction.results, *instruction.args
    named = [Register(registers.slot(x), x.dtype, x.literal) for x in values]
    ties = [(named[n].slot, named[len(instruction.results) + n].slot) for n in range(tied)]
    if any(x.lanes > 1 for x in values):
        raise Fault(f"the operands of {text!r} must be scalars")
    statement = _statement(text, named, registers, target) if text else lambda *_: None

    def step(warp, registers):
        for result, operand in ties:
            registers[result] = registers[operand]
        return statement(warp, registers)

    return step if ties else statement


def _statement(text, named, registers, target):
    if poll := _POLL.fullmatch(text):
        opcode, operands = f"poll {poll['opcode']}", poll["operands"]
    elif single := re.fullmatch(r"([^\s;]+)([^;]*);", text):
        opcode, operands = single.groups()
    else:
        raise Fault(f"unknown PTX: {text!r}")
    for pattern, rule in _RULES[target.processor].items():
        if match := re.fullmatch(pattern, opcode):
            parsed = parse(operands, named, registers)
            try:
                inspect.signature(rule).bind(*parsed, **match.groupdict())
            except TypeError:
                raise Fault(f"unknown PTX: the wrong number of operands in {text!r}") from None
            return rule(*parsed, **match.groupdict())
    raise Fault(f"unknown PTX on {target.processor}: {text!r}")
