"""Aligned blocks of host memory."""

import contextlib
import ctypes
import mmap

_ALIGNMENT, _HUGE_PAGE = 64, 2 << 20


class Block:
    """Raises MemoryError or OSError if the system has no room."""

    __slots__ = ("_owner", "address")

    def __init__(self, nbytes: int) -> None:
        alignment = _HUGE_PAGE if nbytes >= _HUGE_PAGE else _ALIGNMENT
        self._owner: mmap.mmap | bytearray
        if alignment == _ALIGNMENT:
            self._owner = bytearray(nbytes + alignment)
        elif hasattr(mmap, "MAP_PRIVATE"):
            self._owner = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # huge pages spare the TLB
                self._owner.madvise(mmap.MADV_HUGEPAGE)
        else:
            self._owner = mmap.mmap(-1, nbytes + alignment)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._owner))
        self.address = -(-start // alignment) * alignment
