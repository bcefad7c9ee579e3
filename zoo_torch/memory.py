"""PyTorch's tensors as the engine's memory: in place on the same device, or else by copies."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from engine.runtime.device import BORROWED_ALIGNMENT, Borrowed, Device, Memory


def order_of(strides: Sequence[int]) -> tuple[int, ...]:
    """The dimensions from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


class Shared:
    """The engine works in PyTorch's own blocks, so only one allocator holds memory."""

    def __init__(self, device: Device, home: torch.device) -> None:
        self.device, self.home = device, home

    def of(self, tensor: torch.Tensor) -> Memory:
        if tensor.device != self.home or not tensor.is_contiguous():
            tensor = tensor.to(self.home).contiguous()
        if tensor.data_ptr() % BORROWED_ALIGNMENT:
            tensor = tensor.clone()
        return self.device.borrow(tensor.data_ptr(), tensor.nbytes, tensor)

    def new(self, nbytes: int, dtype: torch.dtype = torch.uint8) -> Memory:
        return self.of(torch.empty(max(nbytes // dtype.itemsize, 1), dtype=dtype, device=self.home))

    def tensor(self, memory: Memory, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """The value at the start of a block from `new`."""
        assert isinstance(memory, Borrowed)
        return memory.owner.new_empty(0).set_(memory.owner.untyped_storage(), 0, shape)

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """The engine's work in the block comes between PyTorch's before and after it."""
        stream = torch.cuda.current_stream(self.home).cuda_stream if self.home.type == "cuda" else 0
        self.device.wait_for(stream)
        try:
            yield
        finally:
            self.device.hold_up(stream)


class Copied(Shared):
    """For a device that PyTorch does not have its tensors on."""

    def of(self, tensor: torch.Tensor) -> Memory:
        flat = tensor.detach().cpu().contiguous().reshape(-1)
        return self.device.upload(flat.view(torch.uint8).numpy())

    def new(self, nbytes: int, dtype: torch.dtype = torch.uint8) -> Memory:
        return self.device.allocate(nbytes)

    def tensor(self, memory: Memory, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        array = self.device.download(memory, [math.prod(shape) * dtype.itemsize], np.dtype("uint8"))
        result = torch.empty(shape, dtype=dtype)
        result.reshape(-1).view(torch.uint8).copy_(torch.from_numpy(array))
        return result.to(self.home)

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        yield
