"""Which device a run takes when none is named."""

import pytest

import engine
from zoo.base.errors import ZooError
from zoo.devices.hardware import choose_device, choose_dtype


def facts(kind, discrete="no", units="none"):
    return {"type": kind, "discrete": discrete, "matrix units": units}


BUILT_IN, CARD = facts("GPU"), facts("GPU", "yes")
RENDERER = facts("CPU", units="float16 8x8x8")
RADEON = facts("GPU", "yes", "float16 16x16x16")
ARC = facts("GPU", units="float16 8x16x16, bfloat16 8x16x16")


def pretend(monkeypatch, kinds):
    monkeypatch.setattr(engine, "devices", lambda: ["cpu", *kinds])
    monkeypatch.setattr(engine, "missing_devices", dict)
    monkeypatch.setattr(engine, "device_info", kinds.get)
    monkeypatch.setattr(engine.cuda, "is_available", lambda: "cuda:0" in kinds)


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ({}, "cpu"),
        ({"vulkan:0": RENDERER, "opencl:0": facts("CPU")}, "cpu"),
        ({"opencl:0": facts("accelerator")}, "cpu"),
        ({"vulkan:0": RENDERER, "opencl:0": facts("CPU"), "opencl:1": BUILT_IN}, "opencl:1"),
        ({"vulkan:0": ARC, "opencl:0": CARD}, "opencl:0"),
        ({"vulkan:0": CARD, "vulkan:1": RADEON, "opencl:0": CARD}, "vulkan:1"),
        ({"vulkan:0": BUILT_IN, "opencl:0": BUILT_IN}, "vulkan:0"),
        ({"cuda:0": CARD, "vulkan:0": RADEON}, "cuda:0"),
    ],
)
def test_a_card_comes_first_and_a_software_renderer_never(monkeypatch, kinds, expected):
    pretend(monkeypatch, kinds)
    assert choose_device("auto") == expected


@pytest.mark.parametrize(
    ("device", "expected"), [(RENDERER, "fp32"), (CARD, "fp32"), (RADEON, "fp16"), (ARC, "bf16")]
)
def test_auto_follows_the_matrix_units_of_a_vulkan_gpu(monkeypatch, device, expected):
    pretend(monkeypatch, {"vulkan:0": device})
    assert choose_dtype("auto", "vulkan:0") == expected


@pytest.mark.parametrize(
    ("name", "device", "expected"),
    [
        (None, "cuda:0", "bf16"),
        ("auto", "cuda:0@0,cuda:0@1", "bf16"),
        ("auto", "cpu", "fp32"),
        ("auto", "opencl:0", "fp32"),
        ("fp32", "cuda:0", "fp32"),
        ("BF16", "cpu", "bf16"),
    ],
)
def test_auto_is_bf16_where_the_hardware_has_it(name, device, expected):
    assert choose_dtype(name, device) == expected


def test_an_unknown_dtype_is_refused():
    with pytest.raises(ZooError, match="Did you mean bf16"):
        choose_dtype("bfloat16", "cpu")


@pytest.mark.parametrize(
    ("device", "expected"), [("cuda:0", "bf16"), ("cuda:1", "fp16"), ("cuda:0,cuda:1", "fp16")]
)
def test_auto_is_fp16_if_a_card_lacks_bf16(monkeypatch, device, expected):
    monkeypatch.setattr(engine.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(engine.cuda, "is_bf16_supported", lambda emulated, index: index == 0)
    assert choose_dtype("auto", device) == expected


def test_fp8_is_for_training_only():
    with pytest.raises(ZooError, match="for training only"):
        choose_dtype("fp8", "cpu")
