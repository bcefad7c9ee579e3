"""Activation checkpointing, applied from outside to the blocks in a model's lists of layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from engine import nn
from engine.utils.checkpoint import checkpoint


def blocks_of(model: nn.Module) -> set[nn.Module]:
    """Of a `Sequential`, only the members that have layers of their own."""
    blocks: set[nn.Module] = set()
    for holder in [model] if isinstance(model, nn.Sequential) else model.children():
        if isinstance(holder, nn.ModuleList):
            blocks.update(holder)
        elif isinstance(holder, nn.Sequential):
            blocks.update(member for member in holder if list(member.children()))
    return blocks


@contextmanager
def recomputing_blocks(model: nn.Module) -> Iterator[None]:
    """Inside, each block keeps only its inputs."""
    blocks = blocks_of(model)
    for block in blocks:  # Not by assignment, which `jit` would take for a change to the model.
        vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["forward"]
