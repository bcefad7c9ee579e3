"""The OpenCL runtime."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import engine
from engine.runtime import cache
from engine.targets import registry
from engine.targets.opencl.runtime import _is_usable, _kind, _slowness, open_device

SOURCE = b"__kernel void kernel_main(__global int *x) { x[0] = 7; }"


def test_a_plan_is_made_again_with_the_blocks_that_its_kernels_are_allowed(opencl, monkeypatch):
    device, asked = registry.get(opencl), []
    monkeypatch.setattr(device, "largest_block", lambda kernel: asked.append(kernel) or 64)
    x = np.arange(61 * 67, dtype=np.float32)
    doubled = engine.tensor(x, device=opencl) * 2
    np.testing.assert_array_equal(doubled.cpu().numpy(), x * 2)
    assert len(asked) == 2


def test_an_allocation_above_the_largest_names_the_limit(opencl):
    device = registry.get(opencl)
    largest = device.device.max_mem_alloc_size
    with pytest.raises(engine.OutOfMemoryError, match=f"allows {largest:,}"):
        device.allocate(largest + 1)
    assert engine.tensor([1, 2], device=opencl).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ("MEM_OBJECT_ALLOCATION_FAILURE", engine.OutOfMemoryError),
        ("OUT_OF_RESOURCES", engine.OutOfMemoryError),
        ("OUT_OF_HOST_MEMORY", engine.OutOfMemoryError),
        ("INVALID_CONTEXT", engine.DeviceError),
    ],
)
def test_each_way_to_refuse_memory_is_understood(opencl, monkeypatch, status, expected):
    device = open_device(opencl, int(opencl.partition(":")[2]))
    cl = device.cl

    def refuse(*arguments):
        kind = cl.MemoryError if status.startswith("MEM") else cl.RuntimeError
        raise kind(cl._cl._ErrorRecord("clCreateBuffer", getattr(cl.status_code, status), ""))

    monkeypatch.setattr(cl, "Buffer", refuse)
    with pytest.raises(expected) as raised:
        device.allocate(1024)
    assert raised.type is expected


def test_a_rejected_kernel_gives_the_drivers_log(opencl):
    with pytest.raises(engine.CompileError, match="no_such_name"):
        registry.get(opencl).programs([SOURCE.replace(b"7", b"no_such_name")])


def test_binaries_are_cached_and_a_refused_one_is_rebuilt(opencl, monkeypatch):
    stored, writes = {}, []
    monkeypatch.setattr(cache, "read", lambda kind, key: stored.get(key))
    monkeypatch.setattr(cache, "write", lambda kind, key, binary: writes.append((key, binary)))

    def run_afresh():
        device = open_device(opencl, int(opencl.partition(":")[2]))
        device.keeps_binaries = True
        memory = device.upload(np.zeros(1, np.int32))
        (built,) = device.programs([SOURCE])
        kernel = device.cl.Kernel(built.program, built.name)
        kernel.set_arg(0, memory.handle)
        device.cl.enqueue_nd_range_kernel(device.queue, kernel, (1,), (1,))
        return device.download(memory, (), np.int32), len(writes)

    assert run_afresh() == (7, 1)
    stored.update(writes)
    assert run_afresh() == (7, 1)
    stored[writes[0][0]] = b"from another version of the driver"
    assert run_afresh() == (7, 2)


@pytest.mark.parametrize(
    ("facts", "usable"),
    [
        ({}, True),
        ({"version": "OpenCL 1.1 Mesa 22.3.6"}, False),
        ({"endian_little": 0}, False),
        ({"single_fp_config": 4}, False),  # no infinities
        ({"single_fp_config": 2 | 8}, False),  # rounds towards zero
        ({"profile": "EMBEDDED_PROFILE"}, False),
        ({"profile": "EMBEDDED_PROFILE", "extensions": "cl_khr_icd cles_khr_int64"}, True),
    ],
)
def test_a_device_that_cannot_run_the_kernels_is_not_offered(facts, usable):
    usual = {"version": "OpenCL 1.2 ", "profile": "FULL_PROFILE", "extensions": ""}
    flags = dict.fromkeys(("available", "compiler_available", "endian_little"), 1)
    flags["single_fp_config"] = 2 | 4  # the least that the full profile allows
    assert _is_usable(SimpleNamespace(**usual | flags | facts)) is usable


def test_cards_come_first_and_an_fpga_emulator_is_no_gpu():
    kinds = pytest.importorskip("pyopencl").device_type
    card, built_in, processor, emulator = ordered = [
        SimpleNamespace(type=kinds.GPU, host_unified_memory=0),
        SimpleNamespace(type=kinds.GPU, host_unified_memory=1),
        SimpleNamespace(type=kinds.CPU),
        SimpleNamespace(type=kinds.ACCELERATOR),
    ]
    assert sorted([emulator, built_in, processor, card], key=_slowness) == ordered
    assert list(map(_kind, ordered)) == ["GPU", "GPU", "CPU", "accelerator"]


@pytest.mark.skipif(sys.platform != "linux", reason="hides drivers from Linux's loader")
@pytest.mark.parametrize(
    ("preparation", "remedy"),
    [("pass", "pocl-opencl-icd"), ("sys.modules['pyopencl'] = None", "pip install pyopencl")],
)
def test_without_opencl_the_rest_works_and_the_remedy_is_given(tmp_path, preparation, remedy):
    script = (
        f"import sys; {preparation}; import engine; "
        "print(engine.ones(3).sum().item(), engine.missing_devices()['opencl'])"
    )
    environment = {**os.environ, "OCL_ICD_VENDORS": str(tmp_path), "ENGINE_DEVICE": "cpu"}
    environment.pop("OCL_ICD_FILENAMES", None)
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.startswith("3.0") and remedy in output
