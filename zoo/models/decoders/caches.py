"""What a block keeps of the tokens that it has read, so that decoding reads each only once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import engine
from engine import Tensor, nn


@dataclass(frozen=True)
class Keys:
    """Each token's keys and values, or with a `window` only those of that many latest tokens."""

    heads: int
    size: int
    window: int | None = None

    def allocate(self, pages: int, dtype: engine.dtype, device: engine.device) -> nn.PagedCache:
        return nn.PagedCache(pages, self.heads, self.size, dtype, device)

    def page_bytes(self, dtype: engine.dtype, devices: int = 1) -> int:
        """On the fullest device. Each caches its own heads."""
        values = 2 * nn.PagedCache.PAGE * -(-self.heads // devices) * self.size
        return values * engine.finfo(dtype).bits // 8


@dataclass(frozen=True)
class State:
    """Float32 tensors of these shapes, which stand for all the tokens so far."""

    shapes: tuple[tuple[int, ...], ...]

    def allocate(self, pages: int, dtype: engine.dtype, device: engine.device) -> "StateCache":
        return StateCache(pages, self.shapes, device)

    def page_bytes(self, dtype: engine.dtype, devices: int = 1) -> int:
        return 4 * sum(map(math.prod, self.shapes))


CacheShape = Keys | State


class StateCache(nn.Module):
    """A page is one state. A row's table names the page to read and the page to write."""

    def __init__(self, pages: int, shapes: Sequence[tuple[int, ...]], device: engine.device):
        super().__init__()
        self._spare = pages  # where padding is written
        for number, shape in enumerate(shapes):
            memory = engine.zeros(pages + 1, *shape, dtype=engine.float32, device=device)
            self.register_buffer(f"memory{number}", memory, persistent=False)

    def read(self, table: Tensor, positions: Tensor) -> list[Tensor]:
        """Zeros at the start of a sequence."""
        goes_on = positions[:, 0] > 0
        return [
            engine.where(goes_on.view(-1, *[1] * (memory.ndim - 1)), memory[table[:, 0]], 0.0)
            for memory in self.buffers()
        ]

    def write(self, table: Tensor, positions: Tensor, state: Sequence[Tensor]) -> None:
        pages = engine.where(positions[:, 0] < 0, self._spare, table[:, 1])
        for memory, part in zip(self.buffers(), state, strict=True):
            memory[pages] = part.float()


class LayerCache(NamedTuple):
    """One block's memory, and each row's pages in it [batch, width]."""

    memory: nn.Module  # as its shape's `allocate` gave it
    table: Tensor


class Cache(NamedTuple):
    layers: Sequence[LayerCache | None]  # None for a block that reads another's
    lengths: Tensor  # [batch, 1], of each row's whole sequence, of which the tokens are a part
