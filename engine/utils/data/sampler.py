"""The orders in which a loader visits a data set. They are drawn on the host, a pass at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from engine.base.errors import ShapeError
from engine.base.expr import ceil_div
from engine.frontend.ops.generator import Generator, default_generator

T = TypeVar("T")


def host_random(generator: Generator | None) -> np.random.Generator:
    """A stream for one key of the generator, so that `manual_seed` decides it."""
    return np.random.default_rng((generator or default_generator).next_key() % (1 << 64))


def check_count(value: Any, name: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ShapeError(f"{name} is {value!r}; use a whole number, {least} or more")


def in_batches(items: Iterable[T], size: int, drop_last: bool) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        if len(batch) == size or not drop_last:
            yield batch


def count_batches(items: int, size: int, drop_last: bool) -> int:
    return items // size if drop_last else ceil_div(items, size)


class Sampler(Generic[T]):
    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} has no __iter__ method; define one")


class SequentialSampler(Sampler[int]):
    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        if not len(data_source):
            raise ShapeError("the data set is empty, so it cannot be shuffled; check its source")
        check_count(self.num_samples, "num_samples")

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        size, random = len(self.data_source), host_random(self.generator)
        for first in range(0, self.num_samples, size):
            count = min(size, self.num_samples - first)
            yield from map(int, random.choice(size, count, self.replacement))

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        order = host_random(self.generator).permutation(len(self)).tolist()
        return (self.indices[place] for place in order)

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        check_count(num_samples, "num_samples")
        self.weights = given = np.array(weights, np.float64)
        needed = 1 if replacement else num_samples
        if given.ndim != 1 or not (np.isfinite(given) & (given >= 0)).all():
            raise ShapeError("the weights must be one finite number, 0 or more, for each sample")
        if np.count_nonzero(given) < needed:
            raise ShapeError(f"{needed} or more of the weights must be above 0")
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator

    def __iter__(self) -> Iterator[int]:
        random, chances = host_random(self.generator), self.weights / self.weights.sum()
        return map(int, random.choice(len(chances), self.num_samples, self.replacement, chances))

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        check_count(batch_size, "batch_size")
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return in_batches(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)
