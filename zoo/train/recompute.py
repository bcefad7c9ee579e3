"""Activation checkpointing, applied from outside to the blocks in a model's lists of layers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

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
def around_blocks(model: nn.Module, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Inside, each block's `forward` is wrapped. Not by assignment, which `jit` would take for a
    change to the model."""
    before = {block: vars(block).get("forward") for block in blocks_of(model)}
    for block in before:
        vars(block)["forward"] = wrap(block.forward)
    try:
        yield
    finally:
        for block, own in before.items():
            del vars(block)["forward"]
            vars(block).update({"forward": own} if own else {})


def recomputing_blocks(model: nn.Module) -> AbstractContextManager[None]:
    """Inside, each block keeps only its inputs."""
    return around_blocks(model, lambda forward: partial(checkpoint, forward, use_reentrant=False))
