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
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from engine.base import settings
from engine.base.errors import CompileError
from engine.ir.target import Target

_KERNELS_PER_PROCESS = 5  # fewer would not repay its start
_IDLE_SECONDS = 3.0  # that a helper waits for the next plan's sources


@dataclass(eq=False)
class _Job:
    request: tuple[str, str, str, str]  # the arguments of `compile_module`
    keep: Callable[[bytes], None]
    is_done: bool = False
    released: threading.Event = field(default_factory=threading.Event)  # no helper has it, or will

    def __lt__(self, other: _Job) -> bool:
        """The longest source goes first."""
        return len(self.request[0]) > len(other.request[0])

    def do_here(self) -> None:
        from engine.targets.llvm.compiler import compile_module  # loading LLVM takes a while

        try:
            binary = compile_module(*self.request)
        except RuntimeError as error:
            raise CompileError(f"LLVM rejected a generated kernel: {error}") from error
        self.keep(binary)
        self.is_done = True

    def do_in(self, process: subprocess.Popen[bytes]) -> bool:
        assert process.stdin and process.stdout
        try:
            process.stdin.write(json.dumps(self.request).encode() + b"\n")
            process.stdin.flush()
            size = int.from_bytes(process.stdout.read(8), "little")
            if size and len(binary := process.stdout.read(size)) == size:
                self.keep(binary)
                self.is_done = True
            return self.is_done
        finally:
            self.released.set()


class _Helpers:
    """Processes that compile, each with a thread that feeds it."""

    def __init__(self) -> None:
        self.jobs: queue.PriorityQueue[_Job] = queue.PriorityQueue()
        self._threads: list[threading.Thread] = []

    def start_one(self, wanted: int) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < wanted:
            self._threads.append(thread := threading.Thread(target=self._help, daemon=True))
            thread.start()

    def taken_back(self) -> Iterator[_Job]:
        """The jobs that still wait, one at a time."""
        with contextlib.suppress(queue.Empty):
            while job := self.jobs.get_nowait():
                job.released.set()
                yield job

    def _help(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("compiler.py"))]
        pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
        with (
            contextlib.suppress(OSError, queue.Empty),
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet) as process,
        ):
            try:
                while self.jobs.get(timeout=_IDLE_SECONDS).do_in(process):
                    pass
            finally:
                process.kill()  # A fork may hold its input open.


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

    def __enter__(self) -> Callable[[str, str], None]:
        return self._add

    def _add(self, key: str, source: str) -> None:
        self._jobs.append(job := _Job((source, *self._machine), functools.partial(self._keep, key)))
        self._helpers.jobs.put(job)
        wanted, rest = divmod(len(self._jobs), _KERNELS_PER_PROCESS)
        if not rest and wanted < settings.threads():
            self._helpers.start_one(wanted)

    def __exit__(self, error: object, *details: object) -> None:
        for job in self._helpers.taken_back():
            if not error and job in self._jobs:  # Another thread does its own.
                job.do_here()
        for job in () if error else self._jobs:
            job.released.wait()
            if not job.is_done:
                job.do_here()
