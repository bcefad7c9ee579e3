"""The CPU device: every instruction set, any thread count, the disk cache, and failures."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import engine
import engine.nn.functional as F
from engine.compiler.listing import Listing
from engine.compiler.options import Options
from engine.compiler.plans import plan_for
from engine.runtime.cpu import host
from engine.target import NAMED

CPU_TARGETS = [name for name, target in NAMED.items() if target.kind == "cpu"]

# Prints its count of compiles, then saves a small network's outputs and gradients.
NETWORK = """
import sys, numpy as np, engine, engine.nn.functional as F
rng, results = np.random.default_rng(0), {}
with engine.profile() as profile:
    for dtype in sys.argv[2:]:
        x, w = (engine.tensor(rng.standard_normal(s) / 4, dtype=getattr(engine, dtype),
                              requires_grad=True) for s in [(14, 10, 13, 11), (37, 10, 3, 3)])
        y = F.gelu(F.conv2d(x, w, padding=1)).float().square().sum((0, 2, 3))
        y.sum().backward()
        engine.realize(*(found := [y, x.grad.float(), w.grad.float()]))
        results |= {f"{dtype} {n}": t.detach().numpy() for n, t in enumerate(found)}
print(profile.compiled)
np.savez(sys.argv[1], **results)
"""


def run_network(folder, dtypes=("float32",), **environment):
    command = [sys.executable, "-c", NETWORK, str(folder / "out.npz"), *dtypes]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(done.stdout), dict(np.load(folder / "out.npz"))


def expected_network(dtypes):
    rng, results = np.random.default_rng(0), {}
    for dtype in dtypes:
        x, w = (
            torch.tensor(rng.standard_normal(s) / 4).to(getattr(torch, dtype)).double()
            for s in [(14, 10, 13, 11), (37, 10, 3, 3)]
        )
        y = torch.nn.functional.conv2d(x.requires_grad_(), w.requires_grad_(), padding=1)
        y = torch.nn.functional.gelu(y).square().sum((0, 2, 3))
        y.sum().backward()
        results |= {f"{dtype} {n}": t.detach().numpy() for n, t in enumerate([y, x.grad, w.grad])}
    return results


@pytest.mark.parametrize("name", CPU_TARGETS)
def test_each_instruction_set_compiles(name):
    x, w = (
        engine.zeros(shape, dtype=engine.bfloat16).realize()
        for shape in [(6, 8, 5, 5), (32, 8, 3, 3)]
    )
    plan, _ = plan_for(Listing.of([F.conv2d(x, w).half().softmax(1)._node]), Options(NAMED[name]))
    machine = {"neon": 183}.get(name, 62)  # in an ELF header
    assert {int.from_bytes(binary[18:20], "little") for binary in plan.binaries} == {machine}
    assert "convolution" in [launch.name.split()[0] for launch in plan.launches]


@pytest.mark.parametrize("name", CPU_TARGETS)
def test_each_instruction_set_that_can_run_agrees_with_pytorch(name, tmp_path):
    if not host.can_run(NAMED[name], host.native_target()):
        pytest.skip(f"this processor cannot run {name}")
    tolerances = {"float32": 1e-5, "bfloat16": 1e-2}
    _, results = run_network(tmp_path, tolerances, ENGINE_TARGET=name)
    for key, expected in expected_network(tolerances).items():
        error = np.linalg.norm(results[key] - expected) / np.linalg.norm(expected)
        assert error < tolerances[key.split()[0]], key


def test_threads_and_the_state_of_the_cache_change_no_bit(tmp_path):
    cache = tmp_path / "cache"
    cold, expected = run_network(tmp_path, ENGINE_CACHE=str(cache), ENGINE_THREADS="1")
    warm, cached = run_network(tmp_path, ENGINE_CACHE=str(cache), ENGINE_THREADS="5")
    for entry in (path for path in cache.rglob("*") if path.is_file()):
        entry.write_bytes(entry.read_bytes()[:-9])
    damaged, rebuilt = run_network(tmp_path, ENGINE_CACHE=str(cache))
    _, uncached = run_network(tmp_path, ENGINE_CACHE=str(tmp_path / "out.npz" / "not a folder"))
    assert (warm, damaged) == (0, cold)
    assert cold > 0
    for results in (cached, rebuilt, uncached):
        assert all(np.array_equal(results[key], expected[key]) for key in expected)


@pytest.mark.parametrize("setting", ["ENGINE_THREADS", "ENGINE_TARGET", "ENGINE_DEVICE"])
def test_a_bad_setting_is_named(setting):
    command = [sys.executable, "-c", "import engine; (engine.ones(2) * 2).sum().item()"]
    done = subprocess.run(command, env=os.environ | {setting: "many"}, capture_output=True)
    assert b"'many'" in done.stderr.splitlines()[-1]


def test_an_allocation_that_cannot_fit_leaves_the_engine_usable(device):
    with pytest.raises(engine.OutOfMemoryError, match="4,000,000,000,000,000 bytes"):
        engine.ones(10**15, device=device).realize()
    assert engine.ones(3, device=device).sum().item() == 3


def test_memory_is_reported_in_bytes(device):
    free, total = engine.memory_info(device)
    assert 1 << 20 < free <= total < 1 << 50


def test_a_failed_write_does_not_poison_later_work(device):
    huge = engine.ones(10**15, device=device)
    huge += 1
    with pytest.raises(engine.OutOfMemoryError):
        huge.realize()
    assert engine.ones(3, device=device).sum().item() == 3


def test_further_cpu_devices_have_their_own_buffers():
    x = engine.ones(3, requires_grad=True)
    y = x.to("cpu:1") * 2
    with pytest.raises(engine.DeviceError, match="cpu:1"):
        y + x
    y.sum().backward()
    assert (str(y.device), str(x.grad.device), x.grad.tolist()) == ("cpu:1", "cpu", [2, 2, 2])
