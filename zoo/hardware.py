"""Turns the names that users give for devices and precisions into the engine's."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import engine
from zoo.errors import ZooError

DTYPES = {"fp32": engine.float32, "bf16": engine.bfloat16, "fp16": engine.float16}


def choose_device(name: str) -> str:
    """The full name of a usable device. "auto" is an NVIDIA card, an OpenCL GPU, or the CPU."""
    if re.fullmatch(r"cpu(:\d{1,3})?", name):
        return name
    if name in ("auto", "cuda", "cuda:0") and engine.cuda.is_available():
        return "cuda:0"
    usable = engine.devices()  # Slow, since it opens every back end.
    if name == "auto":  # OpenCL on a CPU is slower than our own code for it.
        others = (each for each in usable if each.startswith("opencl"))
        return next((each for each in others if engine.device_info(each)["type"] == "GPU"), "cpu")
    for candidate in (name, f"{name}:0"):
        if candidate in usable:
            return candidate
    reason = engine.missing_devices().get(name.partition(":")[0])
    raise ZooError(
        f"the device {name!r} is not usable here"
        + (f" ({reason.rstrip('.')})" if reason else "")
        + f". Pass --device with one of: {', '.join(usable)}."
    )


def precision(device: str, dtype: str) -> AbstractContextManager[Any]:
    """The context in which a model with float32 weights computes in `dtype`."""
    if dtype == "fp32":
        return nullcontext()
    return engine.autocast(device.partition(":")[0], dtype=DTYPES[dtype])
