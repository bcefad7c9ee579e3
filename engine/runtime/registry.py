"""Device names, and the one object behind each."""

import functools
import importlib
import re
from types import ModuleType
from typing import Any

from engine.errors import DeviceError
from engine.placement import is_group, members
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
    """The name in its one spelling: cpu, cpu:1, cuda:0. It need not exist.

    cuda:0.1 and up are further logical devices on that card. See `placement` for groups' names.
    """
    if is_group(name):
        return _canonical_group(members(name))
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4})(?:\.([0-9]{1,4}))?)?", name)
    if not match or match[1] not in _BACK_ENDS:
        kinds = ", ".join(_BACK_ENDS)
        raise DeviceError(f"{name!r} is not a device; use one of {kinds}, or an index as in cuda:0")
    logical = f".{int(match[3])}" if int(match[3] or 0) else ""
    spelled = f"{match[1]}:{int(match[2] or 0)}{logical}"
    return "cpu" if spelled == "cpu:0" else spelled


def _canonical_group(names: list[str]) -> str:
    """Every member has its index, so that a group's kind too is what precedes the first colon."""
    devices, _, ranks = zip(*(name.partition("@") for name in names), strict=True)
    spelled = ["cpu:0" if canonical(name) == "cpu" else canonical(name) for name in devices]
    if len({name.partition(":")[0] for name in spelled}) > 1:
        raise DeviceError(f"cannot shard over {names}; use devices of one kind")
    if any(ranks):
        if ranks != tuple(map(str, range(len(names)))):
            raise DeviceError(f"cannot shard over {names}; use distributed.world_devices()")
        return ",".join(f"{name}@{rank}" for rank, name in enumerate(spelled))
    if len(set(spelled)) < len(spelled):
        raise DeviceError(
            f"cannot shard over {names}, which has a device twice; for two on one card, "
            "use names such as cuda:0 and cuda:0.1"
        )
    return ",".join(spelled)


def own(name: str) -> list[Device]:
    """The device, or those of the group's that this process has."""
    return holder(name).devices if is_group(name) else [get(name)]


def holder(name: str) -> Any:
    """The device or the group: what can `upload` and `download`."""
    if not is_group(name):
        return get(name)
    from engine.runtime.group import group

    return group.get(name)


def get(name: str) -> Device:
    return _open(canonical(name))


@functools.cache
def _open(name: str) -> Device:
    kind, _, index = name.partition(".")[0].partition(":")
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
