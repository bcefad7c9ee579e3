"""Linear algebra: norms, and the eigenvectors of small symmetric matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from engine.autograd import no_grad
from engine.base.dtypes import DType, float32, float64
from engine.base.errors import GradientError, ShapeError
from engine.frontend.jit import jit
from engine.frontend.ops.creation import arange, eye
from engine.frontend.ops.joining import cat
from engine.frontend.ops.operands import Dims, axes, numpy_spellings
from engine.frontend.ops.products import matmul
from engine.frontend.ops.statistics import vector_norm
from engine.frontend.tensor import Tensor
from engine.graph.node import Node
from engine.graph.primitives import call

__all__ = ["cross", "eigh", "eigvalsh", "matmul", "matrix_norm", "norm", "vecdot", "vector_norm"]

_SPARE_SWEEPS = 8  # Jacobi's method needs about log2(n) sweeps, and then converges quadratically


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    return (x * y).sum(dim)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    if input.ndim != other.ndim or input.size(dim) != 3 or other.size(dim) != 3:
        shapes = f"{list(input.shape)} and {list(other.shape)}"
        raise ShapeError(f"cross needs a size of 3 at dimension {dim}, but got {shapes}")
    return input.roll(-1, dim) * other.roll(1, dim) - input.roll(1, dim) * other.roll(-1, dim)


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


def _next_pairing(x: Tensor, dim: int) -> Tensor:
    """A round-robin tournament's step: all move one seat on, but the first of an even number."""
    size = x.size(dim)
    if size % 2:
        return x.roll(1, dim)
    return cat([x.narrow(dim, 0, 1), x.narrow(dim, 1, size - 1).roll(1, dim)], dim)


@jit(pure=True)
def _jacobi_round(matrix: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate each index i with n - 1 - i, all at once, so that the element they share is zero."""
    size = matrix.size(-1)
    side = (size - 1 - 2 * arange(size, device=matrix.device)).sign()  # 0 for one with no partner
    diagonal = matrix.diagonal(0, -2, -1)
    shared = matrix.flip(-1).diagonal(0, -2, -1)
    shared = (shared + shared.flip(-1)) * side
    gap = (diagonal.flip(-1) - diagonal) * side
    root = gap.hypot(shared).copysign(gap.where(gap != 0, 1))  # the smaller of the two angles
    tangent = (shared / (gap + root)).where(shared != 0, 0)
    cosine = (tangent * tangent + 1).rsqrt()
    sine = tangent * cosine

    def rotate_columns(x: Tensor) -> Tensor:
        return _next_pairing(x * cosine.unsqueeze(-2) - x.flip(-1) * sine.unsqueeze(-2), -1)

    return rotate_columns(rotate_columns(matrix).mT), rotate_columns(vectors)


def _diagonalized(matrix: Tensor) -> Eigen:
    size = matrix.size(-1)
    vectors = eye(size, dtype=float64, device=matrix.device).expand(matrix.shape)
    sweeps = size.bit_length() + _SPARE_SWEEPS if matrix.numel() else 0
    for _ in range(sweeps * (size if size % 2 else size - 1)):
        matrix, vectors = _jacobi_round(matrix, vectors)
    values, order = matrix.diagonal(0, -2, -1).sort()
    return Eigen(values, vectors.take_along_dim(order.unsqueeze(-2), -1))


def _eigh_gradient(eigen: Eigen, of_values: Node | None, of_vectors: Node | None) -> Node:
    values, vectors = eigen
    inner = vectors.new_zeros(vectors.shape)
    if of_vectors is not None:
        turned = vectors.mT @ Tensor._of(of_vectors)
        gaps = values.unsqueeze(-2) - values.unsqueeze(-1)
        gaps = gaps + eye(values.size(-1), dtype=float64, device=values.device)
        inner = (turned - turned.mT) / (gaps * 2)
    if of_values is not None:
        inner = inner + Tensor._of(of_values).diag_embed()
    return (vectors @ inner @ vectors.mT)._node


def _tracked(matrix: Node, plain: list[Node]) -> list[Node]:
    """The decomposition with its gradient, which is built on a tracked one and so has its own."""

    def backward(gradients: list[Node | None]) -> list[Node | None]:
        return [_eigh_gradient(Eigen(*map(Tensor._of, _tracked(matrix, plain))), *gradients)]

    return call("eigh", [matrix], plain, backward)


def eigh(A: Tensor, UPLO: str = "L") -> Eigen:
    """Eigenvalues in rising order, and eigenvectors as columns, by Jacobi's method in float64.

    It replays one small plan about 12 n times, so it suits matrices of up to a few hundred rows.
    """
    if A.ndim < 2 or A.size(-1) != A.size(-2) or A.dtype not in (float32, float64):
        raise ShapeError(
            f"eigh takes square matrices of float32 or float64, not {A.dtype} {list(A.shape)}"
        )
    if UPLO not in ("L", "U"):
        raise ShapeError(f'UPLO is {UPLO!r}; use "L" or "U" for the triangle to read')
    wide = A.double()
    with no_grad():
        lower = wide if UPLO == "L" else wide.mT
        plain = [part._node for part in _diagonalized(lower.tril() + lower.tril(-1).mT)]
    results = _tracked(wide._node, plain)
    return Eigen(*(Tensor._of(node.cast(A.dtype)) for node in results))


def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    return eigh(A, UPLO).eigenvalues
