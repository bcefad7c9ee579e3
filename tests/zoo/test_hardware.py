"""Which device a run takes when none is named."""

import pytest

import engine
from zoo.devices.hardware import choose_device


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ({}, "cpu"),
        ({"opencl:0": "CPU"}, "cpu"),
        ({"opencl:0": "CPU", "opencl:1": "GPU"}, "opencl:1"),
        ({"cuda:0": "GPU", "opencl:0": "GPU"}, "cuda:0"),
    ],
)
def test_a_gpu_comes_first_and_opencl_on_a_cpu_never(monkeypatch, kinds, expected):
    monkeypatch.setattr(engine, "devices", lambda: ["cpu", *kinds])
    monkeypatch.setattr(engine, "device_info", lambda name: {"type": kinds[name]})
    monkeypatch.setattr(engine.cuda, "is_available", lambda: "cuda:0" in kinds)
    assert choose_device("auto") == expected
