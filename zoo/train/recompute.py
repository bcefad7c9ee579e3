"""Activation checkpointing, applied from outside to the blocks in a model's `ModuleList`s."""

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
    lists = [child for child in model.children() if isinstance(child, nn.ModuleList)]
    places = [(blocks, index, block) for blocks in lists for index, block in enumerate(blocks)]
    for blocks, index, block in places:
        blocks[index] = _Recomputed(block)
    try:
        yield
    finally:
        for blocks, index, block in places:
            blocks[index] = block
