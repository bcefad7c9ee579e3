"""Seeded choices among examples: those that are held out, and the order of an epoch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]


def stratified(labels: NDArray[Any], share: float) -> tuple[Indices, Indices]:
    """The examples to train on and to hold out: of each class a share, picked alike in every run.

    A class gives up at least one example, but never its only one.
    """
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    held = np.zeros(len(labels), bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if share else ():
        held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def sample(count: int, limit: int) -> Indices:
    """`limit` of the examples, alike in every run, for data that may be sorted. 0 is all."""
    return np.sort(np.random.default_rng(0).permutation(count)[: limit or None])


def epoch_order(count: int, size: int, seed: int, epoch: int) -> Indices:
    """Every example, shuffled, and then the first few again to fill a last step of `size`."""
    return np.resize(np.random.default_rng([seed, epoch]).permutation(count), filled(count, size))


def filled(count: int, size: int) -> int:
    """The count, rounded up to whole steps."""
    return -(-count // size) * size
