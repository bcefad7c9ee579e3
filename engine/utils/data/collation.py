"""Joining samples into a batch."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from engine.base.errors import ShapeError
from engine.frontend.ops.creation import tensor
from engine.frontend.ops.joining import stack
from engine.frontend.ops.operands import wrap
from engine.frontend.ops.runs import gathered_runs
from engine.frontend.realize import from_storage, to_storage
from engine.frontend.tensor import Tensor


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks tensors, arrays and numbers, inside any tuples, lists and dicts. Text stays a list."""
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Mapping):
        joined = copy.copy(first) if isinstance(first, dict | UserDict) else {}  # keeps its class
        for key in first:
            joined[key] = default_collate([sample[key] for sample in batch])
        return joined
    if isinstance(first, Sequence):
        _require_one({len(sample) for sample in batch}, "length")
        fields = [default_collate(field) for field in zip(*batch, strict=True)]
        return getattr(type(first), "_make", list)(fields)  # a named tuple stays one
    if all(isinstance(sample, Tensor) for sample in batch):
        _require_one({tuple(sample.shape) for sample in batch}, "shape")
        return _stacked(batch)
    if type(first) is int and any(type(sample) is float for sample in batch):
        return tensor(batch, device="cpu")  # as in PyTorch, only a float first makes it float64
    if isinstance(first, int | float) or hasattr(first, "__array__"):
        arrays = [np.asarray(sample) for sample in batch]
        _require_one({array.shape for array in arrays}, "shape")
        return tensor(np.stack(arrays), device="cpu").contiguous()
    raise TypeError(
        f"cannot make a batch of {type(first).__name__}; give tensors, arrays, numbers or text, "
        "in tuples, lists or dicts, or pass a collate_fn"
    )


def _require_one(found: set[Any], what: str) -> None:
    if len(found) > 1:
        raise ShapeError(
            f"a batch's samples differ in {what}, from {min(found)} to {max(found)}; pad or resize "
            "them, in the data set or in a collate_fn"
        )


def _stacked(samples: Sequence[Tensor]) -> Tensor:
    """Each is computed alone and copied, as one kernel over so many operands would be slow."""
    nodes = [sample._node for sample in samples]
    if runs := gathered_runs(nodes):
        return wrap(runs)
    if any(x.requires_grad or (x.dtype, x.device) != (nodes[0].dtype, "cpu") for x in nodes):
        return stack(samples)
    return wrap(from_storage(np.stack([to_storage(x) for x in nodes]), nodes[0].dtype, "cpu"))
