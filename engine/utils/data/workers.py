"""Processes that fetch batches ahead of a loader. Each has its own queue, so the order is fixed."""

from __future__ import annotations

import itertools
import multiprocessing
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any

from engine.base.errors import EngineError
from engine.utils.data.fetching import Fetcher, WorkerInfo, become_worker, fetch_in_worker


def _start(info: WorkerInfo, fetcher: Fetcher, prepare: Callable[[int], Any] | None) -> None:
    become_worker(info, fetcher)
    if prepare:
        prepare(info.id)


def _stop(pools: list[ProcessPoolExecutor]) -> None:
    for pool in pools:
        pool.shutdown(wait=False, cancel_futures=True)


class Workers:
    """They start with their first task, and end when nothing refers to this any more."""

    def __init__(
        self,
        count: int,
        seed: int,
        fetcher: Fetcher,
        prepare: Callable[[int], Any] | None,
        context: Any,
    ) -> None:
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        infos = [WorkerInfo(n, count, seed + n, fetcher.dataset) for n in range(count)]
        self._pools = [
            ProcessPoolExecutor(1, context, _start, (info, fetcher, prepare)) for info in infos
        ]
        weakref.finalize(self, _stop, self._pools)

    def batches(
        self, keys: Iterator[Any], ahead: int, timeout: float | None
    ) -> Iterator[Future[list[Any]]]:
        """The keys go to the workers in turn. One whose stream has ended gets no more."""
        waiting: deque[tuple[ProcessPoolExecutor, Future[list[Any]]]] = deque()

        def ask(pool: ProcessPoolExecutor) -> None:
            for key in itertools.islice(keys, 1):
                try:
                    waiting.append((pool, pool.submit(fetch_in_worker, key)))
                except (pickle.PicklingError, AttributeError, TypeError) as error:
                    raise EngineError(
                        f"the data set or a function cannot be sent to a worker ({error}); define "
                        "them at the top of a module, or use num_workers=0"
                    ) from error

        try:
            for pool in self._pools * ahead:
                ask(pool)
            while waiting:
                pool, future = waiting.popleft()
                if isinstance(failure := future.exception(timeout), BrokenExecutor):
                    raise failure
                if failure or future.result():
                    ask(pool)
                    yield future
        except BrokenExecutor as error:
            raise EngineError(
                "a worker of the DataLoader ended unexpectedly. Memory may have run out, or the "
                'script lacks `if __name__ == "__main__":`; try num_workers=0 to see the cause'
            ) from error
        finally:
            for _, future in waiting:
                future.cancel()
