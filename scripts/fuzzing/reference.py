"""The right results of a program, and how far from them rounding alone can lead.

The reference runs in float64 and rounds each step to its dtype. Further runs add noise of the size
of each step's rounding errors. Their spread is the tolerance, element by element: tight where the
program is well conditioned, and wide at a cancellation, a near tie or a discontinuity.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuzzing.native import Invalid, Native
from fuzzing.program import Kind, Program, Step
from fuzzing.running import Results, sample

FLOATS = ("float32", "float64", "float16", "bfloat16")
# Relative. Halves compute in float32 and round once, so they get fewer ulp.
_NOISE = {
    torch.float64: 2**-48,
    torch.float32: 2**-21,
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
}
_SPREADS = 3  # that a result may be from the reference
_FIRST_RUNS, _ALL_RUNS = 2, 40  # with noise; the rest run only to confirm a difference
Change = Callable[[torch.Tensor], torch.Tensor]


class _Changed(torch.autograd.Function):
    """Changes a value and its gradients of every order, while the derivative stays 1."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, forward: Change, backward: Change) -> torch.Tensor:
        context.change = backward
        return forward(x).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return _Changed.apply(gradient, context.change, context.change), None, None


class _Wide:
    """Stands for `lib`, with float64 under the name of every float."""

    def __getattr__(self, name: str) -> Any:
        return torch.float64 if name in FLOATS else getattr(torch, name)


def _same(x: torch.Tensor) -> torch.Tensor:
    return x


