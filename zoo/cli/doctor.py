"""`zoo doctor`: lists the devices, and checks on each that compiled kernels give right answers."""

import platform
import subprocess
import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import engine
import engine.nn.functional as F
from zoo.cli.console import print_json, print_table
from zoo.devices.hardware import DTYPES
from zoo.errors import ZooError

_TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 4e-3}
_MARK = "self-test:"  # A driver may print too.
_APART = (
    "import sys; sys.path[:] = sys.argv[2:]; from zoo.cli.doctor import self_test; "
    f"print({_MARK!r}, self_test(sys.argv[1]))"
)


def doctor_command(as_json: bool) -> None:
    devices = {
        name: {**engine.device_info(name), "self-test": _verdict(name)} for name in engine.devices()
    }
    missing = engine.missing_devices()
    if as_json:
        print_json({"python": platform.python_version(), "devices": devices, "missing": missing})
    else:
        print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
        for name, facts in devices.items():
            print(f"\n{name}")
            print_table(facts, indent="  ")
        for name, reason in missing.items():
            print(f"\n{name}: not usable\n  {reason}")
    if failed := [name for name, facts in devices.items() if facts["self-test"] != "passed"]:
        raise ZooError(
            f"the self-test failed on {', '.join(failed)}. "
            "Update that device's driver, or train with another --device."
        )


def _verdict(device: str) -> str:
    """A driver may end the process that uses it, so its test gets a process of its own."""
    if device == "cpu":
        return self_test(device)
    done = subprocess.run(
        [sys.executable, "-P", "-c", _APART, device, *sys.path],
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    if done.returncode:
        return f"failed: its process ended with the status {done.returncode}"
    return done.stdout.rpartition(_MARK)[2].strip()


def self_test(device: str) -> str:
    """Compares a convolution, a matrix product and a gradient through both with NumPy's."""
    random = np.random.default_rng(0)
    images, filters, head = (
        random.standard_normal(shape, np.float32)
        for shape in ((2, 16, 6, 6), (16, 16, 3, 3), (256, 16))
    )
    windows = sliding_window_view(images, (3, 3), axis=(2, 3))
    outputs = np.einsum("nchwyx,ocyx->nohw", windows, filters).reshape(2, -1) @ head
    gradient = np.einsum("nchwyx,ohw->ocyx", windows, head.sum(1).reshape(16, 4, 4))
    for name, tolerance in _TOLERANCES.items():
        try:
            x, weight, matrix = (
                engine.tensor(array, device=device).to(DTYPES[name])
                for array in (images, filters, head)
            )
            result = F.conv2d(x, weight.requires_grad_()).flatten(1) @ matrix
            (slope,) = engine.autograd.grad(result.sum(), [weight])
            computed = [each.detach().float().cpu().numpy() for each in (result, slope)]
        except engine.EngineError as error:
            return f"failed in {name}: {error}"
        for ours, expected in zip(computed, (outputs, gradient), strict=True):
            distance = np.abs(ours - expected).max() / np.abs(expected).max()
            if not distance <= tolerance:
                return f"failed in {name}: a result is off by {distance:.2%}"
    return "passed"
