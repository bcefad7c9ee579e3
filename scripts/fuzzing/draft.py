"""A program under construction. Each step runs in PyTorch as it is added, so rules see tensors."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fuzzing.native import MAX_ELEMENTS, Invalid, Native
from fuzzing.program import Input, Kind, Step
from fuzzing.reference import FLOATS
from fuzzing.running import dtype_name

INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
DTYPES = (*FLOATS, *INTEGERS, "bool")
_SMALL = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12)
_MEDIUM = (15, 16, 17, 24, 31, 32, 33, 40, 48, 63, 64, 65, 72, 96, 127, 128, 130)  # vectors, tiles
_LARGE = (255, 256, 257, 300, 520, 1024, 1031, 4099, 18_000, 32_768, 70_001)  # split reductions


@dataclass(frozen=True, eq=False)
class Value:
    """Prints as its name."""

    name: str
    tensor: torch.Tensor

    def __repr__(self) -> str:
        return self.name

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def dtype(self) -> str:
        return dtype_name(self.tensor)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS


class Draft:
    def __init__(self, seed: int, max_elements: int) -> None:
        self.rng = random.Random(seed)
        self.budget = min(self.pick(60, 600, 600, 6000, 6000, 40_000, 150_000), max_elements)
        self.dtype = self.pick(*FLOATS, *FLOATS, *["float32"] * 4, self.pick(*DTYPES), "int32")
        self.special = self.chance(0.08)
        self.gradients = not self.special and self.chance(0.55)
        self.turns = self.pick((0,), (0,), (0, 0), (0, 0, 0), (0, 1, 1), (0, 1, 2, 2))
        self.inputs: list[Input] = []
        self.steps: list[Step] = []
        self._native = Native(self.special)

    def pick(self, *options: Any) -> Any:
        return self.rng.choice(options)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def between(self, low: int, high: int) -> int:
        if low > high:
            raise Invalid("there is no room")
        return self.rng.randint(low, high)

    def size(self, most: float = math.inf) -> int:
        if self.chance(0.01):
            return 0
        sizes = self.pick(_SMALL, _MEDIUM, _MEDIUM, _LARGE)
        return self.pick(
            *[n for n in sizes if n <= most] or [n for n in _SMALL if n <= max(most, 1)]
        )

    def shape(self, ndim: int | None = None) -> tuple[int, ...]:
        sizes: list[int] = []
        for _ in range(self.pick(0, *[1, 2, 2, 3, 3, 4] * 3, 5) if ndim is None else ndim):
            sizes.append(self.size(self.budget / max(math.prod(sizes), 1)))
        return tuple(self.rng.sample(sizes, len(sizes)))

    def dim(self, x: Value) -> int:
        return self.between(0, max(x.ndim - 1, 0))

    def dims(self, x: Value) -> tuple[int, ...]:
        return tuple(self.rng.sample(range(x.ndim), self.between(min(x.ndim, 1), x.ndim)))

    def literal(self, make: Callable[[], Any]) -> str:
        """A literal, which may change from call to call."""
        if max(self.turns) and self.chance(0.7):
            return f"{tuple(make() for _ in range(max(self.turns) + 1))}[turn]"
        return f"({text})" if (text := repr(make())).startswith("-") else text

    def number(self, x: Value) -> str:
        if x.is_float:
            return self.literal(lambda: self.pick(0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -1.5, 0.375, 3))
        return self.literal(lambda: self.between(0 if x.dtype in ("uint8", "bool") else -3, 5))

    @property
    def values(self) -> list[Value]:
        """Those that a rule may use. Indices are not among them, as a write would spoil them."""
        names = [x.name for x in self.inputs if not isinstance(x.values, int)]
        names += [step.name for step in self.steps if step.name]
        return [Value(name, self._native.names[name]) for name in names]

    def new(
        self, shape: Sequence[int], dtype: str, values: str | int = "", constant: bool = False
    ) -> Value:
        if math.prod(shape) > MAX_ELEMENTS or min(shape, default=0) < 0:
            raise Invalid("no such input")
        if values == "" and dtype in FLOATS:
            values = self.pick("uniform", "uniform", "eighths", *["special"] * 3 * self.special)
        elif values == "":
            values = self.pick("uniform", "uniform", "wide")
        learned = self.gradients and dtype in FLOATS and not constant and self.chance(0.8)
        x = Input(f"x{len(self.inputs)}", tuple(shape), dtype, values, learned, self.chance(0.4))
        self.inputs.append(x)
        self._native.load(x, 0)
        return Value(x.name, self._native.names[x.name])

    def indices(self, shape: Sequence[int], size: int, distinct: bool = False) -> Value:
        if not size or (distinct and math.prod(shape) > size):
            raise Invalid("there are too few places")
        return self.new(shape, "int64", -size if distinct else size)

    def operand(self, shape: Sequence[int], dtype: str) -> Value:
        """An old value that fits, or a new input, which may lie in memory in another order."""
        fitting = [x for x in self.values if (x.shape, x.dtype) == (tuple(shape), dtype)]
        if fitting and self.chance(0.6):
            return self.pick(*fitting)
        if len(shape) < 2 or self.chance(0.7):
            return self.new(shape, dtype)
        order = self.rng.sample(range(len(shape)), len(shape))
        x = self.new([shape[dim] for dim in order], dtype)
        return self.add(f"{x}.permute({[order.index(d) for d in range(x.ndim)]})", Kind.VIEW)

    def partner(self, x: Value, dtype: str | None = None) -> Value:
        """A value that broadcasts to the shape of x."""
        fitting = [
            y
            for y in self.values
            if y.ndim <= x.ndim
            and all(m in (1, n) for m, n in zip(y.shape[::-1], x.shape[::-1], strict=False))
            and dtype in (None, y.dtype)
        ]
        if fitting and self.chance(0.7):
            return self.pick(*fitting)
        shape = x.shape
        if self.chance(0.5):
            shape = tuple(self.pick(1, n) for n in shape[self.between(0, x.ndim) :])
        return self.operand(shape, dtype or (x.dtype if self.chance(0.9) else self.pick(*DTYPES)))

    def floating(self, x: Value) -> Value:
        if x.is_float:
            return x
        dtype = self.dtype if self.dtype in FLOATS else "float32"
        return self.add(f"{x}.to(lib.{dtype})", Kind.CAST)

    def add(self, text: str, kind: Kind) -> Value:
        step = Step(f"v{len(self.steps)}", text, kind)
        self._native.execute(step)
        result = Value(step.name, self._native.names[step.name])
        self.steps.append(replace(step, shape=result.shape, dtype=result.dtype))
        return result

    def state(self, text: str, kind: Kind, target: Value | None = None) -> None:
        """Add a statement."""
        step = Step(None, text, kind, target and target.name)
        try:
            self._native.execute(step)
        except Invalid:
            self._start_again()  # it may have been half done
            raise
        self.steps.append(step)

    def _start_again(self) -> None:
        self._native = Native(self.special)
        for x in self.inputs:
            self._native.load(x, 0)
        for step in self.steps:
            self._native.execute(step)
