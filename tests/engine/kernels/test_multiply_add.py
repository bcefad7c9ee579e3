"""Products by multiply-adds against PyTorch, in each of their tilings."""

import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import engine
from engine.base.dtypes import float32, float64, int32
from engine.base.opcodes import Op
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.kernels.gemm import multiply_add
from engine.kernels.gemm.multiply_add import TILES
from engine.kernels.gemm.problem import arrange
from engine.kernels.gemm.template import Product
from engine.targets import registry
from tests.engine.baselines import TARGETS, binary_of
from tests.engine.ir.launching import launch

TOLERANCES = {"float32": 1e-4, "float64": 1e-11, "bfloat16": 2e-2, "float16": 2e-3}


def matrix_product(rows, columns, depth, left="mk", right="kn", dtype=float32):
    sizes = {"m": rows, "n": columns, "k": depth}

    def operand(labels):
        return Node(Op.INPUT, (), 0, tuple(sizes[x] for x in labels), dtype, "cpu"), tuple(labels)

    return Product(*operand(left), *operand(right), sizes, (), ("m",), ("n",), ("k",))


def kernel_of(template, product, target):
    k = Builder(target, int32)
    left, right, result = (k.buffer(product.dtype) for _ in range(3))

    def epilogue(row, column, sums, aligned):
        k.store(result, row * product.size(product.columns) + column, sums, aligned)

    template.emit(k, [left, right], epilogue)
    return k


@pytest.mark.parametrize("number", range(len(TILES)))
def test_each_tile_with_ragged_edges(opencl, number):
    rows, columns, splits = *TILES[number][:2], 1 + number % 2
    left, right = [("mk", "kn"), ("km", "nk"), ("mk", "nk"), ("km", "kn")][number % 4]
    excess = (4, 2, 1)[number % 3]  # which decides the width of the loads
    product = matrix_product(rows + excess, columns + excess, 64 + excess, left, right)
    target = registry.get(opencl).target
    every = multiply_add.candidates(arrange(product, 1), target)
    deepest = next(x for x in every if (x.tiling.rows, x.tiling.columns) == (rows, columns))
    template = deepest.retiled(splits=splits)
    random = np.random.default_rng(number)
    arrays = [random.integers(-9, 9, node.shape).astype("float32") for node in template.operands]
    expected = np.einsum(f"{left},{right}->mn", *arrays)
    k = kernel_of(template, product, target)
    (parts,) = launch(opencl, k, arrays, [(splits * expected.size, float32)])
    np.testing.assert_array_equal(parts.reshape(splits, *expected.shape).sum(0), expected)


def assert_agrees(opencl, function, shapes, dtype="float32", gradients=False):
    """The template computes `function(library, *operands)`, with PyTorch's result."""
    random = np.random.default_rng(0)
    arrays = [random.integers(-16, 16, shape) / 16 for shape in shapes]  # exact in every dtype

    def results(library, **options):
        operands = [library.tensor(x, requires_grad=gradients, **options) for x in arrays]
        result = function(library, *operands)
        if gradients:
            result.square().sum().backward()
        found = [result.detach(), *(x.grad for x in operands if gradients)]
        return [x.cpu().double().numpy() for x in found]

    with engine.profile(timed=True) as profile:
        ours = results(engine, dtype=getattr(engine, dtype), device=opencl)
    assert any(record.name.startswith("fma") for record in profile.records)
    for actual, expected in zip(ours, results(torch, dtype=torch.float64), strict=True):
        assert abs(actual - expected).max() <= TOLERANCES[dtype] * abs(expected).max()


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_each_dtype_with_an_epilogue(opencl, dtype):
    def layer(library, x, weight, bias):
        return library.nn.functional.linear(x, weight, bias).relu()

    assert_agrees(opencl, layer, [(50, 72), (36, 72), (36,)], dtype)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bthd,bshd->bhts", [(2, 21, 3, 16), (2, 19, 3, 16)]),
        ("mkb,knb->mnb", [(20, 33, 3), (33, 24, 3)]),
        ("aibj,jcid->abcd", [(9, 6, 7, 4), (4, 3, 6, 10)]),
        ("km,kn->mn", [(5003, 20), (5003, 16)]),
    ],
)
def test_batches_orders_and_a_split_depth(opencl, equation, shapes):
    assert_agrees(opencl, lambda library, a, b: library.einsum(equation, a, b), shapes)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(3, 8, 9, 7), (12, 8, 3, 3)], {"padding": 1}),
        ([(2, 10, 13, 14), (14, 5, 3, 2)], {"stride": (2, 1), "dilation": (1, 2), "groups": 2}),
        ([(4, 1, 200), (16, 1, 17)], {"padding": 5, "stride": 2}),
    ],
)
def test_convolutions_and_their_gradients(opencl, shapes, options):
    def convolve(library, x, weight):
        return getattr(library.nn.functional, f"conv{x.ndim - 2}d")(x, weight, **options)

    assert_agrees(opencl, convolve, shapes, gradients=True)


def test_padding_of_the_depth_spreads_no_nan(opencl):
    x = np.ones((40, 37), np.float32)
    x[0, 0], x[39, 36] = np.nan, np.inf
    ours = engine.tensor(x, device=opencl)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal((ours @ ours.t()).cpu().numpy(), (x[:, None] * x).sum(2))


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize(("threads", "shared"), [(64, 1 << 14), (128, 1 << 15), (256, 1 << 15)])
def test_the_choice_keeps_to_the_targets_limits(dtype, threads, shared):
    target = replace(TARGETS["opencl"], cores=16, max_threads=threads, shared_bytes=shared)
    product = matrix_product(2048, 2048, 2048, dtype=dtype)
    kernel = kernel_of(multiply_add.ranked(product, target)[0], product, target).kernel
    assert kernel.threads <= threads and kernel.shared_bytes <= shared
    assert multiply_add.ranked(product, replace(target, max_threads=16)) == []


def test_only_deep_products_with_few_tiles_are_split():
    assert multiply_add.ranked(matrix_product(4096, 4096, 4096), TARGETS["sm_90"])[0].splits == 1
    assert multiply_add.ranked(matrix_product(64, 64, 1 << 20), TARGETS["sm_90"])[0].splits >= 100


@pytest.mark.parametrize(
    "product",
    [
        matrix_product(4096, 2, 4096),
        matrix_product(8, 8, 8),
    ],
)
def test_thin_and_tiny_products_are_declined(product):
    assert multiply_add.ranked(product, TARGETS["sm_90"]) == []


@pytest.mark.parametrize(
    "product",
    [
        matrix_product(4096, 4096, 4096),
        matrix_product(4095, 4095, 4095, right="nk"),
        matrix_product(4096, 4096, 4096, dtype=float64),
    ],
)
def test_no_register_spills_on_nvidia(product, tmp_path):
    ptxas = Path(pytest.importorskip("nvidia.cuda_nvcc").__path__[0], "bin", "ptxas")
    target, ptx = TARGETS["sm_90"], tmp_path / "kernel.ptx"
    ptx.write_bytes(
        binary_of("cuda", kernel_of(multiply_add.ranked(product, target)[0], product, target))
    )
    command = [ptxas, "-v", f"-arch={target.processor}", "-o", tmp_path / "kernel.cubin", ptx]
    assert " 0 bytes spill stores" in subprocess.run(command, capture_output=True, text=True).stderr
