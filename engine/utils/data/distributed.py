"""The sampler that gives each process of a job its share of a data set."""

from __future__ import annotations

from collections.abc import Iterator, Sized

import numpy as np

from engine.runtime.group import job
from engine.utils.data.sampler import Sampler, count_batches

__all__ = ["DistributedSampler"]


class DistributedSampler(Sampler[int]):
    """Shares are of one length: the first samples repeat, or with `drop_last` the last are cut."""

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        size, own = (world.size, world.rank) if (world := job.world()) else (1, 0)
        self.num_replicas = size if num_replicas is None else num_replicas
        self.rank = own if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"rank is {self.rank}; use one from 0 to {self.num_replicas - 1}")
        self.dataset, self.shuffle, self.seed, self.epoch = dataset, shuffle, seed, 0
        self.num_samples = count_batches(len(dataset), self.num_replicas, drop_last)
        self.total_size = self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        order = np.arange(len(self.dataset))
        if self.shuffle:
            np.random.default_rng(self.seed + self.epoch).shuffle(order)
        return iter(np.resize(order, self.total_size)[self.rank :: self.num_replicas].tolist())
