"""Activation checkpointing, applied from outside to the blocks in a model's `ModuleList`s."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from engine import nn
from engine.utils.checkpoint import checkpoint


@contextmanager
def recomputing_blocks(model: nn.Module) -> Iterator[None]:
    """Inside, each block keeps only its inputs."""
    lists = [child for child in model.children() if isinstance(child, nn.ModuleList)]
    blocks = {block for blocks in lists for block in blocks}
    for block in blocks:  # Not by assignment, which `jit` would take for a change to the model.
        vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["forward"]
