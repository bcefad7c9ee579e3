"""Index expressions: integer sums of variables, quotients and remainders, with known ranges.

Expressions are kept in a normal form, so that equal indices mostly compare equal. Division and
remainder round down, as in Python.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal


class Atom:
    """A variable in [0, bound), or an expression's quotient by or remainder of `bound`."""

    __slots__ = ("bound", "high", "kind", "low", "operand", "text", "variables")

    def __init__(self, kind: Literal["variable", "//", "%"], operand: Any, bound: int) -> None:
        self.kind, self.operand, self.bound = kind, operand, bound
        self.low, self.high = 0, bound - 1
        if kind == "//":
            self.low, self.high = operand.low // bound, operand.high // bound
        is_variable = kind == "variable"
        self.text: str = f"{operand}<{bound}" if is_variable else f"({operand}){kind}{bound}"
        self.variables: frozenset[Atom] = frozenset([self]) if is_variable else operand.variables

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __repr__(self) -> str:
        return self.text


class Expr:
    __slots__ = ("constant", "high", "low", "terms", "text", "variables")

    def __init__(self, terms: Mapping[Atom, int], constant: int) -> None:
        ordered = sorted(terms.items(), key=lambda term: (-abs(term[1]), term[0].text))
        self.terms = {atom: factor for atom, factor in ordered if factor}
        self.constant = self.low = self.high = constant
        self.variables: frozenset[Atom] = frozenset()
        for atom, factor in self.terms.items():
            ends = factor * atom.low, factor * atom.high
            self.low += min(ends)
            self.high += max(ends)
            self.variables |= atom.variables
        self.text = "".join(f"{f}*{atom.text}+" for atom, f in self.terms.items()) + str(constant)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            return Expr(self.terms, self.constant + other) if other else self
        return linear([(self, 1), (other, 1)])

    def __sub__(self, other: Expr | int) -> Expr:
        return self + other * -1

    def __mul__(self, factor: int) -> Expr:
        if factor == 1:
            return self
        return Expr({atom: f * factor for atom, f in self.terms.items()}, self.constant * factor)

    def __floordiv__(self, divisor: int) -> Expr:
        return _quotient(self, divisor)

    def __mod__(self, divisor: int) -> Expr:
        return _remainder(self, divisor)

    @property
    def alignment(self) -> int:
        """A number that divides every value; 0 for the constant 0."""
        return math.gcd(self.constant, *self.terms.values())

    def substitute(self, values: Mapping[Atom, Expr]) -> Expr:
        if self.variables.isdisjoint(values):
            return self

        def replaced(atom: Atom) -> Expr:
            if atom.kind == "variable":
                return values[atom] if atom in values else Expr({atom: 1}, 0)
            operand: Expr = atom.operand.substitute(values)
            return operand // atom.bound if atom.kind == "//" else operand % atom.bound

        return linear([(replaced(atom), f) for atom, f in self.terms.items()], self.constant)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(number: int, unit: int) -> int:
    return ceil_div(number, unit) * unit


def constant(value: int) -> Expr:
    return Expr({}, value)


def variable(name: object, size: int) -> Expr:
    """A variable in [0, size). `str(name)` identifies it."""
    return Expr({Atom("variable", name, size): 1} if size > 1 else {}, 0)


def linear(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The sum of expression × factor over the parts, plus the offset."""
    terms: dict[Atom, int] = {}
    for part, factor in parts:
        offset += part.constant * factor
        for atom, inner in part.terms.items():
            terms[atom] = terms.get(atom, 0) + inner * factor
    for atom, factor in terms.items():
        if atom.kind == "%" and factor:  # (x // c) × c + x % c is x
            upper = atom.operand // atom.bound * (atom.bound * factor)
            if upper.terms and all(terms.get(a) == f for a, f in upper.terms.items()):
                others = Expr({**terms, atom: 0}, offset)
                return linear([(others, 1), (upper, -1), (atom.operand, factor)])
    return Expr(terms, offset)


def _split(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """(whole, rest) with x = whole × divisor + rest."""
    whole = {atom: f // divisor for atom, f in x.terms.items() if f % divisor == 0}
    rest = {atom: f for atom, f in x.terms.items() if f % divisor}
    return Expr(whole, x.constant // divisor), Expr(rest, x.constant % divisor)


def _common_factor(x: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """(g, whole, rest), where g divides the divisor, x = whole × g + rest and rest is in [0, g)."""
    factor = divisor
    for coefficient in x.terms.values():
        if (factor := math.gcd(factor, coefficient)) == 1:
            break
        whole, rest = _split(x, factor)
        if rest.low >= 0 and rest.high < factor:
            return factor, whole, rest
    return None


def _lone_atom(x: Expr, kind: str) -> Atom | None:
    if len(x.terms) != 1:
        return None
    ((atom, factor),) = x.terms.items()
    return atom if factor == 1 and atom.kind == kind else None


def forget_divisions() -> None:
    """Their atoms hold the IR of the kernels that they were part of."""
    _quotient.cache_clear()
    _remainder.cache_clear()


@functools.lru_cache(maxsize=1 << 14)
def _quotient(x: Expr, divisor: int) -> Expr:
    whole, rest = _split(x, divisor)
    if rest.low // divisor == rest.high // divisor:
        return whole + rest.low // divisor
    if found := _common_factor(rest, divisor):
        return whole + found[1] // (divisor // found[0])
    if inner := _lone_atom(rest, "//"):
        return whole + _quotient(inner.operand + rest.constant * inner.bound, inner.bound * divisor)
    return whole + Expr({Atom("//", rest, divisor): 1}, 0)


@functools.lru_cache(maxsize=1 << 14)
def _remainder(x: Expr, divisor: int) -> Expr:
    _, rest = _split(x, divisor)
    if rest.low // divisor == rest.high // divisor:
        return rest - rest.low // divisor * divisor
    if found := _common_factor(rest, divisor):
        factor, whole, small = found
        return whole % (divisor // factor) * factor + small
    if (inner := _lone_atom(rest, "%")) and inner.bound % divisor == 0:
        return _remainder(inner.operand + rest.constant, divisor)
    return Expr({Atom("%", rest, divisor): 1}, 0)


def ravel(index: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The row-major position of an index."""
    return linear((part, math.prod(shape[dim + 1 :])) for dim, part in enumerate(index))


def unravel(position: Expr, shape: Sequence[int]) -> list[Expr]:
    """The index at a row-major position. Only the first part can be out of range."""
    parts = [position // math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return [part % shape[dim] if dim else part for dim, part in enumerate(parts)]
