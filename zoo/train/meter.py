"""Measures a run's time, speed, memory and arithmetic, apart from its evaluating and saving."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import engine
from engine import distributed
from zoo.config.sections import TrainConfig
from zoo.devices.hardware import TRAINING_DTYPES
from zoo.devices.placement import Placement

LAP_SECONDS = 1.0  # The speed is logged at most so often.
_PRODUCT_SIDES = {"cuda": 8192}  # A square product that reaches the device's peak.
_PRODUCT_SIDE = 1024
_PRODUCT_RUNS = 4
_SLOW_SECONDS = 0.2


class _Mark(NamedTuple):
    """A moment at which the device had finished every launched step."""

    step: int
    seconds: float
    flops: int


class Meter:
    def __init__(self, train: TrainConfig, placement: Placement, example_tokens: int) -> None:
        self._train, self._placement, self._example_tokens = train, placement, example_tokens
        self._peak = 0.0  # FLOP/s, of this process's devices.
        self._memory = self._memory_before = 0
        self._counts: Any = None  # The engine's profile, while the run trains.
        self.begin(0, 0.0)

    def begin(self, step: int, seconds: float) -> None:
        """With the steps and the seconds of the run before this process."""
        self._zero, self._paused_flops = time.perf_counter() - seconds, 0
        self._start = _Mark(step, seconds, 0)
        self._warm = self._start  # When the first step, which compiles, had ended.
        self._lap = self._latest = self._start

    @contextmanager
    def running(self) -> Iterator[None]:
        self._peak = self._find_peak()
        with engine.profile() as self._counts:
            self._memory_before = engine.memory_allocated(self._placement.device) * self._devices
            self.begin(self._start.step, self._start.seconds)
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        start, flops = time.perf_counter(), self._flops
        try:
            yield
        finally:
            self._zero += time.perf_counter() - start
            self._paused_flops += self._flops - flops

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._zero

    @property
    def marked_seconds(self) -> float:
        return self._latest.seconds

    @property
    def items_per_second(self) -> float | None:
        return self._rates(self._warm).get("items_per_second")

    def mark(self, step: int) -> None:
        self._latest = _Mark(step, self.seconds, self._flops - self._paused_flops)
        if self._warm == self._start:
            self._warm = self._lap = self._latest
        if self._counts:
            self._memory = (self._memory_before + self._counts.peak_bytes) // self._devices

    def lap(self, force: bool) -> dict[str, float]:
        """The speed since the last lap, or nothing if that was only a moment ago."""
        if not force and self._latest.seconds - self._lap.seconds < LAP_SECONDS:
            return {}
        rates, self._lap = self._rates(self._lap), self._latest
        return rates and {**rates, "memory_bytes": self._memory}

    def results(self) -> dict[str, float | None]:
        """A run of one step can give only the speed of that one."""
        rates = self._rates(self._warm) or self._rates(self._start)
        rates.pop("flops_per_second", None)
        return {
            "seconds": self._latest.seconds,
            "first_step_seconds": self._warm.seconds - self._start.seconds or None,
            **rates,
            "memory_bytes": self._memory or None,
        }

    def _rates(self, since: _Mark) -> dict[str, float]:
        steps, seconds = self._latest.step - since.step, self._latest.seconds - since.seconds
        if not (steps and seconds > 0):
            return {}
        items = steps * self._train.examples_per_step / seconds
        flops = (self._latest.flops - since.flops) / seconds
        if self._peak and not self._train.peak_tflops:  # It may have been timed on a busy device.
            self._peak = max(self._peak, flops)
        rates = {
            "items_per_second": items,
            "tokens_per_second": items * self._example_tokens,
            "flops_per_second": flops * distributed.get_world_size(),
            "peak_flops_share": self._peak and flops / self._peak,
        }
        return {name: rate for name, rate in rates.items() if rate}

    @property
    def _flops(self) -> int:
        return self._counts.flops if self._counts else 0

    @property
    def _devices(self) -> int:
        """Those of this process."""
        return self._placement.count // distributed.get_world_size()

    def _find_peak(self) -> float:
        if self._train.peak_tflops:
            return self._train.peak_tflops * 1e12 * self._devices
        device = self._train.device.partition(",")[0]
        if self._placement.count > 1:
            device = str(engine.zeros((), device=self._placement.device).shards()[0].device)
        is_shared = engine.device(device).type == "cpu"  # A host's CPU devices have the same cores.
        return _product_flops(device, self._train.dtype) * (1 if is_shared else self._devices)


@cache
def _product_flops(device: str, dtype: str) -> float:
    """The FLOP/s of a large matrix product, at best."""
    side = _PRODUCT_SIDES.get(engine.device(device).type, _PRODUCT_SIDE)
    matrix = engine.eye(side, dtype=TRAINING_DTYPES[dtype], device=device).realize()
    square = engine.jit(lambda x: x @ x, pure=True)
    best = 0.0
    for run in range(_PRODUCT_RUNS):
        engine.synchronize(device)
        start = time.perf_counter()
        square(matrix)
        engine.synchronize(device)
        best = max(best, 2 * side**3 / (seconds := time.perf_counter() - start))
        if run and seconds > _SLOW_SECONDS:  # The first run compiles.
            break
    return best
