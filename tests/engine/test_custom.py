"""Custom kernels give PyTorch's values on each device, and misuse points at the user's line."""

import runpy
from pathlib import Path

import pytest
import torch

import engine
from engine.targets.cpu.printer import CpuPrinter
from tests.engine.oracle import Case, agree, agree_all, sample

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "rms_norm.py"
rms_norm = runpy.run_path(str(EXAMPLE))["rms_norm"]


def either(ours, theirs):
    return lambda lib, *inputs: (ours if lib is engine else theirs)(*inputs)


NORM = either(rms_norm, lambda x, w: torch.nn.functional.rms_norm(x, w.shape, w, 1e-6))


def check_example(device, rng, jit):
    shapes = [(5, 1, torch.float32), (37, 203, torch.float32), (9, 2048, torch.bfloat16)]
    cases = [
        Case(NORM, (sample(rng, (rows, width), dtype), sample(rng, (width,), dtype)))
        for rows, width, dtype in shapes
    ]
    agree_all(device, cases[1:], jit)
    agree(device, NORM, *cases[0].inputs, order=0, jit=jit)


@pytest.mark.parametrize("jit", [False, True])
def test_the_example(device, rng, jit):
    check_example(device, rng, jit)


def test_the_example_on_opencl(opencl, rng):
    check_example(opencl, rng, jit=True)


def test_the_example_is_one_kernel_and_reads_views(device, rng):
    agree(
        device,
        lambda lib, x, w: NORM(lib, x.T * 2, w[::2]),
        *(sample(rng, s) for s in [(6, 4), (12,)]),
    )
    x, weight = (
        engine.ones(8, 64, device=device).realize(),
        engine.ones(64, device=device).realize(),
    )
    with engine.profile(timed=True) as profile:
        rms_norm(x, weight, eps=0.5).realize()
    assert [record.name for record in profile.records] == ["rms_norm"]
    assert rms_norm(x[:0], weight).shape == (0, 64)


@engine.kernel
def blur(k, x, taps):
    y = k.output(x.shape, x.dtype)
    row, column = k.program(*x.shape)
    total = k.variable(0.0)
    for tap in k.range(taps.shape[0]):
        total.value += x.load(row, column + tap - 1, fill=0) * taps[tap]
    y[row, column] = k.where(total.value > 0, total.value.tanh(), 0)
    return y


@engine.kernel
def pick(k, table, rows):
    """Rows of a table, transposed, with the largest element and the positive count of each."""
    (count,), width = rows.shape, table.shape[1]
    picked = k.output((width, count), table.dtype)
    peaks, positives = k.output((count,), table.dtype), k.output((count,), engine.int64)
    n = k.program(count)
    for column in k.across(width):
        picked[column, n] = table[rows[n], column]
    peaks[n] = k.max(width, lambda column: table[rows[n], column])
    positives[n] = k.sum(width, lambda column: table[rows[n], column] > 0) + (rows[n] - 7) // 2 % 5
    return picked, peaks, positives


@engine.kernel
def overwrite(k, x):
    y = k.output((4, 256), engine.float64)
    i = k.program(4)
    for j in k.across(256):
        y[i, j] = (i * 256 + j) * 1103515245 % 1000003
    y[i, 255] = x[i] % 3 + x[i] // 2**40
    return y


def check_language(device, rng):
    x = torch.tensor([1e10, -5, 7, 1])
    expected = (torch.arange(1024) * 1103515245 % 1000003).reshape(4, 256).double()
    expected[:, 255] = x % 3 + x // 2**40
    assert overwrite(engine.tensor(x.numpy(), device=device)).tolist() == expected.tolist()

    def plain_blur(x, taps):
        return torch.conv1d(x[:, None], taps[None, None], padding=1)[:, 0].relu().tanh()

    def plain_pick(table, rows):
        chosen = table[rows]
        return chosen.T, chosen.amax(1), (chosen > 0).sum(1) + (rows - 7) // 2 % 5

    rows = sample(rng, (11,), torch.int64, 0, 5)
    cases = [
        Case(either(blur, plain_blur), (sample(rng, (7, 48)), sample(rng, (3,))), order=0),
        Case(either(pick, plain_pick), (sample(rng, (6, 45)), rows), order=0),
    ]
    agree_all(device, cases)
    table = engine.ones(6, 45, device=device)
    with pytest.raises(IndexError, match=r"9 is out of range .* size 6"):
        pick(table, engine.full((11,), 9, device=device))[1].tolist()


