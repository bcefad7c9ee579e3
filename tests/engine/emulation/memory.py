"""Bytes that threads read and write, with each access checked for its range and alignment."""

import numpy as np

POISON = 0xFF  # in every byte, it is NaN in every float type
SHARED_START = 1024  # the address of a block's memory; the system has what lies below
BUFFER_BITS = 40  # of a global address that count bytes. The others say which buffer
_SIGN = -1 << 63


class Fault(Exception):
    """A kernel did what has no defined result on a card, or what the emulator does not know."""


def buffer_address(position):
    return position + 1 << BUFFER_BITS


def tensor_map_address(number):
    """Negative, so that it is never taken for a buffer's."""
    return ~number


def swizzled(addresses, span):
    """The swizzle of `span` bytes xors the number of a 16-byte chunk with the bits from 7 up."""
    return addresses ^ (addresses >> 3 & span - 16) if span else addresses


class Region:
    """A buffer, or a block's shared memory. An access takes a run of bytes at each address."""

    def __init__(self, name, data, start):
        self.name, self.data, self.start = name, data, start
        self._runs = {}

    def read(self, addresses, nbytes, alignment):
        """Gives bytes as [addresses, nbytes]."""
        offsets = self._offsets(addresses, nbytes, alignment)
        return self._every_run(nbytes)[offsets]

    def write(self, addresses, data, alignment):
        """`data` has a row for each address, of any type."""
        data = data.view(np.uint8)
        offsets = self._offsets(addresses, data.shape[-1], alignment)
        self._every_run(data.shape[-1])[offsets] = data

    def poison(self, addresses, nbytes, alignment):
        self.write(addresses, np.full(nbytes, POISON, np.uint8), alignment)

    def _every_run(self, nbytes):
        if nbytes not in self._runs:
            shape = max(len(self.data) - nbytes + 1, 0), nbytes
            self._runs[nbytes] = np.ndarray(shape, np.uint8, self.data, strides=(1, 1))
        return self._runs[nbytes]

    def _offsets(self, addresses, nbytes, alignment):
        offsets = np.subtract(addresses, self.start, dtype=np.int64)
        wrong = offsets & (_SIGN | alignment - 1) | (offsets > len(self.data) - nbytes)
        if np.count_nonzero(wrong):
            offset = int(offsets[wrong != 0][0])
            inside = 0 <= offset <= len(self.data) - nbytes
            reason = f"not aligned to {alignment}" if inside else "out of range"
            raise Fault(
                f"{nbytes} bytes at {offset} in {self.name} of {len(self.data)} bytes are {reason}"
            )
        return offsets
