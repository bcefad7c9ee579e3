"""The copy engine's loads. Each spoils its destination at once, and its mbarrier lands it."""

import numpy as np

from tests.engine.emulation import visibility
from tests.engine.emulation.machine import WARP
from tests.engine.emulation.memory import Fault, swizzled, tensor_map_address
from tests.engine.emulation.ptx import mbarriers, tensor_maps

_CHUNK = 16  # bytes
_BOX_ALIGNMENT = 128  # bytes, in shared memory


def _start(block, barrier, addresses, chunks):
    block.shared.poison(addresses, _CHUNK, _CHUNK)
    visibility.overwrite_in_bulk(block, addresses, _CHUNK)
    mbarriers.at(block, barrier).copies.append((addresses, chunks))


def _load_bytes(destination, source, size, barrier):
    def step(warp, registers):
        block, operands = warp.block, (destination[0], source[0], size, barrier[0])
        for to, start, nbytes, place in mbarriers.by_lane(warp, *operands):
            if nbytes <= 0 or nbytes % _CHUNK:
                raise Fault(f"a bulk copy of {nbytes} bytes is no multiple of {_CHUNK}")
            offsets = np.arange(0, nbytes, _CHUNK)
            chunks = block.buffer_at(start).read(start + offsets, _CHUNK, _CHUNK)
            _start(block, place, to + offsets, chunks)

    return step


def _create_policy(result):
    def step(warp, registers):
        registers[result.slot] = np.zeros((WARP, 1), np.int64)

    return step


def _load_bytes_with_hint(destination, source, size, barrier, policy):
    return _load_bytes(destination, source, size, barrier)


def _tensor_at(block, address, rank, im2col):
    maps = {tensor_map_address(n): x for n, x in enumerate(block.launch.tensor_maps)}
    if (tensor := maps.get(address)) is None:
        raise Fault(f"there is no tensor map at {address:#x}")
    if len(tensor.sizes) != rank or bool(tensor.corners) != im2col:
        raise Fault(f"the instruction's rank or mode is not that of {tensor}")
    tensor_maps.check(tensor)
    return tensor


def _load_tensor(destination, source, barrier, shifts=(), *, rank, im2col):
    (tensor_map, corner), rank = source, int(rank)
    if len(corner) != rank or len(shifts) != (rank - 2 if im2col else 0):
        raise Fault(f"{len(corner)} coordinates and {len(shifts)} offsets do not suit rank {rank}")
    operands = destination[0], tensor_map, barrier[0], *corner, *shifts

    def step(warp, registers):
        block = warp.block
        for to, address, place, *numbers in mbarriers.by_lane(warp, *operands):
            if to % _BOX_ALIGNMENT:
                raise Fault(f"a box at {to} is not aligned to {_BOX_ALIGNMENT}")
            tensor = _tensor_at(block, address, rank, bool(im2col))
            if im2col:
                lines = tensor_maps.pixel_lines(tensor, numbers[:rank], numbers[rank:])
            else:
                lines = tensor_maps.box_lines(tensor, numbers)
            data = tensor_maps.read(tensor, block.buffers[tensor.buffer], numbers[0], lines)
            count, nbytes = data.shape
            starts = to + np.arange(count) * (tensor.swizzle or nbytes)  # even of shorter lines
            addresses = (starts[:, None] + np.arange(0, nbytes, _CHUNK)).ravel()
            _start(block, place, swizzled(addresses, tensor.swizzle), data.reshape(-1, _CHUNK))

    return step


_SPACES, _COMPLETION = r"\.shared::cluster\.global", r"\.mbarrier::complete_tx::bytes"
RULES = {
    rf"cp\.async\.bulk{_SPACES}{_COMPLETION}": _load_bytes,
    rf"cp\.async\.bulk{_SPACES}{_COMPLETION}\.L2::cache_hint": _load_bytes_with_hint,
    r"createpolicy\.fractional\.L2::evict_first\.b64": _create_policy,
    rf"cp\.async\.bulk\.tensor\.(?P<rank>[1-5])d{_SPACES}(\.tile|(?P<im2col>\.im2col))?"
    rf"{_COMPLETION}": _load_tensor,
}
