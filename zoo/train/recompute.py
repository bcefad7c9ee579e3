"""Activation checkpointing, applied from outside to the list of layers in `model.blocks`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from engine import nn
from engine.utils.checkpoint import checkpoint


class _Recomputed(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return checkpoint(self.block, *inputs, use_reentrant=False, **named)


@contextmanager
def recomputing_blocks(model: nn.Module) -> Iterator[None]:
    """Inside, each block keeps only its inputs. Outside, the weights have their own names."""
    blocks = list(model.blocks)
    for index, block in enumerate(blocks):
        model.blocks[index] = _Recomputed(block)
    try:
        yield
    finally:
        for index, block in enumerate(blocks):
            model.blocks[index] = block
