"""Linear algebra: norms, products, linear systems, and the eigenvectors of symmetric matrices."""

from typing import TYPE_CHECKING

from engine.frontend import absent
from engine.frontend.ops.products import matmul
from engine.frontend.ops.statistics import vector_norm
from engine.linalg.eigen import eigh, eigvalsh
from engine.linalg.norms import matrix_norm, norm, svdvals
from engine.linalg.products import cross, diagonal, matrix_power, multi_dot, vander, vecdot
from engine.linalg.systems import (
    cholesky,
    cholesky_ex,
    det,
    inv,
    slogdet,
    solve,
    solve_triangular,
    tensorinv,
    tensorsolve,
)

__all__ = [
    "cholesky",
    "cholesky_ex",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "multi_dot",
    "norm",
    "slogdet",
    "solve",
    "solve_triangular",
    "svdvals",
    "tensorinv",
    "tensorsolve",
    "vander",
    "vecdot",
    "vector_norm",
]

if not TYPE_CHECKING:
    __getattr__ = absent.explainer(__name__)
