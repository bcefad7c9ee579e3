"""A random program as data, and as the script that runs it."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

NAME = re.compile(r"\b[xv]\d+\b")  # of an input or of a step's result
MODES = ("fused", "unfused", "jit")


class Kind(enum.Enum):
    """What a step may do to its values, which decides the error that it is allowed."""

    VIEW = enum.auto()  # an alias of its operand
    EXACT = enum.auto()  # moves, selects or compares
    CAST = enum.auto()  # always rounds
    ROUNDED = enum.auto()  # one IEEE operation, which fusion may leave unrounded
    APPROXIMATE = enum.auto()  # a few ulp from the function of operands a few ulp away
    SUMMED = enum.auto()  # the same, and adds many terms in any order
    GRADIENT = enum.auto()  # its last operand is the seed


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    dtype: str
    values: str | int  # see `sample`
    requires_grad: bool = False
    state: bool = False  # it lasts from call to call; any other is a new argument each time

    def source(self, call: str) -> str:
        seed = f"({self.name[1:]}, {call})"
        text = f"sample(lib, device, {self.shape}, {self.dtype!r}, {self.values!r}, {seed})"
        return text + ".requires_grad_()" * self.requires_grad


@dataclass(frozen=True)
class Step:
    """One line of Python over `lib`, `F`, `device`, `turn` and earlier names."""

    name: str | None  # None for a statement
    text: str
    kind: Kind
    target: str | None = None  # that it writes in place
    shape: tuple[int, ...] = ()  # of the result, as is the dtype
    dtype: str = ""

    @property
    def operands(self) -> list[str]:
        return list(dict.fromkeys(NAME.findall(self.text)))

    @property
    def line(self) -> str:
        return f"{self.name} = {self.text}" if self.name else self.text


@dataclass(frozen=True)
class Setting:
    device: str
    mode: str = "fused"
    variant: int = 0

    def __str__(self) -> str:
        return f"{self.device}, {self.mode}, variant {self.variant}"


@dataclass(frozen=True)
class Program:
    """The steps are a function, called once for each of `turns`, which selects among literals."""

    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    turns: tuple[int, ...] = (0,)

    @property
    def has_special_values(self) -> bool:
        return any(x.values == "special" for x in self.inputs)

    @property
    def aftermath(self) -> list[str]:
        """What is compared after each call, besides the outputs."""
        writes = any(step.target for step in self.steps)
        backward = any(".backward(" in step.text for step in self.steps)
        return [
            *(x.name for x in self.inputs if writes and not isinstance(x.values, int)),
            *(f"{x.name}.grad" for x in self.inputs if backward and x.requires_grad),
        ]

    def pruned(self) -> Program:
        """Without the values that nothing uses."""
        needed, steps = set(self.outputs), []
        for step in reversed(self.steps):
            if step.name is None or step.name in needed:
                needed.update(step.operands)
                steps.append(step)
        inputs = tuple(x for x in self.inputs if x.name in needed)
        return replace(self, inputs=inputs, steps=tuple(reversed(steps)))


def _body(program: Program, mode: str) -> Iterator[str]:
    for step in program.steps:
        yield step.line
        if mode == "unfused" and (result := step.name or step.target):
            yield f"realize({result})"
    yield f"return [{', '.join(program.outputs)}]"


def _indented(lines: Iterable[str]) -> list[str]:
    return [line and f"    {line}" for line in lines]


def script(program: Program, setting: Setting) -> str:
    """A module whose `run(lib, device)` yields each call's results, with either library."""
    arguments = [x for x in program.inputs if not x.state]
    signature = ", ".join(["turn", *(x.name for x in arguments)])
    aftermath = "".join(f", {text}" for text in program.aftermath)
    run = [
        "F = lib.nn.functional",
        *(f"{x.name} = {x.source('0')}" for x in program.inputs if x.state),
        "",
        *(["@jit(lib)"] if setting.mode == "jit" else []),
        f"def step({signature}):",
        *_indented(_body(program, setting.mode)),
        "",
        f"for call, turn in enumerate({program.turns}):",
        *_indented(f"{x.name} = {x.source('call')}" for x in arguments),
        f"    yield [*step({signature}){aftermath}]",
    ]
    helpers = {"jit": ["jit"], "unfused": ["realize"]}.get(setting.mode, [])
    lines = [
        f"from fuzzing.running import {', '.join([*helpers, 'sample', 'show'])}",
        "\n",
        "def run(lib, device):",
        *_indented(run),
        "\n",
        'if __name__ == "__main__":',
        f"    show(run, {setting.device!r}, variant={setting.variant})",
    ]
    return "\n".join(lines) + "\n"
