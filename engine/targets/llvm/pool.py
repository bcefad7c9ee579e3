"""Compiling many sources on all cores, while more are still being written."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from engine.base import settings
from engine.base.errors import CompileError
from engine.ir.target import Target

_KERNELS_PER_PROCESS = 5  # fewer would not repay its start
_IDLE_SECONDS = 3.0  # that a helper waits for the next plan's sources


@dataclass
class _Job:
    request: tuple[str, str, str, str]  # the arguments of `compile_module`
    keep: Callable[[bytes], None]
    helped: Future[bool] = field(default_factory=Future)  # cancelled, if no helper is to try

    def __lt__(self, other: _Job) -> bool:
        return len(self.request[0]) > len(other.request[0])

    def do_here(self) -> None:
        from engine.targets.llvm.compiler import compile_module  # loading LLVM takes a while

        try:
            binary = compile_module(*self.request)
        except RuntimeError as error:
            raise CompileError(f"LLVM rejected a generated kernel: {error}") from error
        self.keep(binary)


class _Helpers:
    """Processes that take the longest source first, each with a thread that feeds it."""

    def __init__(self) -> None:
        self.jobs: queue.PriorityQueue[_Job] = queue.PriorityQueue()
        self.threads: list[threading.Thread] = []

    def start(self, wanted: int) -> None:
        self.threads = [thread for thread in self.threads if thread.is_alive()]
        if len(self.threads) < wanted:
            self.threads.append(thread := threading.Thread(target=self._help, daemon=True))
            thread.start()

    def _help(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("compiler.py"))]
        pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
        with (
            contextlib.suppress(OSError, queue.Empty),
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet) as process,
        ):
            try:
                while _hand_over(self.jobs.get(timeout=_IDLE_SECONDS), process):
                    pass
            finally:
                process.kill()  # A fork may hold its input open.


def _hand_over(job: _Job, process: subprocess.Popen[bytes]) -> bool:
    """Whether the process can take another."""
    assert process.stdin and process.stdout
    if not job.helped.set_running_or_notify_cancel():
        return True
    is_kept = False
    try:
        process.stdin.write(json.dumps(job.request).encode() + b"\n")
        process.stdin.flush()
        size = int.from_bytes(process.stdout.read(8), "little")
        if size and len(binary := process.stdout.read(size)) == size:
            job.keep(binary)
            is_kept = True
    finally:
        job.helped.set_result(is_kept)
    return is_kept


@functools.cache
def _helpers_of(process: int) -> _Helpers:
    """A fork has none of its parent's threads."""
    return _Helpers()


class CompilePool:
    """Helpers start on each source at once. On leaving, this process joins in.

    It also compiles whatever a helper fails at, and so reports the error.
    """

    def __init__(self, target: Target, keep: Callable[[str, bytes], None]) -> None:
        self._keep, self._machine = keep, (target.triple, target.processor, target.features)
        self._helpers, self._jobs = _helpers_of(os.getpid()), list[_Job]()

    @functools.cached_property
    def _most_helpers(self) -> int:
        return settings.threads() - 1

    def __enter__(self) -> Callable[[str, str], None]:
        return self._add

    def _add(self, key: str, source: str) -> None:
        self._jobs.append(job := _Job((source, *self._machine), functools.partial(self._keep, key)))
        self._helpers.start(min(self._most_helpers, len(self._jobs) // _KERNELS_PER_PROCESS))
        if self._helpers.threads:
            self._helpers.jobs.put(job)

    def __exit__(self, error: object, *details: object) -> None:
        try:
            for job in () if error else sorted(self._jobs):
                if job.helped.cancel():
                    job.do_here()
        finally:
            taken = [job for job in self._jobs if not job.helped.cancel()]
        for job in () if error else taken:
            if not job.helped.result():
                job.do_here()
