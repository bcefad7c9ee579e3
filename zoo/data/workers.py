"""Runs functions in worker processes, for work on data that would otherwise hold up the device.

Each worker is a fresh interpreter that reads pickled calls from its parent's pipe. Unlike
multiprocessing's, it neither forks a process that has threads nor imports the user's script again,
and it ends when that pipe closes, however the parent ends.

The engine's DataLoader cannot use these: its scripts count on a fork to share their data set and
lambdas. Nor can these live in the engine, which every worker would then have to import.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from zoo.base.errors import ZooError

MAX_DEFAULT_WORKERS = 16

_PIPE_BYTES = 1 << 18  # Linux honours it. A worker waits each time that its pipe is full.
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from zoo.data.workers import serve; serve()"
)

Result = TypeVar("Result")


class Workers:
    """Each has a thread here that waits for it. A process starts with its first call."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._threads = ThreadPoolExecutor(count, "zoo-worker")
        self._own = threading.local()
        self.processes: list[subprocess.Popen[bytes]] = []

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """The function must be importable, and paths absolute."""
        return self._threads.submit(self._call, function, arguments)

    def map(self, function: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
        """In order, and never far ahead of the reader."""
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(self.submit(function, item))
                if len(pending) > 2 * self.count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while self.processes:
            _stop(self.processes.pop())

    def _call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        process = getattr(self._own, "process", None)
        try:
            if process is None:
                process = self._own.process = _launch()
                self.processes.append(process)
                pickle.dump(sys.path, process.stdin)
            pickle.dump((function, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as cause:
            if process is None:
                raise
            self._own.process = None
            self.processes.remove(process)
            raise ZooError(
                f"a process that reads the data ended with status {_stop(process)}. If memory ran "
                "out, lower data.workers."
            ) from cause
        if error:
            raise error
        return result


def shared_workers(count: int, sharers: int = 1) -> Workers:
    """Kept until this process ends. A count of 0 is one for each core, over all `sharers`."""
    import engine  # Not at the top, since every worker imports this module.

    affinity = getattr(os, "sched_getaffinity", None)
    cores = (len(affinity(0)) if affinity else os.cpu_count() or 1) // sharers
    cores = min(cores, int(engine.device_info("cpu")["threads"]))  # It knows a cgroup's quota.
    return _shared(count or min(max(cores, 1), MAX_DEFAULT_WORKERS))


@cache
def _shared(count: int) -> Workers:
    workers = Workers(count)
    atexit.register(workers.close)
    return workers


def _launch() -> Any:
    """In a group of its own: after Ctrl-C, the trainer still needs a batch to end its step."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _START],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pipesize=_PIPE_BYTES,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        process_group=0 if os.name == "posix" else None,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _stop(process: Any) -> int:
    for pipe in (process.stdin, process.stdout):
        with suppress(OSError):
            pipe.close()
    return int(process.wait())


def serve() -> None:
    """A worker's whole life."""
    for name in ("SIGTERM", "SIGHUP"):  # Schedulers send them to all of a job's processes.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    with suppress(EOFError, BrokenPipeError), open(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # What a library prints must not reach the pipe.
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                reply: tuple[Any, Any] = function(*arguments), None
            except Exception as error:
                reply = None, error
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
