"""A device that makes plans and runs none. It has no memory, and every value on it reads as 0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from engine.ir.target import Target
from engine.runtime.device import Device, Executable, Memory, Span
from engine.runtime.plan import Plan


class Hardware(NamedTuple):
    """What a dry device stands for."""

    facts: dict[str, str]  # as `describe` gives them
    target: Target
    nbytes: int


class _Idle(Executable):
    def __init__(self, launches: int) -> None:
        self._launches = launches

    def run(self, slots: Sequence[Memory], workspace: Memory) -> None:
        pass

    def run_timed(self, slots: Sequence[Memory], workspace: Memory) -> list[float]:
        return [0.0] * self._launches


class DryDevice(Device):
    def __init__(self, name: str, hardware: Hardware) -> None:
        super().__init__(name, hardware.target)
        self._hardware = hardware

    def describe(self) -> dict[str, str]:
        return self._hardware.facts

    def memory(self) -> tuple[int, int]:
        return max(self._hardware.nbytes - self.used_bytes, 0), self._hardware.nbytes

    def acquire(self, nbytes: int) -> int:
        return 0

    def free(self, handle: int) -> None:
        pass

    def write(self, memory: Memory, array: NDArray[Any], offset: int = 0) -> None:
        pass

    def read(self, memory: Memory, array: NDArray[Any], offset: int = 0) -> None:
        array[...] = 0

    def copy(self, destination: Span, source: Span) -> None:
        pass

    def load(self, plan: Plan) -> Executable:
        return _Idle(len(plan.launches))

    def synchronize(self) -> None:
        pass
