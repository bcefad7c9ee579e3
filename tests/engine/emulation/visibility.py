"""Threads' accesses to shared memory, and who may see a write yet.

The order of the warps shows a missing barrier between them. It cannot show one between the lanes
of a warp, or a missing proxy fence, so each write leaves a mark until those come.
"""

import numpy as np

from tests.engine.emulation.memory import SHARED_START, Fault, Region

WHOLE_WARP = np.array([32])  # in place of lanes, for ldmatrix and stmatrix


def _marks(block):
    return Region("shared memory", np.zeros(len(block.shared.data), np.uint8), SHARED_START)


def write(warp, lanes, addresses, data, alignment):
    block = warp.block
    block.shared.write(addresses, data, alignment)
    warp.unsynchronized = warp.unsynchronized or _marks(block)
    block.unfenced = block.unfenced or _marks(block)
    writers = (lanes + 1).astype(np.uint8)[:, None].repeat(data[0].nbytes, 1)
    warp.unsynchronized.write(addresses, writers, 1)
    block.unfenced.write(addresses, writers, 1)


def read(warp, lanes, addresses, nbytes, alignment):
    data = warp.block.shared.read(addresses, nbytes, alignment)
    if warp.unsynchronized:
        writers = warp.unsynchronized.read(addresses, nbytes, 1)
        if (racing := ((writers != 0) & (writers != lanes[:, None] + 1)).any(1)).any():
            offset = addresses[racing][0] - SHARED_START
            raise Fault(f"another lane wrote shared memory at {offset}, with no warp barrier since")
    return data


def synchronize(warp):
    warp.unsynchronized = None


def fence(block):
    """Any thread's fence counts for all, as it may come before a barrier or after it."""
    block.unfenced = None


def overwrite_in_bulk(block, addresses, nbytes):
    """What the copy engine writes needs no fence, whatever was there before."""
    if block.unfenced:
        block.unfenced.write(addresses, np.zeros(nbytes, np.uint8), 1)


def require_fenced(block, offsets):
    if block.unfenced and (early := offsets[block.unfenced.data[offsets] != 0]).size:
        raise Fault(f"a thread wrote shared memory at {early[0]}, with no proxy fence since")
