"""The emulator on general kernels, and on instructions and mistakes that no template has."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import engine
from engine.base.dtypes import bool_, int32, named
from engine.ir.builder import Builder
from engine.runtime.plan import Launch
from tests.engine.emulation.device import TARGETS
from tests.engine.emulation.fixtures import card  # noqa: F401
from tests.engine.emulation.interpreter import Program
from tests.engine.emulation.memory import Fault
from tests.engine.oracle import agree, sample

# ruff: noqa: F811 (tests take the imported fixture by its name)

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "rms_norm.py"


def run(write, *arrays, threads=32):
    """One block on sm_80. `write` takes the builder, the thread's number and the buffers."""
    k = Builder(TARGETS[0], int32)
    write(k, k.thread(), *(k.buffer(named(x.dtype.name)) for x in arrays))
    launch = Launch("test", 0, 1, threads, k.kernel.shared_bytes, (), (), (), 0, 0)
    Program(k.kernel, k.target).run(launch, [x.reshape(-1).view(np.uint8) for x in arrays])


@pytest.mark.parametrize(
    "function",
    [
        lambda lib, x: x.softmax(-1) + x.sin() * x.erf(),
        lambda lib, x: x.cumsum(1) + x.sort(1)[0],
        lambda lib, x: x @ x.T,
        lambda lib, x: (x * 9).long().div(-4, rounding_mode="trunc") + (x * 9).int() % 5,
    ],
    ids=["floats", "ordered", "product", "integers"],
)
def test_general_kernels(card, rng, function):
    agree(card, function, sample(rng, (9, 37)), order=0)


def test_a_custom_kernel(card, rng):
    rms_norm = runpy.run_path(str(EXAMPLE))["rms_norm"]
    x, weight = sample(rng, (5, 203)), sample(rng, (203,))
    with engine.profile(timed=True) as profile:
        ours = rms_norm(*(engine.tensor(t.numpy(), device=card) for t in (x, weight))).cpu().numpy()
    assert "rms_norm" in [record.name for record in profile.records]
    expected = torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)
    torch.testing.assert_close(torch.tensor(ours), expected)


def test_the_cards_are_gone_without_the_fixture():
    assert not [name for name in engine.devices() if name.startswith("emulated")]


def test_a_product_of_bytes(rng):
    def write(k, lane, a, b, d):
        a, b, word = a.viewed_as(int32), b.viewed_as(int32), lane // 4 * 8 + lane % 4
        left = [k.load(a, word + offset) for offset in (0, 64, 4, 68)]
        right = [k.load(b, word + offset) for offset in (0, 4)]
        text = "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        text += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $10, $10, $10};"
        sums = k.assembly(text, [*left, *right, 7], [int32] * 4)
        for offset, total in zip((0, 1, 64, 65), sums, strict=True):
            k.store(d, 2 * lane + offset, total)

    a, b = (rng.integers(-128, 128, (rows, 32), np.int8) for rows in (16, 8))
    run(write, a, b, d := np.zeros((16, 8), np.int32))
    np.testing.assert_array_equal(d, a.astype(np.int32) @ b.T + 7)


@pytest.mark.parametrize("words", [1, 2, 4])
def test_a_short_copy_lands_at_its_wait_and_fills_up_with_zeros(words):
    def write(k, lane, source, result):
        shared, offset = k.shared(int32, 32 * words), lane * words
        k.store(shared, offset, k.const(5, int32, words))
        places = [k.address(array) + 4 * offset for array in (shared, source)]
        k.assembly(f"cp.async.ca.shared.global [$0], [$1], {4 * words}, $2;", [*places, 4])
        k.assembly("cp.async.commit_group;")
        for turn, pending in enumerate((1, 0)):
            k.assembly(f"cp.async.wait_group {pending};")
            k.store(result, turn * 32 * words + offset, k.load(shared, offset, words))

    source = np.arange(32 * words, dtype=np.int32).reshape(32, words)
    run(write, source, result := np.zeros((2, 32, words), np.int32))
    assert (result[0] == -1).all()
    np.testing.assert_array_equal(result[1], source * (np.arange(words) == 0))


def half_meet(k, thread, array):
    with k.when(thread < 32):
        k.barrier()


def odd_lanes_exchange(k, thread, array):
    with k.when((thread % 2).eq(1)):
        k.exchange(thread, 1)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda k, thread, x: k.load(x, thread + 1), "4 bytes at 256 .* out of range"),
        (lambda k, thread, x: k.store(x, thread - 1, 0), "4 bytes at -4 .* out of range"),
        (lambda k, thread, x: k.load(x, thread % 8, 2, aligned=2), "not aligned to 8"),
        (lambda k, thread, x: k.load(k.shared(int32, 63), thread), "shared .* out of range"),
        (lambda k, thread, x: k.assembly("trap;"), "unknown PTX"),
        (lambda k, thread, x: k.assembly("elect.sync _|$0, -1;", [], [bool_]), "PTX on sm_80"),
        (half_meet, "deadlock:\nwarp 0 waits for barrier 0, which lacks 32 of 64"),
        (odd_lanes_exchange, "the whole warp must get here"),
    ],
)
def test_mistakes(write, message):
    with pytest.raises(Fault, match=message):
        run(write, np.zeros(64, np.int32), threads=64)
