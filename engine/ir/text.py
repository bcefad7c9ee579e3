"""A kernel as text, one instruction to a line."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from engine.ir.program import Array, Instruction, Kernel, Kind, Value, Variable

_OPERANDS = re.compile(r" [\[{]?\$")  # where those of a line of assembly start


def describe(kernel: Kernel) -> str:
    launch = f"{kernel.blocks} blocks of {kernel.threads} threads"
    return "\n".join([f"{launch}, {kernel.shared_bytes} shared bytes", *_lines(kernel.body, "")])


def _lines(body: Sequence[Instruction], indent: str) -> Iterator[str]:
    for each in body:
        results = ", ".join(
            f"v{x.number}: {x.dtype.name}" + f"×{x.lanes}" * (x.lanes > 1) for x in each.results
        )
        detail = "" if each.op is Kind.LOOP else _text(each.detail)
        words = each.op, detail, ", ".join(map(_text, each.args))
        yield indent + f"{results} = " * bool(results) + " ".join(filter(None, words))
        for number, inner in enumerate(each.bodies):
            yield from [f"{indent}otherwise"] * number
            yield from _lines(inner, indent + "  ")


def _text(thing: object) -> str:
    if isinstance(thing, Value) and thing.literal is not None:
        return str(thing.literal)
    if isinstance(thing, Value | Variable):
        return f"v{thing.number}"
    if isinstance(thing, tuple) and isinstance(thing[0], Array | str):
        return _OPERANDS.split(_text(thing[0]))[0]
    if isinstance(thing, Array):
        return f"{thing.space}{thing.position}"
    return "" if thing is None or thing is True else str(thing)
