"""Linear systems, inverses, determinants and Cholesky's factor, by elimination in float64.

Each replays one small plan for every row, so they suit matrices of up to some hundreds of rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from engine.autograd import no_grad
from engine.base.dtypes import float32, float64
from engine.base.errors import ShapeError
from engine.base.requirements import Requirement
from engine.frontend.checks import required
from engine.frontend.jit import jit
from engine.frontend.ops.creation import arange, eye
from engine.frontend.ops.joining import cat
from engine.frontend.ops.operands import broadcast_shapes, with_gradient, wrap
from engine.frontend.tensor import Tensor
from engine.graph.node import Node
from engine.graph.primitives import call


class SignAndLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class Factor(NamedTuple):
    L: Tensor
    info: Tensor


def square(name: str, A: Tensor) -> Tensor:
    """The matrices in float64."""
    if A.ndim < 2 or A.size(-1) != A.size(-2) or A.dtype not in (float32, float64):
        raise ShapeError(
            f"{name} takes square matrices of float32 or float64, not {A.dtype} {list(A.shape)}"
        )
    return A.double()


def identity(like: Tensor) -> Tensor:
    return eye(like.size(-1), dtype=like.dtype, device=like.device).expand(like.shape)


def _picked(x: Tensor, mask: Tensor, dim: int) -> Tensor:
    return x.where(mask, 0).sum(dim, keepdim=True)


@jit(pure=True)
def _clear_column(system: Tensor, pivots: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A step of Gauss and Jordan's method. A pivot is noted with the sign of its exchange."""
    rows = arange(system.size(-2), device=k.device).unsqueeze(1)
    is_column = arange(system.size(-1), device=k.device) == k
    best = _picked(system, is_column, -1).abs().where(rows >= k, -1).argmax(-2, keepdim=True)
    chosen = _picked(system, rows == best, -2)
    system = _picked(system, rows == k, -2).where(rows == best, system)
    pivot = _picked(chosen, is_column, -1)
    scaled = chosen / pivot.where(pivot != 0, 1)
    system = scaled.where(rows == k, system - _picked(system, is_column, -1) * scaled)
    return system, pivot.where(best == k, -pivot).where(rows == k, pivots), k + 1


