"""Norms and symmetric eigenproblems, against PyTorch."""

import math

import numpy as np
import pytest
import torch

import engine
from tests.engine.oracle import agree, sample


def test_norms(device, rng):
    def function(lib, x):
        linalg = lib.linalg
        vectors = linalg.norm(x), linalg.norm(x, 1, -1), linalg.vector_norm(x, 3, (0, 2), True)
        matrices = [linalg.matrix_norm(x, order) for order in ("fro", 1, -math.inf)]
        return vectors, matrices, linalg.norm(x, 2, (2, 0), keepdim=True)

    agree(device, function, sample(rng, (3, 4, 5)))


def test_cross_and_vecdot(device, rng):
    def function(lib, a, b):
        return lib.linalg.cross(a, b), lib.linalg.vecdot(a, b)

    agree(device, function, sample(rng, (4, 3)), sample(rng, (1, 3)))


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (12, 12), (2, 5, 5), (0, 0)], ids=str)
def test_eigh(shape, device, rng):
    def function(lib, x):
        values, vectors = lib.linalg.eigh(x)
        return values, vectors * vectors[..., :1, :], lib.linalg.eigvalsh(x, "U")  # signs cancel

    agree(device, function, sample(rng, shape, torch.float64), order=0, tolerance=1e-9)


def test_eigh_has_two_orders_of_gradients(device, rng):
    def function(lib, x):
        values, vectors = lib.linalg.eigh(x + x.T)
        return values, vectors * vectors[:1]

    agree(device, function, sample(rng, (5, 5), torch.float64), order=2, tolerance=1e-8)


def test_eigh_of_repeated_and_widely_spread_eigenvalues(device, rng):
    basis = np.linalg.qr(rng.normal(size=(12, 12)))[0]
    for spectrum in (np.logspace(-9, 2, 12), np.repeat([-1.0, 0.0, 1.0], 4), np.zeros(12)):
        matrix = basis * spectrum @ basis.T
        values, vectors = map(np.asarray, engine.linalg.eigh(engine.tensor(matrix, device=device)))
        np.testing.assert_allclose(values, spectrum, atol=1e-12)
        np.testing.assert_allclose(vectors * values @ vectors.T, matrix, atol=1e-12)
        np.testing.assert_allclose(vectors @ vectors.T, np.eye(12), atol=1e-12)


@pytest.mark.usefixtures("cold")
def test_eigh_compiles_few_kernels(device, rng):
    matrix = engine.tensor(rng.normal(size=(6, 6)), dtype=engine.float32, device=device)
    with engine.profile() as profile:
        engine.realize(*engine.linalg.eigh(matrix))
    assert profile.compiled < 20


def test_eigh_needs_square_matrices():
    with pytest.raises(engine.ShapeError, match="square matrices"):
        engine.linalg.eigh(engine.ones(2, 3))
