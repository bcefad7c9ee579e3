"""Custom kernels over tiles give PyTorch's values on every kind of target, from one source."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import engine
from engine.ir.program import Kind
from tests.engine.emulation import device as emulated
from tests.engine.emulation.fixtures import CARDS, card, install  # noqa: F401
from tests.engine.oracle import sample, to_engine, to_torch

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


OLDER = [pytest.param(name, marks=pytest.mark.exhaustive) for name in ("sm_75", "sm_89")]


@pytest.fixture(params=["cpu", "opencl:0", "vulkan:0", "cuda:0", "sm_80", "sm_90", *OLDER])
def place(request, monkeypatch, tmp_path):
    if request.param in CARDS:
        install(monkeypatch, tmp_path / "cache")
    elif request.param not in engine.devices():
        pytest.skip(f"there is no {request.param}")
    return CARDS.get(request.param, request.param)


def whole_numbers(rng, shape, dtype):
    """Their sums are exact."""
    return torch.tensor(rng.integers(-2, 3, shape)).to(dtype)


def has_matrix_units(place, dtype):
    return dtype is torch.float16 or (place != CARDS["sm_75"] and dtype.itemsize <= 2)


def assembly():
    def texts(body):
        for each in body:
            yield each.detail[0] if each.op is Kind.ASSEMBLY else ""
            yield from (text for inner in each.bodies for text in texts(inner))

    return " ".join(text for kernel in emulated.kernels.values() for text in texts(kernel.body))


@pytest.mark.parametrize(
    ("sizes", "tile", "dtype"),
    [
        ((130, 264, 328), (), torch.bfloat16),
        ((70, 37, 45), (96, 48, 16), torch.float16),
        ((40, 36, 52), (32, 32, 16), torch.float32),
    ],
)
def test_the_example_product(place, rng, sizes, tile, dtype):
    rows, columns, depth = sizes
    a, b = whole_numbers(rng, (rows, depth), dtype), whole_numbers(rng, (depth, columns), dtype)
    found = example("matmul")(to_engine(a, place), to_engine(b, place), *tile)
    assert torch.equal(to_torch(found), (a.float() @ b.float()).to(dtype))
    if place.startswith("emulated") and has_matrix_units(place, dtype):
        is_grouped = place == CARDS["sm_90"] and not tile
        assert ("wgmma.mma_async" if is_grouped else "mma.sync") in assembly()


@pytest.mark.parametrize(("causal", "features"), [(True, 64), (False, 40)])
def test_the_example_attention(place, rng, causal, features):
    shapes = [(1, 2, length, features) for length in (140, 100, 100)]
    operands = [sample(rng, shape, torch.bfloat16, -2, 2) for shape in shapes]
    found = example("flash_attention")(*(to_engine(x, place) for x in operands), causal=causal)
    exact = (x.double() for x in operands)
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=causal)
    assert (to_torch(found) - expected).abs().max() < 0.02


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float64])
def test_transposed_and_computed_operands(place, rng, dtype):
    shape = (32, 32) if dtype is torch.float64 else (64, 64)

    @engine.kernel
    def products(k, a, b):
        y = k.output((3, *shape), engine.float64)
        k.program(1)
        left, right = a.tile((0, 0), shape), b.tile((0, 0), shape)
        y.store((0, 0, 0), k.dot(left.T, right.T))
        y.store((1, 0, 0), k.dot(left + right, right))
        y.store((2, 0, 0), k.dot(left, (left * right).T))
        return y

    a, b = (whole_numbers(rng, shape, dtype) for _ in range(2))
    found = to_torch(products(to_engine(a, place), to_engine(b, place)))
    a, b = a.double(), b.double()
    assert torch.equal(found, torch.stack([a.T @ b.T, (a + b) @ b, a @ (a * b).T]))
    assert not place.startswith("emulated") or ("mma" in assembly()) == has_matrix_units(
        place, dtype
    )


def test_vectors_reductions_and_corners_from_a_tensor(place, rng):
    @engine.kernel
    def windows(k, x, bias, starts):
        least, means = k.output((2, 32, 1), x.dtype), k.output((2, 48), x.dtype)
        sums = k.output((2,), x.dtype)
        n = k.program(2)
        tile = x.tile((starts[n], starts[n]), (32, 48)) + bias.tile((0,), (1, 48))
        least.store((n, 0, 0), tile.min())
        means.store((n, 0), (tile.T.sum() / 32).T)
        sums[n] = k.sum(40, lambda column: x[n, column])
        return least, means, sums

    x, bias = sample(rng, (30, 40), torch.float32), sample(rng, (45,), torch.float32)
    starts, pad = torch.tensor([-3, 5]), torch.nn.functional.pad
    found = windows(*(to_engine(each, place) for each in (x, bias, starts)))
    wide = pad(x, (3, 20, 3, 20))
    tiles = torch.stack([wide[n : n + 32, n : n + 48] for n in starts + 3]) + pad(bias, (0, 3))
    expected = tiles.amin(2, keepdim=True), tiles.mean(1), x[:2].sum(1)
    torch.testing.assert_close(tuple(map(to_torch, found)), expected)


@pytest.mark.parametrize("reads", ["never", "before", "after"])
def test_a_loop_of_any_length_that_also_reads_its_sums(place, rng, reads):
    @engine.kernel
    def running(k, x, counts):
        y = k.output((3, 64, 64), engine.float32)
        n = k.program(3)
        total, seen = (k.variable(k.full((64, 64), 0.0)) for _ in range(2))
        for _, (part,) in k.pipeline(counts[n], lambda step: [x.tile((0, step * 32), (64, 32))]):
            if reads == "before":
                seen.value += total.value
            k.dot(part, part.T, into=total)
            if reads == "after":
                seen.value += total.value
        y.store((n, 0, 0), total.value + seen.value)
        return y

    x, counts = whole_numbers(rng, (64, 192), torch.float16), torch.tensor([6, 0, 1])
    totals = [x[:, : 32 * n].float() @ x[:, : 32 * n].float().T for n in range(7)]
    seen = {
        "never": lambda n: [],
        "before": lambda n: totals[:n],
        "after": lambda n: totals[: n + 1],
    }
    expected = torch.stack([totals[n] + sum(seen[reads](n)) for n in counts])
    assert torch.equal(to_torch(running(to_engine(x, place), to_engine(counts, place))), expected)


def test_products_in_a_row_share_their_operands_memory(card, rng):  # noqa: F811
    @engine.kernel
    def unrolled(k, x):
        y = k.output((64, 64), engine.float32)
        k.program(1)
        parts = (x.tile((0, first), (64, 256)) for first in range(0, x.shape[1], 256))
        y.store((0, 0), sum(k.dot(part, part.T) for part in parts))
        return y

    x = whole_numbers(rng, (64, 1024), torch.float16)
    assert torch.equal(to_torch(unrolled(to_engine(x, card))), x.float() @ x.float().T)
    assert "mma" in assembly()


def test_wgmma_keeps_no_operand_in_registers_across_a_loop(rng, monkeypatch, tmp_path):
    """The assembler may overwrite those, which an emulation cannot show."""
    install(monkeypatch, tmp_path / "cache")

    @engine.kernel
    def chained(k, x):
        y = k.output((64, 64), engine.float32)
        k.program(1)
        own, total = -square(x, 64), k.variable(k.full((64, 64), 0.0))
        for _, (part,) in k.pipeline(2, lambda step: [x.tile((step * 64, 0), (64, 64))]):
            k.dot(k.dot(own, part.T).to(x.dtype), part, into=total)
        y.store((0, 0), total.value)
        return y

    x = whole_numbers(rng, (128, 64), torch.float16).float()
    assert torch.equal(to_torch(chained(to_engine(x.half(), CARDS["sm_90"]))), -x[:64] @ x.T @ x)
    lefts = re.findall(r"wgmma.mma_async\S+ \{.*?\}, (.)", assembly())
    assert lefts[:8] == ["$"] * 4 + ["{"] * 4  # descriptors of shared memory, then registers


def test_steps_of_a_run_time_count_are_checked_when_they_run(place, rng):
    @engine.kernel
    def paged(k, pages, table, counts):
        y = k.output((2, 16, 16), engine.float32)
        n, total = k.program(2), k.variable(k.full((16, 16), 0.0))

        def page_of(step):
            return [pages.tile((table[n, step], 0, 0), (16, 16))]

        for _, (page,) in k.pipeline(counts[n], page_of):
            total.value += page
        for _, (page,) in k.pipeline(2 - n, lambda step: [pages.tile((n + step, 0, 0), (16, 16))]):
            total.value -= page
        y.store((n, 0, 0), total.value)
        return y

    x, table = whole_numbers(rng, (2, 16, 16), torch.float32), torch.tensor([[1, 0, 1], [0, 9, 9]])
    operands = to_engine(x, place), to_engine(table, place)
    found = paged(*operands, engine.tensor([3, 1], device=place))
    assert torch.equal(to_torch(found), torch.stack([x[1], x[0] - x[1]]))
    with pytest.raises(IndexError):
        to_torch(paged(*operands, engine.tensor([4, 1], device=place)))


def test_python_numbers_on_either_side_keep_their_precision(place, rng):
    def formulas(x, n):
        return x * 1e-6, 0.3 / x, 100 // n + -100 % n + (1 << n) + (5 & n)

    @engine.kernel
    def mixed(k, x, n):
        y = k.output((4, 16, 16), engine.float32)
        k.program(1)
        for number, tile in enumerate(formulas(square(x), square(n))):
            y.store((number, 0, 0), tile)
        y.store((3, 0, 0), x.tile((1 << 32, 0), (16, 16)))
        return y

    x, n = sample(rng, (16, 16), torch.float16, 1, 99), torch.tensor(rng.integers(1, 9, (16, 16)))
    expected = torch.stack([*(each.half() for each in formulas(x.float(), n)), x * 0]).float()
    assert torch.equal(to_torch(mixed(to_engine(x, place), to_engine(n, place))), expected)


def test_a_long_formula_on_the_largest_tile_fits_a_cpu(rng):
    @engine.kernel
    def counting(k, x):
        y = k.output(x.shape, x.dtype)
        k.program(1)
        y.store((0, 0), sum([square(x, 256)] * 20))
        return y

    x = whole_numbers(rng, (256, 256), torch.float32)
    assert torch.equal(to_torch(counting(to_engine(x, "cpu"))), 20 * x)


def square(x, side=16):
    return x.tile((0, 0), (side, side))


def moving_corner(k, x, y):
    top = k.variable(0)
    for _ in k.pipeline(2, lambda step: [x.tile((top.value, 0), (16, 16))]):
        top.value += 16


def python_corner(k, x, y):
    top = 0
    for _ in k.range(2):
        y.store((top, 0), square(x))
        top += 16


@pytest.mark.parametrize(
    ("misuse", "remedy"),
    [
        (lambda k, x, y: square(x, 20), "multiple of 16"),
        (lambda k, x, y: square(x) + square(x, 32), "do not broadcast"),
        (lambda k, x, y: k.dot(square(x), square(x, 32)), r"\[m, k\] and \[k, n\]"),
        (lambda k, x, y: k.dot(square(x), square(x).to(engine.float16)), "convert one"),
        (lambda k, x, y: k.dot(square(x), square(x), k.variable(square(x, 32))), "`into` must"),
        (lambda k, x, y: k.dot(square(x), square(x), square(x)), "`into` must"),
        (lambda k, x, y: k.dot(x, x), "takes a tile"),
        (lambda k, x, y: y.store((0, 0), k.variable(square(x))), r"\.value"),
        (lambda k, x, y: x[k.row_numbers(16), 0], "not a Tile"),
        (lambda k, x, y: square(x).to(torch.float16), "expected a dtype"),
        (lambda k, x, y: k.pipeline(x[0, 0], lambda step: [square(x)]), "one integer"),
        (lambda k, x, y: k.range(x[0, 0].to(engine.int64)), "k.pipeline"),
        (moving_corner, "steps ahead"),
        (python_corner, "assigns to `top`"),
        (lambda k, x, y: y.__setitem__((0, 0), square(x)), "y.store"),
        (lambda k, x, y: square(y), "cannot be read"),
        (lambda k, x, y: list(k.pipeline(2, lambda step: [square(x) * 2])), "must return"),
        (lambda k, x, y: k.sum(2, lambda n: square(x)), "whole program"),
    ],
)
def test_misuse_is_explained(misuse, remedy):
    @engine.kernel
    def faulty(k, x):
        y = k.output(x.shape, x.dtype)
        k.program(1)
        misuse(k, x, y)
        return y

    with pytest.raises(engine.CompileError, match=rf"test_custom_tiles\.py:\d+.*{remedy}"):
        faulty(engine.ones(32, 32))
