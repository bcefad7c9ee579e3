"""The eigenvectors of small symmetric matrices."""

from __future__ import annotations

from typing import NamedTuple

from engine.autograd import no_grad
from engine.base.dtypes import float32, float64
from engine.base.errors import ShapeError
from engine.frontend.jit import jit
from engine.frontend.ops.creation import arange, eye
from engine.frontend.ops.joining import cat
from engine.frontend.tensor import Tensor
from engine.graph.node import Node
from engine.graph.primitives import call

_SPARE_SWEEPS = 8  # Jacobi's method needs about log2(n) sweeps, and then converges quadratically


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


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
