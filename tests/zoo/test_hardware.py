"""Which device a run takes when none is named."""

import pytest

import engine
from zoo.devices.hardware import choose_device, choose_dtype
from zoo.errors import ZooError


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ({}, "cpu"),
        ({"opencl:0": "CPU"}, "cpu"),
        ({"opencl:0": "accelerator"}, "cpu"),
        ({"opencl:0": "CPU", "opencl:1": "GPU"}, "opencl:1"),
        ({"cuda:0": "GPU", "opencl:0": "GPU"}, "cuda:0"),
    ],
)
def test_a_gpu_comes_first_and_opencl_on_a_cpu_never(monkeypatch, kinds, expected):
    monkeypatch.setattr(engine, "devices", lambda: ["cpu", *kinds])
    monkeypatch.setattr(engine, "device_info", lambda name: {"type": kinds[name]})
    monkeypatch.setattr(engine.cuda, "is_available", lambda: "cuda:0" in kinds)
    assert choose_device("auto") == expected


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
