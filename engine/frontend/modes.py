"""The per-thread modes that change what an operation builds. `jit` keeps a plan for each."""

import threading

from engine.base.dtypes import DType, float32
from engine.graph.node import grad_mode


class _Modes(threading.local):
    autocast: tuple[tuple[str, DType], ...] = ()  # (device type, dtype), where it is enabled
    default_dtype: DType = float32
    default_device: str | None = None  # None leaves it to ENGINE_DEVICE
    outer_devices: tuple[str | None, ...] = ()  # to go back to, after each `with device`
    tuning: bool = False
    variant: int = 0  # which of each product's templates to use; for tests and the fuzzer
    anomalies: bool = False  # whether backward passes look for NaN
    dynamic: bool = True  # whether plans may take extents at run time; set on the class, for all
    matmul_precision: str = "highest"  # likewise for all


modes = _Modes()


def snapshot() -> tuple[object, ...]:
    return (
        *(grad_mode.enabled, modes.autocast, modes.default_dtype, modes.default_device),
        *(modes.tuning, modes.variant, modes.dynamic, modes.anomalies, modes.matmul_precision),
    )
