"""Compiling many sources on all cores, while more are still being written."""

from __future__ import annotations

import contextlib
import itertools
import json
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from engine.base import settings
from engine.base.errors import CompileError
from engine.ir.target import Target

_KERNELS_PER_PROCESS = 5  # fewer would not repay its start
_END = 0, "", ""  # sorts after every job


class CompilePool:
    """Helper processes take the longest source first. On leaving, this one joins in.

    It also compiles whatever a helper fails at, and so reports the error.
    """

    def __init__(self, target: Target, keep: Callable[[str, bytes], None]) -> None:
        self._keep = keep
        self._machine = target.triple, target.processor, target.features
        self._jobs: queue.PriorityQueue[tuple[int, str, str]] = queue.PriorityQueue()
        self._unfinished: dict[str, str] = {}
        self._helpers: list[threading.Thread] = []
        self._added = itertools.count(1)

    def __enter__(self) -> Callable[[str, str], None]:
        return self._add

    def _add(self, key: str, source: str) -> None:
        self._unfinished[key] = source
        self._jobs.put((-len(source), key, source))
        wanted = min(settings.threads() - 1, next(self._added) // _KERNELS_PER_PROCESS)
        if len(self._helpers) < wanted:
            self._helpers.append(helper := threading.Thread(target=self._help, daemon=True))
            helper.start()

    def __exit__(self, error: object, *details: object) -> None:
        for _helper in range(len(self._helpers) + 1):
            self._jobs.put(_END)
        for _, key, source in iter(self._jobs.get, _END):
            if not error:
                self._compile(key, source)
        for helper in self._helpers:
            helper.join()
        for key, source in [] if error else list(self._unfinished.items()):
            self._compile(key, source)

    def _finish(self, key: str, binary: bytes) -> None:
        self._keep(key, binary)
        del self._unfinished[key]

    def _compile(self, key: str, source: str) -> None:
        from engine.targets.llvm.compiler import compile_module  # loading LLVM takes a while

        try:
            binary = compile_module(source, *self._machine)
        except RuntimeError as error:
            raise CompileError(f"LLVM rejected a generated kernel: {error}") from error
        self._finish(key, binary)

    def _help(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("compiler.py"))]
        pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
        with (
            contextlib.suppress(OSError),
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet) as process,
        ):
            assert process.stdin and process.stdout
            for _, key, source in iter(self._jobs.get, _END):
                process.stdin.write(json.dumps([source, *self._machine]).encode() + b"\n")
                process.stdin.flush()
                size = int.from_bytes(process.stdout.read(8), "little")
                if not size or len(binary := process.stdout.read(size)) != size:
                    return
                self._finish(key, binary)
