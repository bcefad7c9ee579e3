"""The Vulkan runtime: its memory, its submissions, its errors and its choice of devices."""

import ctypes
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import engine
from engine.base.errors import DeviceError, OutOfMemoryError
from engine.runtime.plan import Launch, Plan
from engine.targets import registry
from engine.targets.vulkan import target
from engine.targets.vulkan.runtime import adapters, schedule, structures
from engine.targets.vulkan.runtime.memory import Allocation
from engine.targets.vulkan.spirv.assembler import assemble


@pytest.fixture
def own(vulkan, request):
    """A further logical device, which a test may spoil."""
    return registry.get(f"{vulkan}.{100 + request.session.items.index(request.node) % 9000}")


def counting(monkeypatch, vk, name):
    function, calls = getattr(vk, name), []
    monkeypatch.setattr(vk, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_a_plan_is_recorded_once_whatever_memory_it_gets(vulkan, monkeypatch):
    step = engine.jit(lambda x: (x - x.mean(0)).cumsum(1))
    inputs = [engine.full((5, 7), float(n), device=vulkan).tril().realize() for n in range(6)]
    results = [step(x).realize() for x in inputs[:2]]
    dispatches = counting(monkeypatch, registry.get(vulkan).queue.vk, "CmdDispatch")
    results += [step(x).realize() for x in inputs[2:]]
    assert not dispatches
    for n, result in enumerate(results):  # all but the last are read while others are queued
        x = np.tril(np.full((5, 7), n))
        np.testing.assert_allclose(result.cpu().numpy(), (x - x.mean(0)).cumsum(1), atol=1e-5)


def test_a_fault_is_raised_by_a_result_that_later_plans_have_overtaken(vulkan):
    values = engine.tensor([1.0, 2.0], device=vulkan)
    wrong = values[engine.tensor([0, 7], device=vulkan)].realize()
    (values * 2).realize()
    with pytest.raises(IndexError):
        wrong.tolist()


def test_a_tensor_beyond_a_binding_and_blocks_beyond_a_dispatch(vulkan):
    """Vulkan promises 128 MiB and 65,535 blocks. The copies go through the staging in parts."""
    x = np.arange((1 << 25) + 4097, dtype=np.int32)
    np.testing.assert_array_equal((engine.tensor(x, device=vulkan) ^ 5).cpu().numpy(), x ^ 5)


def test_a_workspace_may_be_larger_than_an_allocation(own):
    own.target = replace(own.target, max_allocation=3 << 12)
    x = np.random.default_rng(0).standard_normal((40, 50)).astype(np.float32)
    scans = [engine.tensor(x, device=own.name).cumsum(0)]
    expected = [x.cumsum(0)]
    for dim in (1, 0, 1):
        scans.append(scans[-1].cumsum(dim) / 20)
        expected.append(expected[-1].cumsum(dim) / 20)
    np.testing.assert_allclose(sum(scans).cpu().numpy(), sum(expected), atol=1e-4)
    assert len(own._workspace.handle) > 1
    with pytest.raises(OutOfMemoryError, match="allows 12,288 in one piece"):
        engine.ones(4000, device=own.name).realize()
    with pytest.raises(OutOfMemoryError, match="allows 12,288 in one piece"):
        engine.ones(100, 40, device=own.name).tril().cumsum(0).sum().item()


def failing(monkeypatch, vk, name, status):
    def fail(*args):
        raise vk.error(name, status)

    monkeypatch.setattr(vk, name, fail)


def test_a_full_memory_is_a_clear_error_and_loses_nothing(own, monkeypatch):
    kept = engine.tensor([1, 2], device=own.name).realize()
    with monkeypatch.context() as patch:
        failing(patch, own.queue.vk, "AllocateMemory", -2)
        with pytest.raises(OutOfMemoryError, match="cannot allocate 80,000,000 bytes"):
            engine.ones(20_000_000, device=own.name).realize()
    assert (kept + 1).tolist() == [2, 3]


@pytest.mark.parametrize("function", ["QueueSubmit", "WaitSemaphores"])
def test_a_lost_device_is_a_clear_error(own, monkeypatch, function):
    failing(monkeypatch, own.queue.vk, function, -4)
    with pytest.raises(DeviceError, match=rf"{own.name} \(.*\) was lost.*Start the program again"):
        engine.tensor([1, 2], device=own.name).sum().item()


def test_memory_that_is_given_back_leaves_the_driver(own):
    before = own.heap._held
    blocks = [own.allocate(size) for size in (100, 5 << 20, 20 << 20, *[15 << 20] * 5)]
    assert own.heap._held > before + (80 << 20)
    del blocks
    own.empty_cache()
    assert own.heap._held <= max(before, 64 << 20)


def test_blocks_of_an_allocation_never_overlap_and_join_again(rng):
    slab, taken = SimpleNamespace(gaps=[(0, 1000)]), []
    for _ in range(500):
        if taken and rng.random() < 0.45:
            Allocation.give_back(slab, *taken.pop(rng.integers(len(taken))))
        elif block := Allocation.take(slab, int(rng.integers(1, 90))):
            taken.append((block.offset, block.offset + block.nbytes))
        bounds = [x for pair in sorted([*taken, *slab.gaps]) for x in pair]
        assert bounds[0] == 0 and bounds[-1] == 1000 and bounds[1:-1:2] == bounds[2::2]
    for pair in taken:
        Allocation.give_back(slab, *pair)
    assert slab.gaps == [(0, 1000)]


def plan_of(*launches, capability="Shader"):
    """Each launch is (blocks, flops, the slot that it reads, the one that it writes)."""
    every = (
        Launch("", 0, n, 64, 0, (a, b), (), (), flops, 0, (), (b,)) for n, flops, a, b in launches
    )
    return Plan((assemble(f"OpCapability {capability}"),), tuple(every), 9, (), (), 0)


@pytest.mark.parametrize(
    ("is_card", "capability", "most"),
    [(True, "Shader", 5e11), (False, "Shader", 2.5e10), (True, "Float64", 3.2e10)],
)
def test_no_submission_outlasts_the_watchdog(is_card, capability, most):
    launches = [(10, 10**6, 0, 1), (4096, 2 * 16384**3, 1, 2), *[(512, 10**10, 2, 3)] * 200]
    submissions = schedule.submissions(plan_of(*launches, capability=capability), is_card, 1000)
    for dispatches in submissions:
        work = sum(launches[x.launch][1] * x.blocks / launches[x.launch][0] for x in dispatches)
        assert work <= 1.1 * most
    ran = [
        (x.launch, x.first_block + n) for own in submissions for x in own for n in range(x.blocks)
    ]
    assert ran == [(number, n) for number, (count, *_) in enumerate(launches) for n in range(count)]


def test_only_launches_that_share_written_memory_wait():
    plan = plan_of(*((1, 1, *slots) for slots in [(0, 1), (0, 2), (1, 3), (4, 2), (5, 4), (6, 4)]))
    (dispatches,) = schedule.submissions(plan, True, 65535)
    assert [x.waits for x in dispatches] == [False, False, True, False, True, True]


def test_a_device_says_which_feature_it_lacks():
    old = replace(target.MOLTENVK, name="Iris", features=target.MOLTENVK.features - {"shaderInt64"})
    with pytest.raises(DeviceError, match=r"Iris lacks 64-bit integers \(shaderInt64\)"):
        adapters.checked(old)


@pytest.mark.parametrize(
    ("vendor", "usual", "least", "most", "stages", "expected"),
    [
        (adapters.AMD, 64, 32, 64, 0x20, (32, True)),  # RDNA
        (adapters.AMD, 64, 64, 64, 0, (64, False)),  # GCN
        (adapters.INTEL, 32, 8, 32, 0x20, (16, True)),
        (adapters.NVIDIA, 32, 32, 32, 0x20, (32, False)),
        (0x106B, 32, 4, 32, 0, (32, False)),  # Apple
    ],
)
def test_the_size_of_a_subgroup_on_each_make(vendor, usual, least, most, stages, expected):
    facts = [
        structures.SubgroupProperties(
            subgroupSize=usual, supportedStages=0x20, supportedOperations=0xFF
        ),
        structures.SubgroupSizeProperties(
            minSubgroupSize=least, maxSubgroupSize=most, requiredSubgroupSizeStages=stages
        ),
    ]
    features = frozenset({"subgroupSizeControl", "computeFullSubgroups"})
    assert adapters._subgroup({type(x): x for x in facts}, features, vendor) == expected


def in_a_process(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("preparation", ["pass", "loader._LIBRARIES[:] = ['libabsent.so']"])
def test_without_vulkan_the_remedy_is_given(tmp_path, preparation):
    script = (
        f"import engine; from engine.targets.vulkan.runtime import loader; {preparation}; "
        "engine.ones(3, device='vulkan').realize()"
    )
    done = in_a_process(script, VK_DRIVER_FILES=str(tmp_path / "absent.json"))
    assert "DeviceError" in done.stderr and "mesa-vulkan-drivers" in done.stderr


@pytest.mark.skipif("VK_INSTANCE_LAYERS" not in os.environ, reason="run scripts/test-vulkan")
def test_the_validation_layers_end_a_process_that_breaks_a_rule(vulkan):
    script = (
        "from engine.targets import registry; from engine.targets.vulkan.runtime import memory; "
        f"memory.Allocation(registry.get({vulkan!r}).heap, 0)"
    )
    done = in_a_process(script)
    assert done.returncode < 0 and "VUID-VkBufferCreateInfo-size-00912" in done.stdout


@pytest.mark.skipif("VK_INSTANCE_LAYERS" not in os.environ, reason="run scripts/test-vulkan")
def test_structures_lie_as_in_the_headers(tmp_path):
    lines = ["#include <stddef.h>", "#include <vulkan/vulkan_core.h>"]
    for kind in structures.Structure.__subclasses__():
        name = f"Vk{kind.__name__}"
        facts = [f"sizeof({name}) == {ctypes.sizeof(kind)}"]
        fields = (field for field, _ in kind._fields_ if field != "_")
        facts += [f"offsetof({name}, {x}) == {getattr(kind, x).offset}" for x in fields]
        lines += [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    (source := tmp_path / "structures.c").write_text("\n".join(lines))
    subprocess.run(["cc", "-fsyntax-only", source], check=True)
