"""`zoo doctor`: lists the devices and checks their kernels' answers, or their exchanges."""

import platform
import subprocess
import sys
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import engine
import engine.nn.functional as F
from engine import distributed
from zoo.base.errors import SharedError, ZooError
from zoo.cli.console import print_json, print_table
from zoo.devices.exchanges import check_exchanges
from zoo.devices.hardware import DTYPES, choose_devices, choose_placement, job_placement
from zoo.train.job import as_one_job

_TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 4e-3}
_MARK = "self-test:"  # A driver may print too.
_APART = (
    "import sys; sys.path[:] = sys.argv[2:]; from zoo.cli.doctor import self_test; "
    f"print({_MARK!r}, self_test(sys.argv[1]))"
)


def doctor_command(count: int | None, device: str | None, as_json: bool) -> None:
    with as_one_job():
        if (count or 1) > 1 or "," in (device or "") or distributed.get_world_size() > 1:
            _examine_group(count, device or "auto", as_json)
        else:
            _examine_devices([choose_devices(device)] if device else engine.devices(), as_json)


def _examine_group(count: int | None, device: str, as_json: bool) -> None:
    if (ranks := distributed.get_world_size()) > 1 and count not in (None, ranks):
        raise SharedError(
            f"--devices is {count}, but {ranks} ranks were started, and each takes one device. "
            "Leave --devices out, or start a rank for each device."
        )
    placement = job_placement(device, "data") if ranks > 1 else choose_placement(device, count)
    hosts = list(dict.fromkeys(distributed.all_gather_object(platform.node())))
    facts: dict[str, Any] = {
        "devices": placement.count,
        "kind": engine.device(placement.device).type,
    }
    facts |= {"hosts": hosts, "link": distributed.link_name(placement.device)}
    if not as_json:  # Before the exchanges, which may fail.
        print_table({**facts, "hosts": ", ".join(hosts)})
    checked = check_exchanges(placement)
    if as_json:
        exchanges = {
            name: {"passed": not wrong, "bytes_per_second": sent / seconds, "seconds": seconds}
            for name, (wrong, seconds, sent) in checked.items()
        }
        print_json({**facts, "exchanges": exchanges})
    else:
        print()
        print_table({name: _in_words(*each) for name, each in checked.items()})
    if failed := {name: each.wrong_ranks for name, each in checked.items() if each.wrong_ranks}:
        name, wrong = next(iter(failed.items()))
        raise SharedError(
            f"{name} gave wrong values on rank {', '.join(map(str, wrong))}. Do not train on these "
            "devices. Try NCCL_P2P_DISABLE=1, and have their links checked."
        )


def _in_words(wrong: list[int], seconds: float, sent: int) -> str:
    return (
        f"{'WRONG' if wrong else 'passed'}, {sent / seconds / 1e9:,.2f} GB/s "
        f"({sent / 2**20:,.1f} MiB from each device in {1000 * seconds:,.1f} ms)"
    )


def _examine_devices(names: list[str], as_json: bool) -> None:
    devices = {name: {**engine.device_info(name), "self-test": _verdict(name)} for name in names}
    for name in filter(lambda name: name.startswith("cuda"), names):
        devices[name]["link to other cards"] = distributed.nccl_status()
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
