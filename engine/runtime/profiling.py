"""Counts and times of what the engine compiles, launches and allocates."""

from __future__ import annotations

import contextlib
import gc
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from engine.base.errors import EngineError


@dataclass(frozen=True)
class Record:
    """One timed launch. `bytes` is the least that it must read and write."""

    name: str  # the kind of kernel, and its sizes
    origin: str  # the modules that it came from
    device: str
    start: float  # on the clock of time.perf_counter
    seconds: float
    flops: int
    bytes: int

    def __str__(self) -> str:
        seconds = max(self.seconds, 1e-9)
        return (
            f"{self.name:<44} {seconds * 1e6:10.1f} us {self.flops / seconds / 1e9:10.1f} GFLOP/s "
            f"{self.bytes / seconds / 1e9:8.1f} GB/s  {self.origin}"
        ).rstrip()


@dataclass(eq=False)
class Profile:
    timed: bool = False
    kernels: int = 0  # launched
    compiled: int = 0  # kernels found in no cache
    flops: int = 0  # of the launched kernels
    peak_bytes: int = 0  # above the start
    sent_bytes: dict[str, int] = field(default_factory=dict)  # to other devices, by sender
    records: list[Record] = field(default_factory=list)
    _bytes: int = field(default=0, repr=False)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timed launches in the JSON format that Perfetto and Chrome open."""
        if not self.timed:
            raise EngineError("this profile has no times; use engine.profile(timed=True)")
        tracks = {
            name: n for n, name in enumerate(dict.fromkeys(r.device for r in self.records), 1)
        }
        events: list[dict[str, object]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
            for name, track in tracks.items()
        ]
        for record in self.records:
            seconds = max(record.seconds, 1e-9)
            rates = {"GFLOP/s": record.flops / seconds / 1e9, "GB/s": record.bytes / seconds / 1e9}
            events.append(
                {
                    "ph": "X",
                    "name": f"{record.origin}: {record.name}" if record.origin else record.name,
                    "pid": 1,
                    "tid": tracks[record.device],
                    "ts": (record.start - self.records[0].start) * 1e6,
                    "dur": record.seconds * 1e6,
                    "args": {"flops": record.flops, "bytes": record.bytes, **rates},
                }
            )
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


active: list[Profile] = []


@contextlib.contextmanager
def profile(timed: bool = False, trace: str | os.PathLike[str] | None = None) -> Iterator[Profile]:
    """Count the work inside the block.

    With `timed`, kernels run one by one and fill `records`. `trace` also times them, and names a
    file for Perfetto that is written when the block ends.
    """
    if trace is not None and not Path(trace).parent.is_dir():
        raise EngineError(f"cannot write the trace {trace}: make its folder first")
    gc.collect()  # or old garbage, freed inside the block, would hide new bytes
    active.append(current := Profile(timed or trace is not None))
    try:
        yield current
    finally:
        active.remove(current)
        if trace is not None:
            current.export_chrome_trace(trace)


def note_bytes(change: int) -> None:
    for current in active:
        current._bytes += change
        current.peak_bytes = max(current.peak_bytes, current._bytes)


def note_sent(device: str, nbytes: int) -> None:
    for current in active:
        current.sent_bytes[device] = current.sent_bytes.get(device, 0) + nbytes
