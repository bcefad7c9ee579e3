"""Products of vectors, and chains and powers of matrices."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from engine.base.errors import ShapeError
from engine.frontend.ops import products
from engine.frontend.ops.joining import cat
from engine.frontend.tensor import Tensor
from engine.linalg.systems import identity, inv


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    return (x * y).sum(dim)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    return products.cross(input, other, dim)


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return A.diagonal(offset, dim1, dim2)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """From left to right."""
    if len(tensors) < 2 or any(x.ndim != 2 for x in tensors[1:-1]):
        raise ShapeError("multi_dot takes two or more matrices; the first and last may be vectors")
    return functools.reduce(products.matmul, tensors)


def matrix_power(A: Tensor, n: int) -> Tensor:
    if A.ndim < 2 or A.size(-1) != A.size(-2):
        raise ShapeError(f"matrix_power takes square matrices, not {list(A.shape)}")
    if n < 2:
        return matrix_power(inv(A), -n) if n < 0 else A.where(A.new_full((), n).bool(), identity(A))
    half = matrix_power(A, n // 2)
    return half @ half @ A if n % 2 else half @ half


def vander(x: Tensor, N: int | None = None) -> Tensor:
    x = x if x.ndim else x.unsqueeze(0)
    if (count := x.size(-1) if N is None else N) < 2:
        raise ShapeError(f"vander needs 2 or more columns, not {count}")
    powers = x.unsqueeze(-1).expand(*x.shape, count - 1).cumprod(-1)
    return cat([powers.new_ones((*x.shape, 1)), powers], -1)
