"""Reading batches from a data set, in the loader's own process or as the life of a worker."""

from __future__ import annotations

import gc
import os
import random
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from engine.frontend import pending
from engine.frontend.attributes import set_default_device
from engine.frontend.ops.generator import manual_seed
from engine.utils.data.dataset import IterableDataset
from engine.utils.data.sampler import in_batches


@dataclass
class Fetcher:
    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    batch_size: int | None
    drop_last: bool
    _stream: Iterator[Any] = field(default_factory=lambda: iter(()))

    def fetch(self, key: Any) -> list[Any]:
        """A list of one batch, or of none after a stream's end.

        `key` is an index or a list of them. For a stream it is whether to start again.
        """
        if isinstance(self.dataset, IterableDataset):
            if key:
                self._stream = iter(self.dataset)
            size, stream = self.batch_size, self._stream
            for samples in in_batches(stream, size, self.drop_last) if size else stream:
                return [self.collate(samples)]
            self._stream = iter(())  # workers ask ahead, and an iterator may start over
            return []
        if not self.batched:
            return [self.collate(self.dataset[key])]
        several = getattr(self.dataset, "__getitems__", None)
        return [self.collate(several(key) if several else [self.dataset[n] for n in key])]


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_worker: tuple[WorkerInfo, Fetcher] | None = None


def get_worker_info() -> WorkerInfo | None:
    """Inside a worker, which one it is. A stream uses that to yield only its share."""
    return _worker[0] if _worker else None


def become_worker(info: WorkerInfo, fetcher: Fetcher) -> None:
    global _worker
    _worker = info, fetcher
    # A fork inherits the model's memory and its uncomputed updates, and must touch neither.
    gc.freeze()
    pending.drain(())
    os.environ["ENGINE_THREADS"] = "1"
    set_default_device("cpu")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    threading.Thread(target=_end_with_parent, daemon=True).start()
    manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(info.seed % (1 << 32))


def _end_with_parent() -> None:
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def fetch_in_worker(key: Any) -> list[Any]:
    assert _worker
    return _worker[1].fetch(key)
