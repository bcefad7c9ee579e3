"""Host memory: how much there is, and aligned blocks of it."""

import contextlib
import ctypes
import mmap
import os
import re
import sys
from pathlib import Path

from engine.base import cgroups

_ALIGNMENT, _HUGE_PAGE = 64, 2 << 20


def host_memory() -> tuple[int, int]:
    """The free and the total bytes of the machine or its container. On macOS all counts as free."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[2], status[1]
    free = total = sys.maxsize
    with contextlib.suppress(OSError, ValueError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            free = int(found[1]) * 1024
    for group_free, group_total in cgroups.memory():
        free, total = min(free, group_free), min(total, group_total)
    return min(free, total), total


class Allocation:
    """Raises MemoryError or OSError if the system has no room."""

    __slots__ = ("_owner", "address")

    def __init__(self, nbytes: int) -> None:
        alignment = _HUGE_PAGE if nbytes >= _HUGE_PAGE else _ALIGNMENT
        self._owner: mmap.mmap | bytearray
        if alignment == _ALIGNMENT:
            self._owner = bytearray(nbytes + alignment)
        elif sys.platform == "win32":
            self._owner = mmap.mmap(-1, nbytes + alignment)
        else:
            self._owner = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._owner))
        self.address = -(-start // alignment) * alignment
        if sys.platform == "linux" and isinstance(self._owner, mmap.mmap):
            # Huge pages spare the TLB, but one for the tail would be mostly waste.
            whole = self.address - start + nbytes // _HUGE_PAGE * _HUGE_PAGE
            with contextlib.suppress(AttributeError, OSError):
                self._owner.madvise(mmap.MADV_HUGEPAGE, 0, whole)
                self._owner.madvise(mmap.MADV_NOHUGEPAGE, whole)
