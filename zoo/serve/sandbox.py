"""Keeps an object in a child process, where native code may crash, hang or swell at no other cost.

A request's schema goes to a compiler whose recursion, time and memory no check of the schema's
shape could bound. So the process is bounded instead.
"""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

MEMORY = 2**30  # bytes that calls may add to the object's own; only Linux enforces it

_START = "import sys; sys.path[:] = sys.argv[1:]; import zoo.serve.sandbox as it; it.serve()"


class Lost(Exception):
    """The process ended during a call."""

    def __init__(self, timed_out: bool) -> None:
        self.timed_out = timed_out


class Sandbox:
    """One thread may use it. The process starts at the first call, and again after a loss."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        """Raises what the method raised, or `Lost`."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        return self._exchange((seconds, method, arguments), seconds)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(OSError), process:  # which closes the pipes, and waits
                pass

    def _start(self) -> None:
        self.close()
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        try:
            self._exchange(self._make, float("inf"))
        except Lost as error:
            raise RuntimeError("a helper process did not start.") from error

    def _exchange(self, message: object, seconds: float) -> Any:
        process, began = self._process, time.monotonic()
        assert process and process.stdin and process.stdout
        try:
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            raise Lost(time.monotonic() - began >= seconds) from None
        if isinstance(result, Exception):
            raise result
        return result


def serve() -> None:
    """The child's side. It ends with its input, and so with its parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    calls, results = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")

    def answer(work: Callable[..., Any], *arguments: Any) -> None:
        try:
            result = work(*arguments)
        except Exception as error:
            result = error
        pickle.dump(result, results)
        results.flush()

    with suppress(EOFError, BrokenPipeError), open(os.devnull, "w") as nowhere:
        target = pickle.load(calls)()
        for stream in (1, 2):  # A client must not be able to fill the log with crashes.
            os.dup2(nowhere.fileno(), stream)
        answer(_limit_resources)
        while True:
            seconds, method, arguments = pickle.load(calls)
            # This watchdog needs neither the interpreter's lock nor a living parent.
            faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)
            answer(getattr(target, method), *arguments)
            faulthandler.cancel_dump_traceback_later()


def _limit_resources() -> None:
    if sys.platform == "linux":
        import resource

        with open("/proc/self/statm") as file:
            used = int(file.read().split()[5]) * resource.getpagesize()
        allowed = resource.getrlimit(resource.RLIMIT_DATA)[0]
        most = used + MEMORY if allowed == resource.RLIM_INFINITY else min(used + MEMORY, allowed)
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