def test_loops_variables_gathers_and_several_outputs(device, rng):
    check_language(device, rng)


def test_the_language_on_opencl(opencl, rng):
    check_language(opencl, rng)


def test_a_changed_enclosing_value_builds_again():
    @engine.kernel
    def scale(k, x):
        y, i = k.output(x.shape, x.dtype), k.program(*x.shape)
        y[i] = x[i] * factor
        return y

    for factor in (1, 4):
        assert scale(engine.ones(1)).item() == factor


def test_a_missing_or_misshapen_gradient_is_named():
    x = engine.ones(2, 4, requires_grad=True)
    with pytest.raises(engine.GradientError, match=r"@blur\.gradient"):
        blur(x, engine.ones(3)).sum().backward()
    wrong = engine.kernel(blur.__wrapped__)
    wrong.gradient(lambda gradient, x, taps: (gradient[0], None))
    with pytest.raises(engine.GradientError, match=r"\[\[2, 4\], \[3\]\]"):
        wrong(x, engine.ones(3)).sum().backward()


def leak(k, x, y, i):
    inner = [x[column] for column in k.across(8)]
    return inner[0] + 1


def carry(k, x, y, i):
    total = 0.0
    for column in k.range(8):
        total += x[column]
        y[i] = total


def truncate(k, x, y, i):
    k.variable(0).value = x[i]


def share(k, x, y, i):
    total = k.variable(0.0)
    for column in k.across(8):
        total.value += x[column]


@pytest.mark.parametrize(
    ("misuse", "line", "remedy"),
    [
        (lambda k, x, y, i: 1 if x[i] > 0 else 2, "1 if x[i]", "k.where"),
        (lambda k, x, y, i: x[i + 1], "x[i + 1]", "fill=0"),
        (lambda k, x, y, i: x[i, i], "x[i, i]", "takes 1 indices"),
        (lambda k, x, y, i: x[i / 2], "x[i / 2]", "one integer"),
        (lambda k, x, y, i: x[i] + x, "x[i] + x", "index them"),
        (lambda k, x, y, i: y[i], "y[i]", "cannot be read"),
        (lambda k, x, y, i: range(i), "range(i)", "k.range"),
        (lambda k, x, y, i: x[i].cosh(), "cosh", "cosh"),
        (lambda k, x, y, i: k.sum(2, lambda a: k.sum(2, x.load)), "k.sum", "do not nest"),
        (leak, "inner[0] + 1", "loop that has ended"),
        (carry, "in k.range(8)", "assigns to `total`"),
        (truncate, "k.variable(0)", "fraction"),
        (share, "total.value +=", "k.sum"),
        (lambda k, x, y, i: next(k.across(8)), "in faulty", "left early"),
        (lambda k, x, y, i: None, "in faulty", "never writes"),
    ],
)
def test_misuse_points_at_the_line(misuse, line, remedy):
    @engine.kernel
    def faulty(k, x):
        y = k.output(x.shape, x.dtype)
        misuse(k, x, y, k.program(8))
        return y

    with pytest.raises(engine.CompileError) as caught:
        faulty(engine.ones(8))
    place, _, message = str(caught.value).rpartition("`: " if "`: " in str(caught.value) else ": ")
    assert place.startswith(f"{__file__}:")
    assert line in place
    assert remedy in message


def test_a_kernel_that_fails_to_build_points_at_its_definition(monkeypatch):
    monkeypatch.setattr(CpuPrinter, "module", lambda self: "no such code")
    with pytest.raises(engine.CompileError, match=r"test_custom\.py:\d+, in blur: LLVM rejected"):
        blur(engine.ones(3, 5), engine.ones(3))
