"""Mixes sources by weight, as datasets' interleaving does when it exhausts them all.

A weight is a source's share of an epoch's examples. No example is left out: the source with the
most examples for its weight is seen once, and the others are repeated to match.
"""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from zoo.base.errors import ZooError
from zoo.data.order import Indices, sample

MAX_EXAMPLES = 1 << 28  # Of an epoch, whose order is held in memory.

log = logging.getLogger(__name__)


def mixed(sources: ArrayLike, weights: Sequence[float], titles: Sequence[str]) -> Indices:
    """The numbers of an epoch's examples, in order, from the source of each."""
    sources = np.asarray(sources, np.intp)
    if not weights:
        return np.arange(len(sources))
    counts = np.bincount(sources, minlength=len(weights)).tolist()
    times = repeats(counts, weights, titles)
    members = (np.flatnonzero(sources == source) for source in range(len(weights)))
    parts = (own[repeated(len(own), each)] for own, each in zip(members, times, strict=True))
    return np.sort(np.concatenate(list(parts)))


def repeats(counts: Sequence[int], weights: Sequence[float], titles: Sequence[str]) -> list[float]:
    """How often each source is gone through in an epoch, from its count of examples."""
    if empty := [title for title, count in zip(titles, counts, strict=True) if not count]:
        raise ZooError(f"{empty[0]} has a weight, but no example to train on. Leave it out.")
    shares = np.array(weights) / sum(weights)
    if not (total := max(counts / shares)) <= max(MAX_EXAMPLES, sum(counts)):
        raise ZooError(
            f"by these weights, an epoch that leaves nothing out has over {MAX_EXAMPLES:,} "
            "examples. Raise the weight of the largest source."
        )
    times: list[float] = (total * shares / counts).tolist()
    parts = (
        f"{title} {share:.1%} ({count:,} examples, {each:,.2f} times an epoch)"
        for title, share, count, each in zip(titles, shares, counts, times, strict=True)
    )
    log.info(f"Mixing {'; '.join(parts)}.")
    return times


def repeated(count: int, times: float) -> Indices:
    """Every number below `count` the whole `times`, and a seeded sample for the fraction."""
    whole, rest = divmod(round(count * times), count or 1)
    return np.concatenate([np.tile(np.arange(count), whole), sample(count, rest)[:rest]])
