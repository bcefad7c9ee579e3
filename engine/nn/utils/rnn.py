"""Batches of sequences that differ in length: padded, or packed for the recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.base.errors import ShapeError
from engine.frontend.ops.creation import tensor
from engine.frontend.ops.joining import cat, stack
from engine.frontend.tensor import Tensor
from engine.nn.functional.operands import one_of

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
]


class PackedSequence(NamedTuple):
    """The sequences' first elements, longest sequence first, then their second ones, and so on."""

    data: Tensor
    batch_sizes: Tensor  # how many sequences reach each step
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        data = self.data.to(*args, **kwargs)
        order, back = (None if x is None else x.to(data.device) for x in self[2:])
        return PackedSequence(data, self.batch_sizes, order, back)


def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    one_of(padding_side, ("right", "left"), "padding_side")
    longest = max((len(sequence) for sequence in sequences), default=0)

    def padded(sequence: Tensor) -> Tensor:
        filling = sequence.new_full((longest - len(sequence), *sequence.shape[1:]), padding_value)
        return cat([sequence, filling] if padding_side == "right" else [filling, sequence])

    return stack([padded(sequence) for sequence in sequences], 0 if batch_first else 1)


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """The result's size depends on the lengths, which it reads, so `jit` refuses it."""
    input = input.transpose(0, 1) if batch_first else input
    sizes = np.array(lengths.tolist() if isinstance(lengths, Tensor) else lengths, np.int64)
    if sizes.shape != (input.shape[1],) or not sizes.size or not _within(sizes, len(input)):
        raise ShapeError(
            f"expected {input.shape[1]} lengths from 1 to {len(input)}, not {sizes.tolist()}"
        )
    if enforce_sorted and (np.diff(sizes) > 0).any():
        raise ShapeError("the lengths must not increase; sort them, or give enforce_sorted=False")
    order = np.argsort(-sizes, kind="stable")
    present = np.arange(sizes.max())[:, None] < sizes[order]
    steps, ranks = np.nonzero(present)
    data = input[tensor(steps, device=input.device), tensor(order[ranks], device=input.device)]
    indices = [] if enforce_sorted else [order, np.argsort(order)]
    batch_sizes = tensor(present.sum(1), device="cpu")
    return PackedSequence(data, batch_sizes, *(tensor(x, device=input.device) for x in indices))


def _within(sizes: NDArray[np.int64], longest: int) -> bool:
    return bool(sizes.min() >= 1 and sizes.max() <= longest)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The padded batch in its first order, and its lengths."""
    data, counts = sequence.data, sequence.batch_sizes.numpy()
    if total_length is not None and total_length < len(counts):
        raise ShapeError(f"total_length is {total_length}, but a sequence has {len(counts)} steps")
    counts = np.pad(counts, (0, (total_length or len(counts)) - len(counts)))
    back = sequence.unsorted_indices
    ranks = np.arange(counts[0]) if back is None else back.numpy()
    present = ranks < counts[:, None]
    places = np.where(present, (counts.cumsum() - counts)[:, None] + ranks, 0)
    absent = tensor(~present.reshape(present.shape + (1,) * (data.ndim - 1)), device=data.device)
    padded = data[tensor(places, device=data.device)].masked_fill(absent, padding_value)
    return padded.transpose(0, 1) if batch_first else padded, tensor(present.sum(0), device="cpu")


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    lengths = [len(sequence) for sequence in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)
