"""Norms of vectors and of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.base.dtypes import DType
from engine.base.errors import GradientError, ShapeError
from engine.frontend.ops.operands import Dims, axes, numpy_spellings
from engine.frontend.ops.statistics import vector_norm
from engine.frontend.tensor import Tensor
from engine.graph.node import Node
from engine.graph.primitives import call
from engine.linalg.eigen import eigh


def _spectral_norm(matrices: Tensor) -> Tensor:
    """The length of the image of the leading singular vector, in a matrix of one element."""
    wide = matrices if matrices.size(-2) <= matrices.size(-1) else matrices.mT
    leading = eigh(wide.detach() @ wide.detach().mT).eigenvectors[..., -1:]
    matrix = wide._node

    def refuse(gradients: list[Node | None]) -> list[Node | None]:
        raise GradientError("the matrix norm of order 2 has first-order gradients only")

    def backward(gradients: list[Node | None]) -> Sequence[Node | None]:
        """The vector's own turning counts only from the second order on."""
        return call("singular vector", [matrix], [matrix.full_like(0)], refuse)

    (vector,) = call("singular vector", [matrix], [leading._node], backward)
    return vector_norm(Tensor._of(vector).mT @ wide, 2, -1, keepdim=True)


def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    if len(dims := axes(dim, A.ndim)) != 2:
        raise ShapeError(f"a matrix norm is over two dimensions, but got {dim}")
    if ord == "fro":
        return vector_norm(A, 2, dims, keepdim, dtype=dtype)
    if isinstance(ord, str) or ord not in (1, -1, 2, math.inf, -math.inf):
        raise ShapeError(f'the matrix norm {ord!r} is not supported; use "fro", 2, ±1 or ±inf')
    if ord == 2:
        largest = _spectral_norm(A.movedim(dims, (-2, -1)).double())
        result = largest.to(dtype or A.dtype).movedim((-2, -1), dims)
    else:
        summed, compared = dims if abs(ord) == 1 else dims[::-1]
        sums = vector_norm(A, 1, summed, keepdim=True, dtype=dtype)
        result = (sums.amax if ord > 0 else sums.amin)(compared, keepdim=True)
    return result if keepdim else result.squeeze(dims)


@numpy_spellings
def norm(
    A: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    dims = axes(dim, A.ndim)
    if ord is None or (len(dims) == 1 and not isinstance(ord, str)):
        return vector_norm(A, 2 if ord is None else ord, dim, keepdim, dtype=dtype)
    return matrix_norm(A, ord, dims, keepdim, dtype=dtype)
