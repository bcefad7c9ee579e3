"""The threads that run CPU plans. They spin in native code, and go back to Python only to sleep."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import threading
from pathlib import Path

from engine.base import settings
from engine.runtime import cache
from engine.targets.cpu.runtime import code, host
from engine.targets.cpu.runtime.memory import Allocation

SCRATCH_BYTES = 32 << 20  # for each thread; only the pages in use take up memory
_PATIENCE = 20_000  # idle turns, about half a millisecond, before a worker sleeps
_SPIN_HINTS = {
    "x86_64": ("call void @llvm.x86.sse2.pause()", "declare void @llvm.x86.sse2.pause()"),
    "aarch64": ("call void @llvm.aarch64.hint(i32 1)", "declare void @llvm.aarch64.hint(i32)"),
}
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64


def _native_code() -> bytes:
    target = host.native_target()
    hint, declaration = _SPIN_HINTS.get(host.family(target), ("", ""))
    source = "\n".join(
        [
            f'target triple = "{target.triple}"',
            Path(__file__).with_name("pool.ll").read_text(encoding="utf-8"),
            f"define internal void @relax() nounwind {{\n{hint}\nret void\n}}\n{declaration}",
        ]
    )
    key = cache.digest(cache.compiler_version(cache.FROM_SOURCE), target, source)
    if (binary := cache.read("kernels", key)) is None:
        from engine.targets.llvm.compiler import compile_module

        binary = compile_module(source, target.triple, target.processor, target.features)
        cache.write("kernels", key, binary)
    return binary


@functools.cache
def _library() -> code.Library:
    """Never unloaded, as the workers wait in it."""
    return code.load(_native_code(), "serve", "run")


class Pool:
    def __init__(self, threads: int) -> None:
        serve, run = _library()["serve"], _library()["run"]
        self._serve = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _COUNT)(serve)
        self._run = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _POINTER, _COUNT)(run)
        self._state, self._scratch = Allocation(512), Allocation(SCRATCH_BYTES)
        ctypes.memset(self._state.address, 0, 512)
        self._turn, self._closing = threading.Lock(), False
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        self._workers = [
            threading.Thread(target=self._work, args=(alarm,), name="engine", daemon=True)
            for alarm in self._alarms
        ]
        for worker in self._workers:
            worker.start()
        atexit.register(self._close)

    def _work(self, alarm: threading.Event) -> None:
        scratch = Allocation(SCRATCH_BYTES)
        while alarm.wait() and not self._closing:
            alarm.clear()
            self._serve(self._state.address, scratch.address, _PATIENCE)

    def _close(self) -> None:
        """No worker may be in native code when the interpreter frees it."""
        self._closing = True
        for alarm, worker in zip(self._alarms, self._workers, strict=True):
            while worker.is_alive():
                alarm.set()
                worker.join(0.01)

    def run(self, launches: int, count: int, tasks: int) -> None:
        """`launches` is the address of `count` records; `tasks`, the most that any of them has."""
        with self._turn:
            for alarm in self._alarms[: tasks - 1]:
                if not alarm.is_set():
                    alarm.set()
            self._run(self._state.address, self._scratch.address, launches, count)


@functools.cache
def shared_pool() -> Pool:
    return Pool(settings.threads())


_own = threading.local()


def use_own_pool(threads: int) -> None:
    """From now on this thread's plans run beside other threads', rather than in turn."""
    _own.pool = Pool(threads)


def current_pool() -> Pool:
    return getattr(_own, "pool", None) or shared_pool()


if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=shared_pool.cache_clear)
