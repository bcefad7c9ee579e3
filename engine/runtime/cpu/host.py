"""Detecting what this machine's processor can do."""

import dataclasses
import functools

import llvmlite.binding as llvm

from engine import settings
from engine.errors import DeviceError
from engine.target import NAMED, Target


@functools.cache
def native_target() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot read them on every system; the processor's name implies them
        features = ""
    triple = llvm.get_process_triple()
    if "-windows-" in triple:  # the same calling convention, in a format that LLVM links in memory
        triple += "-elf"
    target = Target("cpu", triple, llvm.get_host_cpu_name(), features)
    if can_run(NAMED["avx512"], target):
        return dataclasses.replace(target, vector_bytes=64, registers=32)
    if target.has("avx2"):
        return dataclasses.replace(target, vector_bytes=32)
    return dataclasses.replace(target, registers=32 if family(target) == "aarch64" else 16)


def family(target: Target) -> str:
    return target.triple.partition("-")[0].replace("arm64", "aarch64")


def can_run(wanted: Target, host: Target) -> bool:
    features = (feature[1:] for feature in wanted.features.split(",") if feature != "+neon")
    return family(wanted) == family(host) and all(map(host.has, features))


def chosen_target() -> Target:
    """The machine's own, or the older one that ENGINE_TARGET names."""
    name, host = settings.target_limit(), native_target()
    if name and name not in NAMED:
        raise DeviceError(f"ENGINE_TARGET is {name!r}; unset it, or use one of {', '.join(NAMED)}")
    if not name or NAMED[name].kind != "cpu":
        return host
    if not can_run(NAMED[name], host):
        raise DeviceError(f"ENGINE_TARGET is {name}, which this {host.processor} cannot run")
    return dataclasses.replace(NAMED[name], triple=host.triple)
