"""Counts and times of what the engine compiles, launches and allocates."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Record:
    """One timed launch. `bytes` is the least that it must read and write."""

    name: str
    seconds: float
    flops: int
    bytes: int

    def __str__(self) -> str:
        seconds = max(self.seconds, 1e-9)
        return (
            f"{self.name:<56} {seconds * 1e6:10.1f} us {self.flops / seconds / 1e9:10.1f} GFLOP/s "
            f"{self.bytes / seconds / 1e9:8.1f} GB/s"
        )


@dataclass(eq=False)
class Profile:
    timed: bool = False
    kernels: int = 0  # launched
    compiled: int = 0  # kernels found in no cache
    peak_bytes: int = 0  # above the start
    records: list[Record] = field(default_factory=list)
    _bytes: int = field(default=0, repr=False)


active: list[Profile] = []


@contextlib.contextmanager
def profile(timed: bool = False) -> Iterator[Profile]:
    """Count the work inside the block. With `timed`, kernels run one by one and fill `records`."""
    active.append(current := Profile(timed))
    try:
        yield current
    finally:
        active.remove(current)


def note_bytes(change: int) -> None:
    for current in active:
        current._bytes += change
        current.peak_bytes = max(current.peak_bytes, current._bytes)
