"""Where an NVIDIA card's time goes while a program runs freely: to which plans, or to waiting."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from ctypes import byref, c_float
from typing import Any, NamedTuple

from benchmarks.tables import duration, print_table
from engine.runtime.device import Memory
from engine.targets.nvidia.runtime.device import CudaDevice
from engine.targets.nvidia.runtime.executable import CudaExecutable

_SAMPLED = 32  # runs of a plan, of which one has its kernels timed
_LONG_WAIT = 0.005  # seconds


class Report(NamedTuple):
    plans: dict[str, list[float]]  # the seconds of each run
    waits: list[float]  # between two plans
    kernels: dict[tuple[str, str], list[float]]  # by plan and name, where they were sampled
    blocked: float  # seconds, that the host waited for results

    def print_plans(self, count: int) -> None:
        total = sum(map(sum, self.plans.values())) + sum(self.waits)
        long = [each for each in self.waits if each > _LONG_WAIT]
        print(
            f"  In {duration(total)} the card waited {sum(self.waits) / total:.0%} of the time for "
            f"the host: {sum(long) / total:.0%} in {len(long)} waits over {duration(_LONG_WAIT)}. "
            f"The host waited {self.blocked / total:.0%} for the card."
        )
        slowest = sorted(self.plans.items(), key=lambda item: -sum(item[1]))[:count]
        rows = [
            [name, str(len(x)), duration(sum(x) / len(x)), f"{sum(x) / total:.0%}"]
            for name, x in slowest
        ]
        print_table(["plan, by its largest kernel", "runs", "each", "share"], rows)

    def print_kernels(self, count: int, plans: int = 2) -> None:
        for plan in sorted(self.plans, key=lambda name: -sum(self.plans[name]))[:plans]:
            own = {name: x for (owner, name), x in self.kernels.items() if owner == plan}
            total = sum(map(sum, own.values()))
            slowest = sorted(own.items(), key=lambda item: -sum(item[1]))[:count]
            rows = [
                [name, duration(sum(x) / len(x)), f"{sum(x) / total:.1%}"] for name, x in slowest
            ]
            print_table([f"{plan}: one by one", "each", "share"], rows)


class Watch:
    """Puts an event before and after each plan that this process runs from now on."""

    def __init__(self) -> None:
        self._runs: list[tuple[Any, str, int, int]] = []
        self._names: dict[CudaExecutable, str] = {}
        self.start(False)
        plain, read = CudaExecutable.run, CudaDevice.download

        def run(executable: Any, slots: Sequence[Memory], workspace: Memory) -> None:
            name, context = self._name(executable), executable._context
            self._counts[name] += 1
            if self._samples and self._counts[name] % _SAMPLED == 1:
                times = executable.run_timed(slots, workspace)
                for launch, seconds in zip(executable._plan.launches, times, strict=True):
                    self._kernels[name, launch.name].append(seconds)
                return
            with context as driver:
                before, after = (driver.create("cuEventCreate", 0) for _ in range(2))
                driver.call("cuEventRecord", before, context.stream)
                plain(executable, slots, workspace)
                driver.call("cuEventRecord", after, context.stream)
            self._runs.append((context, name, before, after))

        def download(*arguments: Any) -> Any:
            start, result = time.perf_counter(), read(*arguments)
            self._blocked += time.perf_counter() - start
            return result

        CudaExecutable.run, CudaDevice.download = run, download

    def start(self, samples: bool) -> None:
        """Sampling the kernels makes the card wait."""
        self._samples, self._counts, self._kernels = samples, Counter(), defaultdict(list)
        self._runs, self._blocked = [], 0.0

    def report(self) -> Report:
        plans, waits, last = defaultdict(list), [], None
        for context, name, before, after in self._runs:
            plans[name].append(_between(context, before, after))
            waits += [_between(context, last, before)] if last else []
            last = after
        return Report(dict(plans), waits, dict(self._kernels), self._blocked)

    def _name(self, executable: Any) -> str:
        if executable not in self._names:
            launches = executable._plan.launches
            largest = max(launches, key=lambda launch: launch.flops).name if launches else "none"
            self._names[executable] = f"{len(launches)} with {largest}"
        return self._names[executable]


def _between(context: Any, first: int, second: int) -> float:
    with context as driver:
        driver.call("cuEventSynchronize", second)
        driver.call("cuEventElapsedTime", byref(milliseconds := c_float()), first, second)
    return milliseconds.value / 1000
