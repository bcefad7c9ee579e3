"""Whatever the compiler fuses, values and gradients stay PyTorch's."""

import pytest
import torch

from tests.engine.compiler.programs import program
from tests.engine.oracle import agree, sample


def check(device, rng, shapes, jit):
    inputs = [sample(rng, shape, torch.float64, -1, 1) for shape in shapes]
    agree(device, program(int(rng.integers(2**31)), 10), *inputs, tolerance=1e-8, jit=jit)


@pytest.mark.parametrize("number", range(10))
def test_small(device, rng, number):
    shapes = [tuple(rng.choice([1, 2, 3, 6, 8, 17, 24], rng.integers(1, 4))) for _ in range(2)]
    check(device, rng, shapes, jit=number % 2 == 0)


@pytest.mark.parametrize("shape", [(70_001,), (1500, 72), (6, 18_000), (40, 24, 9, 11)], ids=str)
def test_large_enough_for_tasks_and_split_reductions(device, rng, shape):
    check(device, rng, [shape, (7, 5)], jit=False)
