"""The CPU device: every instruction set, other systems, any thread count, and failures."""

import os
import struct
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import engine
import engine.nn.functional as F
from engine.graph.flat import FlatGraph
from engine.passes.options import Options
from engine.passes.plans import plan_for
from engine.targets.cpu import BACKEND
from engine.targets.cpu.runtime import host

CPU_TARGETS = list(BACKEND.baselines)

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


def plan_on(target, result):
    return plan_for(FlatGraph.of([result._node]), Options(BACKEND, target))[0]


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
    plan = plan_on(BACKEND.baselines[name], F.conv2d(x, w).half().softmax(1))
    machine = {"neon": 183}.get(name, 62)  # in an ELF header
    assert {int.from_bytes(binary[18:20], "little") for binary in plan.binaries} == {machine}
    assert "convolution" in [launch.name.split()[0] for launch in plan.launches]


def test_code_for_macos_is_in_its_format():
    apple = replace(
        BACKEND.baselines["neon"], triple="arm64-apple-darwin23.0.0", processor="apple-m1"
    )
    x = engine.zeros(8, 8).realize()
    binaries = plan_on(replace(apple, features=""), (x @ x).half().softmax(1)).binaries
    assert {binary[:8] for binary in binaries} == {bytes.fromhex("cffaedfe0c000001")}


def test_code_for_windows_reaches_its_constants_at_any_distance():
    """Its linker aborts if an offset of 32 bits falls short."""
    windows = replace(BACKEND.baselines["avx2"], triple="x86_64-pc-windows-msvc-elf")
    (binary,) = plan_on(windows, engine.zeros(64).realize().exp()).binaries
    start, count = struct.unpack_from("<Q12xH", binary, 40)  # ELF's table of sections
    sections = struct.iter_unpack("<4xI16xQQ24x", binary[start : start + 64 * count])
    relocations = b"".join(binary[at : at + size] for kind, at, size in sections if kind == 4)
    assert {kind for (kind,) in struct.iter_unpack("<8xI12x", relocations)} == {1}  # R_X86_64_64


def test_an_x86_without_f16c_refuses_only_float16():
    old = replace(BACKEND.baselines["avx2"], processor="nehalem", features="", vector_bytes=16)
    x = engine.zeros(9).realize()
    assert plan_on(old, x.bfloat16().exp()).binaries
    with pytest.raises(engine.CompileError, match="F16C"):
        plan_on(old, x.half())


@pytest.mark.parametrize("name", CPU_TARGETS)
def test_each_instruction_set_that_can_run_agrees_with_pytorch(name, tmp_path):
    if not host.can_run(BACKEND.baselines[name], host.native_target()):
        pytest.skip(f"this processor cannot run {name}")
    tolerances = {"float32": 1e-5, "bfloat16": 1e-2}
    _, results = run_network(tmp_path, tolerances, ENGINE_TARGET=name)
    for key, expected in expected_network(tolerances).items():
        error = np.linalg.norm(results[key] - expected) / np.linalg.norm(expected)
        assert error < tolerances[key.split()[0]], key


def test_threads_and_a_warm_cache_change_no_bit(tmp_path):
    cache = tmp_path / "cache"
    cold, expected = run_network(tmp_path, ENGINE_CACHE=str(cache), ENGINE_THREADS="1")
    warm, cached = run_network(tmp_path, ENGINE_CACHE=str(cache), ENGINE_THREADS="5")
    assert cold > warm == 0
    assert all(np.array_equal(cached[key], expected[key]) for key in expected)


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
