"""PyTorch's tensors as the engine's memory: in place on the same device, or else by copies."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from engine.frontend.views import dense_strides
from engine.graph.movement import inverse
from engine.graph.node import Node, Shape
from engine.runtime.device import BORROWED_ALIGNMENT, Device, Memory
from zoo_torch.operations import torch_dtype

Order = Shape | None  # the dimensions from the outermost in memory to the innermost, unless in turn
Block = Any  # a tensor whose elements start at its address and have no gaps, or a copy's `Memory`
_KNOWN_ADDRESSES = 1 << 14


def order_of(strides: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def in_order(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    return tensor if order is None else tensor.permute(order)


def without_gaps(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    """A copy, unless its elements already lie one after another in that order."""
    return in_order(in_order(tensor, order).contiguous(), order and inverse(order))


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    nbytes: int

    @staticmethod
    def of(node: Node, order: Order) -> Layout:
        """Of the tensor that is the node when `in_order`."""
        back = inverse(order) if order else range(node.ndim)
        shape, strides = (
            tuple(sizes[dim] for dim in back) for sizes in (node.shape, dense_strides(node.shape))
        )
        return Layout(shape, strides, torch_dtype(node.dtype), node.nbytes)


class Shared:
    """The engine works in PyTorch's own blocks."""

    def __init__(self, device: Device, home: torch.device) -> None:
        self.device, self.home = device, home
        self.is_queued = device.stream is not None  # whether its results come later
        # A block's tensor is kept by the caller, and a loop's addresses repeat.
        self._at = functools.lru_cache(_KNOWN_ADDRESSES)(lambda at: device.borrow(at, 0, None))

    def block(self, dense: torch.Tensor) -> Block:
        return dense.clone() if dense.data_ptr() % BORROWED_ALIGNMENT else dense

    def new(self, layout: Layout, nbytes: int) -> Block:
        """A plan that pads its sizes asks for more bytes than the layout has."""
        shape, strides, dtype, own = layout
        if nbytes <= own:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self.home)
        whole = torch.empty(nbytes // dtype.itemsize, dtype=dtype, device=self.home)
        return whole.set_(whole.untyped_storage(), 0, shape, strides)

    def workspace(self, nbytes: int) -> Memory:
        """On a GPU it is PyTorch's, which can take all of it back when it needs room.

        That is from the pool of the engine's stream, where no lasting tensor can split it, so it
        keeps its address. On the CPU, PyTorch has no pool, and every step would fault its pages in.
        """
        if not self.is_queued:
            return self.device.allocate_workspace(nbytes)
        with torch.cuda.stream(torch.cuda.ExternalStream(self.device.stream, self.home)):
            block = torch.empty(max(nbytes, 1), dtype=torch.uint8, device=self.home)
        return self.device.borrow(block.data_ptr(), nbytes, block)

    def memory(self, block: Block) -> Memory:
        return self._at(block.data_ptr())

    def tensor(self, block: Block, layout: Layout) -> torch.Tensor:
        result: torch.Tensor = block
        return result

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """The engine's work in the block comes between PyTorch's before and after it."""
        stream = torch.cuda.current_stream(self.home).cuda_stream if self.is_queued else 0
        self.device.wait_for(stream)
        try:
            yield
        finally:
            self.device.hold_up(stream)


class Copied(Shared):
    """For a device that PyTorch does not have its tensors on."""

    def __init__(self, device: Device, home: torch.device) -> None:
        self.device, self.home, self.is_queued = device, home, False

    def block(self, dense: torch.Tensor) -> Block:
        flat = dense.detach().as_strided([dense.numel()], [1]).cpu()
        return self.device.upload(flat.view(torch.uint8).numpy())

    def new(self, layout: Layout, nbytes: int) -> Block:
        return self.device.allocate(nbytes)

    def memory(self, block: Block) -> Memory:
        memory: Memory = block
        return memory

    def tensor(self, block: Block, layout: Layout) -> torch.Tensor:
        array = self.device.download(block, [layout.nbytes], np.dtype("uint8"))
        result = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="cpu")
        flat = result.as_strided([math.prod(layout.shape)], [1])
        flat.view(torch.uint8).copy_(torch.from_numpy(array))
        return result.to(self.home)

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        yield


@functools.cache
def memory_for(device: Device, home: torch.device) -> Shared:
    return (Shared if device.name == str(home) else Copied)(device, home)
