"""Turns the names that users give for devices and precisions into the engine's."""

import logging
import os
import platform
import re
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import engine
from engine import distributed
from zoo.base.errors import SharedError, ZooError, suggest
from zoo.devices import ranks
from zoo.devices.placement import Placement

DTYPES = {"fp32": engine.float32, "bf16": engine.bfloat16, "fp16": engine.float16}
# What a training run computes in, outside the products that fp8 narrows.
TRAINING_DTYPES = DTYPES | {"fp8": engine.bfloat16}
CPU_DEVICES = 16  # A host stands in for so many devices, or for one a core if that is more.

log = logging.getLogger(__name__)


def choose_device(name: str) -> str:
    """The full name of a usable device. "auto" is an NVIDIA card, another GPU, or the CPU."""
    if re.fullmatch(r"cpu(:\d{1,3})?", name):
        return name
    if name in ("auto", "cuda", "cuda:0") and engine.cuda.is_available():
        return "cuda:0"
    if logical := re.fullmatch(r"(\w+:\d+)(\.\d{1,3})", name):  # A further device on that card.
        return choose_device(logical[1]) + logical[2]
    usable = engine.devices()  # Slow, since it opens every back end.
    if name == "auto":
        return _best_gpu(usable) or "cpu"
    for candidate in (name, f"{name}:0"):
        if candidate in usable:
            return candidate
    reason = engine.missing_devices().get(name.partition(":")[0])
    raise ZooError(
        f"the device {name!r} is not usable here"
        + (f" ({reason.rstrip('.')})" if reason else "")
        + f". Pass --device with one of: {', '.join(usable)}."
    )


def _best_gpu(names: list[str]) -> str | None:
    """A discrete card, then one with matrix units, then the first.

    Never a driver that runs on the CPU, which is slower than our own code for it.
    """
    merits = {}
    for name in (name for name in names if _kind(name) != "cpu"):
        try:
            facts = engine.device_info(name)
        except engine.DeviceError as error:
            log.warning("Passing over a device that does not start: %s", error)
            continue
        if facts["type"] == "GPU":
            merits[name] = facts["discrete"] == "yes", facts["matrix units"] != "none"
    return max(merits, key=merits.__getitem__, default=None)


def choose_devices(names: str) -> str:
    """As `choose_device`, for each of a list with commas."""
    return ",".join(choose_device(name.strip()) for name in names.split(","))


def choose_placement(device: str, count: int | None = None, strategy: str = "data") -> Placement:
    """On `count` devices of this process: those from `device` on, or the first of a list."""
    if Placement(device).is_dry:
        return Placement(",".join(distributed.dry_devices(device, count or 1)), strategy)
    names = choose_devices(device).split(",")
    if count not in (None, len(names)):
        names = _take(names, count)
    return Placement(str(engine.device(",".join(names))), strategy)


def placement_for_use(device: str | None, count: int | None, kind: str | None) -> Placement:
    """To run a model of that kind. A language model's layers are split, and another's batches."""
    return choose_placement(device or "auto", count, "tensor" if kind == "decoder" else "data")


def job_placement(device: str, strategy: str) -> Placement:
    """On one device of each rank: the first that it sees and that no rank before it has taken."""
    names = choose_devices(device).split(",")
    seen = names[:1] if _kind(names[0]) == "cpu" else _candidates(names)
    own = {distributed.hardware_id(name): name for name in seen}
    everyone = distributed.all_gather_object((platform.node(), _kind(names[0]), list(own)))
    taken: list[str] = []
    for rank, (host, kind, offered) in enumerate(everyone):
        if kind != everyone[0][1]:
            raise SharedError(
                f"rank {rank} on {host} would compute on {kind}, and rank 0 on {everyone[0][1]}. "
                "Give each rank a card, and run `zoo doctor` on the host that finds none."
            )
        free = [each for each in offered if each not in taken]
        if offered[1:] and not free:  # The ranks of a host with one card share it.
            raise SharedError(
                f"rank {rank} on {host} has only {len(offered)} devices to choose from, and other "
                "ranks have taken them. Start fewer ranks on each host, or let them see more cards."
            )
        taken.append((free or offered)[0])
    devices = distributed.world_devices(own[taken[distributed.get_rank()]])
    return Placement(",".join(devices), strategy, ranks.core_sharers())


def _take(names: list[str], count: int) -> list[str]:
    found, need = _candidates(names), f"--devices is {count}"
    if count <= len(found):
        return found[:count]
    if names[1:]:
        raise ZooError(f"{need}, but --device lists only {len(found)}. Lower it, or list more.")
    listed = f"{found[0]} to {found[-1]}" if found[1:] else found[0]
    raise ZooError(
        f"{need}, but from {names[0]} on this machine has only {len(found)} ({listed}). "
        "Lower it, or use more hosts with mpirun. `zoo train --dry-run` takes any count."
    )


def _candidates(names: list[str]) -> list[str]:
    """A list as it is; or one device, and those like it that follow."""
    if names[1:] or "." in names[0]:
        return names
    first = engine.device(names[0])
    if first.type == "cpu":
        most = max(CPU_DEVICES, os.cpu_count() or 1)
        return [f"cpu:{(first.index or 0) + number}" for number in range(most)]
    if first.type == "cuda":
        return [f"cuda:{index}" for index in range(first.index or 0, engine.cuda.device_count())]
    usable, kind = engine.devices(), _make(names[0])
    following = (each for each in usable[usable.index(names[0]) :] if each.startswith(first.type))
    return [each for each in following if _make(each) == kind]


def _make(name: str) -> tuple[str, ...]:
    """Equal for devices that can share a run."""
    facts = engine.device_info(name)
    return facts["type"], facts["discrete"], facts["matrix units"]


def choose_dtype(name: str | None, device: str, known: Collection[str] = DTYPES) -> str:
    """One of `known`. "auto", or no name, is the fast one of a device that has been chosen.

    That is bf16 or else fp16, if its matrix units take one. Other devices emulate both.
    """
    name = (name or "auto").lower()
    if name == "auto":
        return _fast_dtype(device)
    if name in TRAINING_DTYPES and name not in known:
        raise ZooError(f"{name} is a dtype for training only. Use bf16.")
    if name not in known:
        raise ZooError(f"there is no dtype {name!r}. {suggest(name, ['auto', *known])}")
    return name


def _fast_dtype(device: str) -> str:
    """A dry run may name a card that this machine lacks."""
    if _kind(device) == "cuda":
        cards = map(int, re.findall(r"cuda:(\d+)", device) or [0])
        present = (index for index in cards if index < engine.cuda.device_count())
        lacks = not all(engine.cuda.is_bf16_supported(False, index) for index in present)
        return "fp16" if lacks else "bf16"
    if _kind(device) != "vulkan" or "vulkan" in engine.missing_devices():
        return "fp32"
    facts = engine.device_info(device)
    units = facts["matrix units"] if facts["type"] == "GPU" else ""
    return "bf16" if "bfloat16" in units else "fp16" if "float16" in units else "fp32"


def precision(device: str, dtype: str) -> AbstractContextManager[Any]:
    """The context in which a model with float32 weights computes in `dtype`."""
    if (dtype := choose_dtype(dtype, device, TRAINING_DTYPES)) == "fp32":
        return nullcontext()
    return engine.autocast(_kind(device), dtype=TRAINING_DTYPES[dtype])


def _kind(device: str) -> str:
    return re.split("[:,]", device)[0]
