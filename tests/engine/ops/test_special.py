"""Special functions to float64's digits, and linear systems to their second derivatives."""

import math

import numpy as np
import pytest
import torch

import engine
from tests.engine.oracle import agree, sample, to_engine, to_torch

POINTS = [-40.5, -7.3, -2, -0.5, 0, 1e-9, 0.3, 0.5, 0.99, 1, 2, 2.5, 9.9, 24, 26, 300, math.nan]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["gammaln", "digamma", "erfcx", "log_ndtr", "ndtri", "entr", "i0", "i0e", "i1", "i1e"]
)
def test_special_functions(device, name):
    x = torch.tensor(POINTS, dtype=torch.float64)
    ours = to_torch(getattr(engine.special, name)(to_engine(x, device)))
    expected = getattr(torch.special, name)(x)
    torch.testing.assert_close(ours, expected, rtol=1e-10, atol=1e-13, equal_nan=True)


@pytest.mark.exhaustive
def test_systems_to_the_second_order(device):
    def program(lib, a, b):
        factor = lib.linalg.cholesky(a @ a.mT + lib.eye(3, device=a.device))
        return lib.linalg.solve(a, b), lib.linalg.det(a), lib.linalg.slogdet(a)[1], factor

    rng = np.random.default_rng(0)
    a, b = sample(rng, (2, 3, 3), torch.float64), sample(rng, (3, 2), torch.float64)
    agree(device, program, a, b, order=2, tolerance=1e-8)


@pytest.mark.exhaustive
def test_singular_matrices_are_named():
    assert engine.linalg.det(engine.ones(2, 2)).item() == 0
    with pytest.raises(engine.ShapeError, match="singular"):
        engine.linalg.inv(engine.ones(2, 2)).tolist()
    with pytest.raises(engine.ShapeError, match="not positive-definite"):
        engine.linalg.cholesky(-engine.eye(2)).tolist()


@pytest.mark.exhaustive
@pytest.mark.parametrize("include_self", [True, False])
def test_a_scattered_product_with_zeros(device, include_self):
    def program(lib, base, index, values):
        return base.scatter_reduce(0, index, values, "prod", include_self=include_self)

    base, values = torch.tensor([2.0, 0, 3, 4, 5]), torch.tensor([0.0, 2, 3, 0, 0, 6, 7])
    agree(device, program, base, torch.tensor([0, 0, 1, 2, 2, 3, 3]), values)
