"""Every environment variable that the engine reads, but for those of `launchers`."""

import math
import os
from pathlib import Path

import platformdirs

from engine.base import cgroups
from engine.base.errors import EngineError


def whole_number(name: str, default: int, least: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not text.isdecimal() or int(text) < least:
        raise EngineError(f"{name} is {text!r}; set it to a whole number, {least} or more")
    return int(text)


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return math.ceil(min(cores, cgroups.cores()))


def threads() -> int:
    """ENGINE_THREADS: the CPU's threads. The default is every core that the process may use."""
    return whole_number("ENGINE_THREADS", 0, least=1) or usable_cores()


def timeout() -> int:
    """ENGINE_TIMEOUT: the seconds (120) after which a silent rank or an exchange ends a job."""
    return whole_number("ENGINE_TIMEOUT", 120, least=1)


def set_threads(count: int) -> None:
    os.environ["ENGINE_THREADS"] = str(count)


def debug_level() -> int:
    """ENGINE_DEBUG: 1 traces each kernel with its rates, 2 adds its source, 3 every stage."""
    return whole_number("ENGINE_DEBUG", 0, least=0)


def default_device() -> str:
    """ENGINE_DEVICE: where new tensors go. The default is cpu."""
    return os.environ.get("ENGINE_DEVICE") or "cpu"


def target_limit() -> str:
    """ENGINE_TARGET: older features to compile for, such as avx2, sm_80 or moltenvk."""
    return os.environ.get("ENGINE_TARGET", "")


def cache_bytes() -> int:
    """ENGINE_CACHE_MB: about how many MiB (2048) the kernel cache may hold."""
    return whole_number("ENGINE_CACHE_MB", 2048, least=1) << 20


def cache_folder() -> Path:
    """ENGINE_CACHE: the folder of the kernel cache.

    OSError if there is no such place.
    """
    try:
        if chosen := os.environ.get("ENGINE_CACHE"):
            return Path(chosen).expanduser()
        base = os.environ.get("XDG_CACHE_HOME")  # platformdirs would ignore a relative one
        return Path(base or platformdirs.user_cache_dir(), "zoo", "engine").expanduser()
    except RuntimeError as error:  # a container's user may have no home
        raise FileNotFoundError(error) from None
