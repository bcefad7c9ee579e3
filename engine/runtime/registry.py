"""Device names, and the one object behind each."""

import functools
import importlib
import re
from types import ModuleType

from engine.errors import DeviceError
from engine.runtime.device import Device

# Each module has `count() -> int`, which raises a DeviceError with the remedy if the back end is
# unusable, and `open_device(name, index) -> Device`. They are imported on first use.
_BACK_ENDS = {
    "cpu": "engine.runtime.cpu",
    "cuda": "engine.runtime.cuda",
    "opencl": "engine.runtime.opencl",
}


def _back_end(kind: str) -> ModuleType:
    return importlib.import_module(_BACK_ENDS[kind])


@functools.cache
def canonical(name: str) -> str:
    """The name in its one spelling: cpu, cpu:1, cuda:0. It need not exist."""
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", name)
    if not match or match[1] not in _BACK_ENDS:
        kinds = ", ".join(_BACK_ENDS)
        raise DeviceError(f"{name!r} is not a device; use one of {kinds}, or an index as in cuda:0")
    index = int(match[2] or 0)
    return "cpu" if (match[1], index) == ("cpu", 0) else f"{match[1]}:{index}"


def get(name: str) -> Device:
    return _open(canonical(name))


@functools.cache
def _open(name: str) -> Device:
    kind, _, index = name.partition(":")
    if kind != "cpu" and int(index) >= (found := _back_end(kind).count()):
        raise DeviceError(f"there is no {name}: this machine has {found} {kind} devices")
    device: Device = _back_end(kind).open_device(name, int(index or 0))
    return device


def _survey() -> tuple[list[str], dict[str, str]]:
    usable, missing = [], {}
    for kind in _BACK_ENDS:
        try:
            usable += [canonical(f"{kind}:{index}") for index in range(_back_end(kind).count())]
        except DeviceError as error:
            missing[kind] = str(error)
    return usable, missing


def count(kind: str) -> int:
    """The usable devices of one back end. It starts no other."""
    try:
        return int(_back_end(kind).count())
    except DeviceError:
        return 0


def devices() -> list[str]:
    """The names of the usable devices. cpu:1 and up also work, each with buffers of its own."""
    return _survey()[0]


def missing_devices() -> dict[str, str]:
    """For each unusable back end, why, and how to mend it."""
    return _survey()[1]