def _rounded(dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    return x.to(dtype).double()


def _typical(x: torch.Tensor) -> float:
    return x.nan_to_num(0, 0, 0).abs().mean().item() if x.numel() else 0.0


class _Float64Run:
    """Run 0 has no noise. Runs 2n - 1 and 2n have opposite noise, to cross any near boundary."""

    def __init__(self, dtypes: dict[str, torch.dtype], number: int) -> None:
        self.dtypes, self.number = dtypes, number
        self.names: dict = {"lib": _Wide(), "F": torch.nn.functional, "device": "cpu"}
        self._generator = torch.Generator().manual_seed((number + 1) // 2)

    def _noisy(self, dtype: torch.dtype, x: torch.Tensor, floor: float = 0.0) -> torch.Tensor:
        """`floor` is a size, in typical elements, below which an element's error does not fall."""
        draws = torch.rand(x.shape, generator=self._generator, dtype=torch.float64) - 0.5
        draws = (draws + draws.sign() / 2) * (-1) ** self.number
        size = x.nan_to_num(0, 0, 0).abs() + (x != 0) * torch.finfo(dtype).tiny
        inner = _NOISE[torch.promote_types(dtype, torch.float32)] * floor * _typical(x)
        return x + draws * (_NOISE[dtype] * size + inner)

    def _result(self, step: Step, dtype: torch.dtype, terms: int, x: torch.Tensor) -> torch.Tensor:
        if not self.number or step.kind is Kind.CAST:
            return _rounded(dtype, x)
        if step.kind in (Kind.EXACT, Kind.ROUNDED):
            return torch.where(_rounded(dtype, x) == x, x, self._noisy(dtype, x))
        return self._noisy(dtype, x, 1 + (step.kind is Kind.SUMMED) * math.sqrt(terms) / 16)

    def _backward(self, dtype: torch.dtype) -> Change:
        return partial(self._noisy, dtype, floor=1) if self.number else partial(_rounded, dtype)

    def _operand(self, step: Step, name: str) -> torch.Tensor:
        x = self.names[name]
        if not (self.number and x.is_floating_point()) or name == step.target:
            return x
        dtypes = self.dtypes[name], self.dtypes.get(step.name or step.target or name)
        dtype = max((t for t in dtypes if t in _NOISE), key=_NOISE.__getitem__)
        exact = step.kind in (Kind.EXACT, Kind.CAST) or (
            step.kind is Kind.ROUNDED and dtype is dtypes[0]
        )
        backward = self._backward(dtype)
        if "attention" in step.text and dtype.itemsize == 2:  # its gradient reads a rounded output
            backward = partial(self._noisy, dtype, floor=4 * _NOISE[dtype] / _NOISE[torch.float32])
        return _Changed.apply(x, _same if exact else partial(self._noisy, dtype), backward)

    def execute(self, step: Step) -> None:
        changed = {Kind.VIEW: [], Kind.GRADIENT: step.operands[-1:]}.get(step.kind, step.operands)
        scope = self.names | {name: self._operand(step, name) for name in changed}
        exec(step.line, scope)
        if not (name := step.name or step.target):
            return
        x, dtype = scope[name], self.dtypes[name]
        if step.kind is Kind.VIEW or not x.is_floating_point():
            self.names[name] = x if step.kind is Kind.VIEW or step.target else x.contiguous()
            return
        terms = max((scope[operand].numel() for operand in step.operands), default=1)
        change = partial(self._result, step, dtype, terms)
        if step.target:
            x.data.copy_(change(x.detach()))
        else:
            self.names[name] = _Changed.apply(x, change, self._backward(dtype))


def _collect(program: Program, names: dict) -> Results:
    found = (eval(text, names) for text in (*program.outputs, *program.aftermath))
    return [None if x is None else x.detach().clone() for x in found]


class Reference:
    def __init__(self, program: Program) -> None:
        """Raises `Invalid` for a program that cannot be judged."""
        self.program = program
        self._dtypes: dict[str, torch.dtype] = {}
        self.native = self._run_native()
        self.expected = self._run_float64(0)
        self.spreads = [None if x is None else torch.zeros(x.shape).double() for x in self.expected]
        self._runs = 0
        self._widen(self.native)
        self._add_runs(_FIRST_RUNS)

    def _run_native(self) -> Results:
        native, results = Native(self.program.has_special_values), []
        for call, native.names["turn"] in enumerate(self.program.turns):
            for x in self.program.inputs:
                if not (call and x.state):
                    native.load(x, call)
            for step in self.program.steps:
                native.execute(step)
            results += _collect(self.program, native.names)
        self._dtypes = {name: x.dtype for name, x in native.names.items() if torch.is_tensor(x)}
        return results

    def _run_float64(self, number: int) -> Results:
        run, results = _Float64Run(self._dtypes, number), []
        torch.set_default_dtype(torch.float64)
        try:
            for call, run.names["turn"] in enumerate(self.program.turns):
                for x in self.program.inputs:
                    if not (call and x.state):
                        seed = int(x.name[1:]), call
                        tensor = sample(torch, "cpu", x.shape, x.dtype, x.values, seed)
                        tensor = tensor.double() if x.dtype in FLOATS else tensor
                        run.names[x.name] = tensor.requires_grad_(x.requires_grad)
                for step in self.program.steps:
                    run.execute(step)
                results += _collect(self.program, run.names)
        except (RuntimeError, IndexError) as error:
            raise Invalid(f"in float64: {error}") from None
        finally:
            torch.set_default_dtype(torch.float32)
        return results

    def _add_runs(self, total: int) -> None:
        while self._runs < total:
            self._runs += 1
            self._widen(self._run_float64(self._runs))

    def _widen(self, results: Results) -> None:
        for spread, expected, other in zip(self.spreads, self.expected, results, strict=True):
            if spread is not None:
                torch.maximum(spread, _distance(other, expected), out=spread)

    def _tolerance(self, number: int) -> torch.Tensor:
        expected, dtype = self.expected[number], self.native[number].dtype
        tolerance = _SPREADS * self.spreads[number]
        if dtype in _NOISE:
            size = expected.nan_to_num(0, 0, 0).abs() + torch.finfo(dtype).tiny
            tolerance = tolerance + _NOISE[dtype] * size
        return tolerance

    def sharpness(self) -> tuple[int, int]:
        """How many results would be found wrong if most elements were 10% off, and of how many."""
        numbers = [n for n, x in enumerate(self.expected) if x is not None and x.numel()]
        sharp = (
            self._tolerance(n) <= 0.1 * _typical(self.expected[n].double()) + 1e-6 for n in numbers
        )
        return sum(x.double().mean().item() > 0.5 for x in sharp), len(numbers)

    def difference(self, results: Results) -> str | None:
        """In words, the first way in which the results are wrong."""
        if self._difference(results):
            self._add_runs(_ALL_RUNS)
        return self._difference(results)

    def _difference(self, results: Results) -> str | None:
        labels = [*self.program.outputs, *self.program.aftermath]
        for number, (actual, native) in enumerate(zip(results, self.native, strict=True)):
            label = f"{labels[number % len(labels)]} of call {number // len(labels)}"
            if actual is None or native is None:
                # No gradient and a gradient of zeros mean the same.
                if any(x is not None and x.any() for x in (actual, native)):
                    return f"{label} is {actual}, not {native}"
                continue
            if (actual.shape, actual.dtype) != (native.shape, native.dtype):
                return (
                    f"{label} is {actual.dtype} {actual.shape}, not {native.dtype} {native.shape}"
                )
            expected, tolerance = self.expected[number], self._tolerance(number)
            if (wrong := _distance(actual, expected) > tolerance).any():
                at = tuple(wrong.nonzero()[0].tolist())
                return (
                    f"{label} is wrong in {wrong.sum()} of {wrong.numel()} elements: at {at} it is "
                    f"{actual[at].item()}, not {expected[at].item()} ± {tolerance[at]:.2g}"
                )
        return None


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Infinite between unequal integers, and between a NaN or an infinity and anything else."""
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if not expected.is_floating_point():
        return torch.where(same, 0.0, math.inf).double()
    gap = (actual.double() - expected).abs().nan_to_num(math.inf, math.inf)
    return torch.where(same, 0.0, gap)
