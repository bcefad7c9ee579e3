"""Times contenders in turns, so that all meet the same load and the same clock speed."""

import ctypes
import gc
import math
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

import engine
from zoo.base.errors import ZooError

SAMPLE_SECONDS = 0.1
# Thread pools spin for a while after their work, on the cores that the next contender needs.
SETTLE_SECONDS = 0.15


@dataclass(frozen=True)
class Options:
    device: str
    dtype: str
    rounds: int
    compiled: bool
    batch_size: int | None = None
    epochs: float | None = None
    data: str | None = None
    sizes: Sequence[tuple[int, int, int]] = ()
    kernels: int = 10
    vocabulary: int | None = None
    model: str | None = None
    quantize: str | None = None
    llama_bench: str | None = None
    clients: int | None = None
    requests: int | None = None
    lora: bool = False
    steps: int | None = None
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    kv_cache_dtype: str = "auto"
    draft: str | None = None
    llama_server: str | None = None

    @cached_property
    def peer(self) -> str:
        """PyTorch's name for the same hardware."""
        if not self.device.startswith(("opencl", "vulkan")):
            return self.device
        facts = engine.device_info(self.device)
        if facts["type"] == "CPU":
            return "cpu"
        for index in range(torch.cuda.device_count()):
            if torch.cuda.get_device_name(index) == facts["name"]:
                return f"cuda:{index}"
        raise ZooError(f"PyTorch cannot use {facts['name']}, so there is nothing to compare with.")

    @property
    def on_gpu(self) -> bool:
        return self.peer.startswith("cuda")


@dataclass
class Contender:
    name: str  # It starts with the library's: zoo, torch or numpy.
    run: Callable[[], Any]
    outputs: list[np.ndarray] = field(default_factory=list)  # Of the first runs.
    samples: list[float] = field(default_factory=list)  # Seconds a run.
    first_seconds: float = math.nan
    peak_bytes: int | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    def time(self, options: Options, repeats: int = 1) -> tuple[float, Any]:
        """The seconds a run, with the device's work included, and the last run's output."""
        self._wait(options)
        start = time.perf_counter()
        for _ in range(repeats):
            output = self.run()
        self._wait(options)
        return (time.perf_counter() - start) / repeats, output

    def _wait(self, options: Options) -> None:
        if self.name.startswith("zoo"):
            engine.synchronize(options.device)
        elif options.on_gpu:
            torch.cuda.synchronize(options.peer)


def keep_freed_memory() -> None:
    """As the allocators that PyTorch's tuning guide advises do.

    By default glibc returns each large tensor to the system, and the page faults of the next one
    can double the time of PyTorch's step on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # the numbers of mallopt's settings
        for setting, value in ((trim_threshold, -1), (most_mappings, 0)):
            ctypes.CDLL(None).mallopt(setting, value)


def race(contenders: Sequence[Contender], options: Options, checked_runs: int = 2) -> None:
    """Fills in each contender's outputs, first run, peak memory and samples."""
    repeats = [_warm_up(contender, options, checked_runs) for contender in contenders]
    for _ in range(options.rounds):
        for contender, count in zip(contenders, repeats, strict=True):
            if not options.on_gpu:
                time.sleep(SETTLE_SECONDS)
            contender.samples.append(contender.time(options, count)[0])


def disagreement(ours: Contender, other: Contender) -> float:
    """The largest difference between the outputs, as a share of the largest value."""
    expected = np.stack(other.outputs)
    return float(np.abs(np.stack(ours.outputs) - expected).max() / np.abs(expected).max())


def _warm_up(contender: Contender, options: Options, runs: int) -> int:
    """Returns how many runs make a sample."""
    with engine.profile() as profile:
        gc.freeze()  # or each collection would also walk the other contenders' objects
        contender.first_seconds, output = contender.time(options)
        gc.unfreeze()
    seconds = contender.first_seconds
    contender.outputs.append(_to_numpy(output))
    for _ in range(runs - 1):
        seconds, output = contender.time(options)
        contender.outputs.append(_to_numpy(output))
    if contender.name.startswith("zoo"):  # A plan takes its memory on its first run, and keeps it.
        contender.peak_bytes = profile.peak_bytes
    elif contender.name.startswith("torch") and (options.on_gpu or runs > 1):
        contender.peak_bytes = _torch_peak_bytes(contender, options)
    return math.ceil(SAMPLE_SECONDS / seconds)


def _torch_peak_bytes(contender: Contender, options: Options) -> int:
    """Of a warm run, above what was allocated at its start."""
    if options.on_gpu:
        torch.cuda.reset_peak_memory_stats(options.peer)
        before = torch.cuda.memory_allocated(options.peer)
        contender.time(options)
        return torch.cuda.max_memory_allocated(options.peer) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        contender.run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(np.cumsum([0, *(event.nbytes() for event in events)]).max())


def _to_numpy(output: Any) -> np.ndarray:
    if isinstance(output, engine.Tensor | torch.Tensor):
        return np.array(output.detach().float().cpu().numpy())
    return np.array(output)
