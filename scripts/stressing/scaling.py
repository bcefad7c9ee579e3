"""Measures a reader's CPU time and memory on some data, and on ten times as much. For Linux."""

import multiprocessing
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from stressing.readers import READERS, sandbox

ROUNDS = 2


@dataclass(frozen=True)
class Cost:
    file_bytes: int
    seconds: float  # The least of the rounds.
    peak_bytes: int  # Resident, above the start, in the first round.


def costs(name: str) -> list[Cost]:
    """Each in a new process, which has no freed memory to use again."""
    reader = READERS[name]
    with (
        sandbox() as scratch,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        paths = []
        for count in (reader.few, reader.many, 10 * reader.many):
            (folder := scratch / str(count)).mkdir()
            paths.append(reader.write(folder, count))
        return [pool.apply(_cost, (name, paths[0], path)) for path in paths[1:]]


def _cost(name: str, small: Path, path: Path) -> Cost:
    read, times, peaks = READERS[name].read, [], []
    with sandbox() as scratch:
        read(small)  # Imports what the reader needs.
        for _ in range(ROUNDS):
            shutil.rmtree(scratch / "cache", ignore_errors=True)
            Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
            resident, began = _peak_bytes(), time.process_time()
            read(path)
            times.append(time.process_time() - began)
            peaks.append(_peak_bytes() - resident)
    size = sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())
    return Cost(size, min(times), peaks[0])


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
