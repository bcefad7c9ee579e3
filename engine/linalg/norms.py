"""Norms of vectors and of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.base.dtypes import DType
from engine.base.errors import GradientError, ShapeError
from engine.frontend.ops.operands import Dims, axes, numpy_spellings, require_floating
from engine.frontend.ops.statistics import vector_norm
from engine.frontend.tensor import Tensor
from engine.graph.node import Node
from engine.graph.primitives import call
from engine.linalg.eigen import eigh

# The norms that sum singular values, and which ones.
_SINGULAR: dict[float | str, slice] = {2: slice(1), -2: slice(-1, None), "nuc": slice(None)}


def svdvals(A: Tensor) -> Tensor:
    """The singular values in falling order, as the lengths of the singular vectors' images."""
    require_floating("svdvals", A.dtype)
    wide = (A if A.size(-2) <= A.size(-1) else A.mT).double()
    vectors = eigh(wide.detach() @ wide.detach().mT).eigenvectors.flip(-1)
    matrix = wide._node

    def refuse(gradients: list[Node | None]) -> list[Node | None]:
        raise GradientError("singular values have first-order gradients only")

    def backward(gradients: list[Node | None]) -> Sequence[Node | None]:
        """The vectors' own turning counts only from the second order on."""
        return call("singular vector", [matrix], [matrix.full_like(0)], refuse)

    (tracked,) = call("singular vector", [matrix], [vectors._node], backward)
    return vector_norm(Tensor._of(tracked).mT @ wide, 2, -1).to(A.dtype)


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
    if ord in _SINGULAR:
        values = svdvals(A.movedim(dims, (-2, -1)).double())[..., None, _SINGULAR[ord]]
        result = values.sum(-1, keepdim=True).to(dtype or A.dtype).movedim((-2, -1), dims)
    elif isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise ShapeError(f'there is no matrix norm {ord!r}; use "fro", "nuc", ±1, ±2 or ±inf')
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
