"""Device names, and the one object behind each."""

import functools
import importlib
import re
from typing import Any

from engine.base import settings
from engine.base.errors import DeviceError
from engine.base.placement import DRY, META, is_dry, is_group, members, no_values
from engine.passes.backend import Backend
from engine.passes.options import Options
from engine.runtime.device import Device
from engine.runtime.dry import DryDevice, Hardware
from engine.runtime.group.group import Group

# Each module exports a `BACKEND`, and is imported on first use.
BACKENDS = {
    "cpu": "engine.targets.cpu",
    "cuda": "engine.targets.nvidia",
    "vulkan": "engine.targets.vulkan",
    "opencl": "engine.targets.opencl",
}


def backend(name: str) -> Backend:
    """Of a kind of device, a device or a group."""
    found: Backend = importlib.import_module(BACKENDS[name.partition(":")[0]]).BACKEND
    return found


def baselines() -> dict[str, Options]:
    """What can be compiled for with no device, by name."""
    every = map(backend, BACKENDS)
    return {name: Options(x, target) for x in every for name, target in x.baselines.items()}


@functools.cache
def canonical(name: str) -> str:
    """The name in its one spelling: cpu, cpu:1, cuda:0. It need not exist.

    cuda:0.1 and up are further logical devices on that card. See `placement` for groups' names.
    """
    if name == META:
        return name
    if is_group(name):
        return _canonical_group(members(name)) + _canonical_rows(name)
    if name.endswith(DRY):
        return ("cpu:0" if (real := canonical(name.rstrip(DRY))) == "cpu" else real) + DRY
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,7})(?:\.([0-9]{1,4}))?)?", name)
    if not match or match[1] not in BACKENDS:
        kinds = ", ".join(BACKENDS)
        raise DeviceError(f"{name!r} is not a device; use one of {kinds}, or an index as in cuda:0")
    logical = f".{int(match[3])}" if int(match[3] or 0) else ""
    spelled = f"{match[1]}:{int(match[2] or 0)}{logical}"
    return "cpu" if spelled == "cpu:0" else spelled


def _canonical_group(names: list[str]) -> str:
    """Every member has its index, so that a group's kind too is what precedes the first colon."""
    devices, _, ranks = zip(*(name.partition("@") for name in names), strict=True)
    spelled = ["cpu:0" if canonical(name) == "cpu" else canonical(name) for name in devices]
    if len({(name.partition(":")[0], is_dry(name)) for name in spelled}) > 1:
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


def _canonical_rows(name: str) -> str:
    """A single row, or rows of one, are no mesh."""
    count, width = len(members(name)), name.partition("/")[2] or "1"
    if not re.fullmatch("[1-9][0-9]{0,6}", width) or count % int(width):
        raise DeviceError(f"{count} devices make no rows of {width}; give a number that divides it")
    return f"/{width}" if 1 < int(width) < count else ""


def own(name: str) -> list[Device]:
    """The device, or those of the group's that this process has."""
    return holder(name).devices if is_group(name) else [get(name)]


def holder(name: str) -> Any:
    """The device or the group: what can `upload` and `download`."""
    return group(name) if is_group(name) else get(name)


@functools.cache
def group(name: str) -> Group:
    """By its canonical name."""
    return Group(name, get, backend(name).connect, backend(name).link_sums)


def get(name: str) -> Device:
    return _open(canonical(name))


@functools.cache
def _open(name: str) -> Device:
    if name == META:
        raise no_values()
    kind, _, index = name.partition(".")[0].partition(":")
    if (limit := settings.target_limit()) and limit not in (known := baselines()):
        raise DeviceError(f"ENGINE_TARGET is {limit!r}; unset it, or use one of {', '.join(known)}")
    if is_dry(name):
        return DryDevice(name, _stood_for(kind, name.rstrip(DRY)))
    if kind != "cpu" and int(index) >= (found := backend(kind).count()):
        raise DeviceError(f"there is no {name}: this machine has {found} {kind} devices")
    return backend(kind).open_device(name, int(index or 0))


def _stood_for(kind: str, name: str) -> Hardware:
    """That device; or if it is absent, the first of its kind, or else a typical one."""
    if not (found := count(kind)):
        if typical := backend(kind).typical:
            return typical
        target = next(iter(backend(kind).baselines.values()))
        return Hardware(
            {"name": "ordinary GPU with this host's memory"}, target, get("cpu").memory()[1]
        )
    real = get(name if int(re.split("[:.]", name)[1]) < found else kind)
    return Hardware(real.describe(), real.target, real.memory_within_limit()[1])


def _probe() -> tuple[list[str], dict[str, str]]:
    usable, missing = [], {}
    for kind in BACKENDS:
        try:
            usable += [canonical(f"{kind}:{index}") for index in range(backend(kind).count())]
        except DeviceError as error:
            missing[kind] = str(error)
    return usable, missing


def count(kind: str) -> int:
    """The usable devices of one back end. It starts no other."""
    try:
        return backend(kind).count()
    except DeviceError:
        return 0


def devices() -> list[str]:
    """The names of the usable devices. cpu:1 and up also work, each with buffers of its own."""
    return _probe()[0]


def missing_devices() -> dict[str, str]:
    """For each unusable back end, why, and how to mend it."""
    return _probe()[1]