@no_grad()
def _eliminated(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """The solution, and pivots whose product is the determinant."""
    system, pivots, k = cat([A, B], -1), A.new_ones((*A.shape[:-1], 1)), A.new_zeros(()).long()
    for _ in range(A.size(-1) if A.numel() else 0):
        system, pivots, k = _clear_column(system, pivots, k)
    return system[..., A.size(-1) :], pivots.squeeze(-1)


def _solved(A: Tensor, B: Tensor, is_checked: bool = True) -> Tensor:
    """For matrices with one batch shape. Unchecked, a singular one gives NaN."""
    solution, pivots = _eliminated(A, B)
    if is_checked:
        value = required(solution._node, (pivots != 0)._node, Requirement.SINGULAR)
    else:
        value = solution.masked_fill((pivots == 0).any(-1)[..., None, None], math.nan)._node
    return wrap(_tracked_solution(A._node, B._node, value))


def _tracked_solution(a: Node, b: Node, value: Node) -> Node:
    def backward(gradients: list[Node | None]) -> list[Node | None]:
        assert gradients[0] is not None
        of_b = _solved(wrap(a).mT, wrap(gradients[0]), is_checked=False)
        return [(-of_b @ wrap(_tracked_solution(a, b, value)).mT)._node, of_b._node]

    return call("solve", [a, b], [value], backward)[0]


def _by_halves(A: Tensor, B: Tensor) -> Tensor:
    """For a triangular A. Each step doubles the blocks along its diagonal that are inverted."""
    places, width = arange(A.size(-1), device=A.device), 1
    inverse = (1 / A.diagonal(0, -2, -1)).diag_embed()
    while width < A.size(-1):
        blocks = (places // width).unsqueeze(1) ^ (places // width)
        inverse, width = inverse - inverse @ A.where(blocks == 1, 0) @ inverse, 2 * width
    return inverse @ B


def _solve(name: str, A: Tensor, B: Tensor, left: bool) -> Tensor:
    a, b = square(name, A), B.double()
    if b.ndim < 2 or b.size(-2 if left else -1) != a.size(-1):
        raise ShapeError(f"{name} cannot match A {list(A.shape)} with B {list(B.shape)}")
    a, b = (a, b) if left else (a.mT, b.mT)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    x = _by_halves(a, b) if name == "solve_triangular" else _solved(a, b, name == "solve")
    return (x if left else x.mT).to(A.dtype)


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    if left and (B.ndim == 1 or B.shape == A.shape[:-1]):
        return _solve("solve", A, B.unsqueeze(-1), left).squeeze(-1)
    return _solve("solve", A, B, left)


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    part = A.triu(int(unitriangular)) if upper else A.tril(-int(unitriangular))
    return _solve("solve_triangular", part + identity(A) if unitriangular else part, B, left)


def inv(A: Tensor) -> Tensor:
    return _solved(wide := square("inv", A), identity(wide)).to(A.dtype)


def _of_determinant(name: str, wide: Tensor, value: Tensor, scale: Callable[[Node], Any]) -> Tensor:
    def rule(gradient: Node, x: Node, y: Node) -> Node:
        inverse = _solved(wrap(x), identity(wide), is_checked=name == "det")
        return ((wrap(gradient) * scale(y))[..., None, None] * inverse.mT)._node

    return wrap(with_gradient(name, wide._node, value._node, rule))


def det(A: Tensor) -> Tensor:
    """The gradient at a singular matrix is an error."""
    _, pivots = _eliminated(wide := square("det", A), wide[..., :0])
    return _of_determinant("det", wide, pivots.prod(-1), wrap).to(A.dtype)


def slogdet(A: Tensor) -> SignAndLog:
    _, pivots = _eliminated(wide := square("slogdet", A), wide[..., :0])
    size = _of_determinant("slogdet", wide, pivots.abs().log().sum(-1), lambda y: 1)
    return SignAndLog(pivots.sign().prod(-1).to(A.dtype), size.to(A.dtype))


def logdet(input: Tensor) -> Tensor:
    sign, size = slogdet(input)
    return size + sign.new_zeros(()).where(sign >= 0, math.nan)


@jit(pure=True)
def _factor_column(rest: Tensor, factor: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    places = arange(rest.size(-1), device=k.device)
    column = _picked(rest, places == k, -1)
    column = (column / _picked(column, places.unsqueeze(1) == k, -2).sqrt()).where(
        places.unsqueeze(1) >= k, 0
    )
    return rest - column * column.mT, column.where(places == k, factor), k + 1


def _cholesky_gradient(gradient: Node, matrix: Node, factor: Node) -> Node:
    lower = wrap(factor)
    inner = (lower.mT @ wrap(gradient)).tril()
    inverse = _solved(lower, identity(lower), is_checked=False)
    return (inverse.mT @ ((inner + inner.tril(-1).mT) / 2) @ inverse)._node


def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Factor:
    """`info` is 0, or the order of the first leading minor that is not positive-definite."""
    wide = square("cholesky", A.mT if upper else A)
    rest, factor, k = wide.detach().clone(), wide.new_zeros(wide.shape), wide.new_zeros(()).long()
    for _ in range(A.size(-1) if A.numel() else 0):
        rest, factor, k = _factor_column(rest, factor, k)
    is_sound, value = factor.diagonal(0, -2, -1) > 0, factor._node
    info = (is_sound.cumprod(-1).sum(-1) + 1).masked_fill(is_sound.all(-1), 0).int()
    if check_errors:
        value = required(value, is_sound._node, Requirement.DEFINITE)
    lower = wrap(with_gradient("cholesky", wide._node, value, _cholesky_gradient)).to(A.dtype)
    return Factor(lower.mT if upper else lower, info)


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    return cholesky_ex(A, upper=upper, check_errors=True).L


def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    given = square("cholesky_solve", input2.mT if upper else input2)
    lower = given - given.detach().triu(1)  # PyTorch gives the unread triangle a gradient too
    return _solve("cholesky_solve", lower @ lower.mT, input, left=True).to(input.dtype)


def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(identity(input), input, upper)


def tensorinv(A: Tensor, ind: int = 2) -> Tensor:
    matrix = A.reshape(math.prod(A.shape[:ind]), math.prod(A.shape[ind:]))
    return inv(matrix).reshape(A.shape[ind:] + A.shape[:ind])


def tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    A = A.movedim(tuple(dims), tuple(range(-len(dims), 0))) if dims else A
    shape = A.shape[B.ndim :]
    return solve(A.reshape(B.numel(), math.prod(shape)), B.flatten()).reshape(shape)
