"""`DataLoader`: a data set, a sampler and a way to collate, as batches to iterate over."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from operator import itemgetter, methodcaller
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from engine.base.errors import ShapeError
from engine.frontend.ops.creation import from_numpy
from engine.frontend.ops.generator import Generator
from engine.utils.data.collation import default_collate
from engine.utils.data.dataset import IterableDataset
from engine.utils.data.fetching import Fetcher
from engine.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    check_count,
    count_batches,
    host_random,
)

if TYPE_CHECKING:
    from engine.utils.data.workers import Workers

T = TypeVar("T")
_FIXED = ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last")


def _converted(sample: Any) -> Any:
    """With its arrays as tensors."""
    if isinstance(sample, np.ndarray | np.number):
        return from_numpy(np.asarray(sample))
    if isinstance(sample, dict):
        return {key: _converted(value) for key, value in sample.items()}
    if isinstance(sample, list | tuple):
        return getattr(type(sample), "_make", list)(map(_converted, sample))
    return sample


class DataLoader(Generic[T]):
    """`pin_memory` and `in_order` change nothing: batches always come in order."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        check_count(num_workers, "num_workers", 0)
        check_count(2 if prefetch_factor is None else prefetch_factor, "prefetch_factor")
        check_count(1 if batch_size is None else batch_size, "batch_size")
        if timeout < 0:
            raise ShapeError(f"timeout is {timeout}; use 0 for none, or more")
        if not num_workers and (persistent_workers or prefetch_factor is not None):
            raise ShapeError("persistent_workers and prefetch_factor need num_workers above 0")
        self._is_stream = isinstance(dataset, IterableDataset)
        orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
        if orders > (0 if self._is_stream else 1):
            raise ShapeError(
                "give at most one of shuffle, sampler and batch_sampler, and none for an "
                "IterableDataset, which has its own order"
            )
        if batch_size is None and drop_last:
            raise ShapeError("drop_last needs a batch_size")
        if batch_sampler is not None:
            if batch_size != 1 or drop_last:
                raise ShapeError("batch_sampler makes the batches; leave out batch_size, drop_last")
            batch_size = None
        if sampler is None and not self._is_stream:
            sampler = SequentialSampler(dataset)
            sampler = RandomSampler(dataset, generator=generator) if shuffle else sampler
        if batch_size and not self._is_stream:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last, self.generator = batch_size, drop_last, generator
        self._batched = batch_size is not None or batch_sampler is not None
        self.collate_fn = collate_fn or (default_collate if self._batched else _converted)
        self.num_workers, self.worker_init_fn, self.timeout = num_workers, worker_init_fn, timeout
        self.multiprocessing_context, self.pin_memory = multiprocessing_context, pin_memory
        self.prefetch_factor, self.persistent_workers = prefetch_factor or 2, persistent_workers
        self._workers: Workers | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_workers" in vars(self):
            raise ValueError(f"a DataLoader's {name} cannot be changed; make a new loader")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        if self._is_stream:
            return count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(self.batch_sampler if self._batched else self.sampler)

    def __iter__(self) -> Iterator[Any]:
        """After a data set's error, it goes on with the next batch, which no generator could."""
        # Drawn with or without workers, so that their count does not change the order.
        seed = int(host_random(self.generator).integers(1 << 62))
        settings = self.collate_fn, self._batched, self.batch_size, self.drop_last
        fetcher = Fetcher(self.dataset, *settings)
        if self._is_stream:
            keys: Iterator[Any] = itertools.chain(
                [True] * (self.num_workers or 1), itertools.repeat(False)
            )
        else:
            keys = iter(self.batch_sampler if self._batched else self.sampler)
        if not self.num_workers:
            return map(itemgetter(0), itertools.takewhile(bool, map(fetcher.fetch, keys)))
        from engine.utils.data.workers import Workers  # multiprocessing is slow to import

        workers = self._workers or Workers(
            self.num_workers, seed, fetcher, self.worker_init_fn, self.multiprocessing_context
        )
        self._workers = workers if self.persistent_workers else None
        futures = workers.batches(keys, self.prefetch_factor, self.timeout or None)
        return map(itemgetter(0), map(methodcaller("result"), futures))
