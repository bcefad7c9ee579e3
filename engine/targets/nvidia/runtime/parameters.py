"""One launch's parameters in host memory, in the form that the driver reads."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_uint, c_uint64, c_void_p
from typing import Any

from engine.base.expr import round_up
from engine.ir.program import TensorMap
from engine.runtime.plan import Launch
from engine.targets.nvidia.runtime.driver import Driver

_MAP_BYTES = 128  # of an encoded tensor map, and its alignment
_MAP_TYPES = {"uint8": 0, "int8": 0, "float16": 6, "float32": 7, "bfloat16": 9}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NOT_INTERLEAVED, _FETCH_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS, in its first version."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("extra", c_void_p),
    )


def _array(kind: Any, values: Sequence[int]) -> Any:
    return (kind * len(values))(*values)


class Parameters:
    """The driver copies the values when it is given them, so they may change straight after."""

    def __init__(self, launch: Launch, function: int) -> None:
        self.launch = launch
        self._words = _array(c_int64, [0] * len(launch.slots) + list(launch.constants))
        self._maps = ctypes.create_string_buffer(_MAP_BYTES * (len(launch.tensor_maps) + 1))
        first_map = round_up(ctypes.addressof(self._maps), _MAP_BYTES)
        self._map_places = [first_map + _MAP_BYTES * n for n in range(len(launch.tensor_maps))]
        word_places = [ctypes.addressof(self._words) + 8 * n for n in range(len(self._words))]
        self._places = _array(c_void_p, word_places + self._map_places)
        grid, block = (launch.blocks, 1, 1), (launch.threads, 1, 1)
        places = ctypes.addressof(self._places)
        self.node = _KernelNode(function, grid, block, launch.shared_bytes, places, None)

    def bind(self, driver: Driver, addresses: Sequence[int]) -> None:
        """Point the launch at the address of each of the plan's slots."""
        buffers = [addresses[slot] for slot in self.launch.slots]
        for description, place in zip(self.launch.tensor_maps, self._map_places, strict=True):
            if (address := buffers[description.buffer]) != self._words[description.buffer]:
                _encode(driver, description, address, place)
        self._words[: len(buffers)] = buffers

    def start(self, driver: Driver, stream: int) -> None:
        node = self.node
        shape = *node.grid, *node.block, node.shared_bytes
        driver.call("cuLaunchKernel", node.function, *shape, stream, node.parameters, None)


def _encode(driver: Driver, description: TensorMap, address: int, place: int) -> None:
    tensor = (
        *(_MAP_TYPES[description.dtype], len(description.sizes), address + description.offset),
        *(_array(c_uint64, description.sizes), _array(c_uint64, description.strides)),
    )
    traversal = (
        *(_array(c_uint, description.steps), _NOT_INTERLEAVED, _SWIZZLES[description.swizzle]),
        *(_FETCH_128_BYTES, _FILL_WITH_ZEROS),
    )
    if description.corners:
        box = *(_array(c_int, corner) for corner in description.corners), *description.box
        driver.call("cuTensorMapEncodeIm2col", place, *tensor, *box, *traversal)
    else:
        sides = _array(c_uint, description.box)
        driver.call("cuTensorMapEncodeTiled", place, *tensor, sides, *traversal)
