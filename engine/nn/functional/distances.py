"""How far apart two batches of vectors are."""

from __future__ import annotations

from engine.base.errors import ShapeError
from engine.frontend.ops.places import triu_indices
from engine.frontend.ops.shape import broadcast_tensors
from engine.frontend.tensor import Tensor
from engine.nn.functional.norms import normalize


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    first, second = (normalize(x, dim=dim, eps=eps) for x in broadcast_tensors(x1, x2))
    return (first * second).sum(dim)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return (x1 - x2 + eps).norm(p, -1, keepdim)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    if input.ndim != 2:
        raise ShapeError(f"pdist expects [rows, features], but got {list(input.shape)}")
    first, second = triu_indices(len(input), len(input), 1, device=input.device)
    return (input[first] - input[second]).norm(p, -1)
