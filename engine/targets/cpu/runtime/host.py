"""Detecting what this machine's processor can do."""

import dataclasses
import functools

import llvmlite.binding as llvm

from engine.base import settings
from engine.base.errors import DeviceError
from engine.ir.target import Target

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = "+avx,+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512vl,+avx512bw,+avx512dq"
BASELINES = {
    "avx2": Target(_X86, "x86-64-v3", _AVX2, vector_bytes=32),
    "avx512": Target(_X86, "x86-64-v4", _AVX512, vector_bytes=64, registers=32),
    "avx512_bf16": Target(_X86, "x86-64-v4", f"{_AVX512},+avx512bf16", 1, 64, registers=32),
    "neon": Target(_ARM, "generic", "+neon", registers=32),
}


@functools.cache
def native_target() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot read them on every system; the processor's name implies them
        features = ""
    triple = llvm.get_process_triple()
    if "-windows-" in triple:  # the same calling convention, in a format that LLVM links in memory
        triple += "-elf"
    target = Target(triple, llvm.get_host_cpu_name(), features)
    if can_run(BASELINES["avx512"], target):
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
    if name not in BASELINES:
        return host
    if not can_run(BASELINES[name], host):
        raise DeviceError(f"ENGINE_TARGET is {name}, which this {host.processor} cannot run")
    return dataclasses.replace(BASELINES[name], triple=host.triple)
