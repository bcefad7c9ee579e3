"""Keeps an object in a child process, where its work may crash, hang or swell at no other cost.

No check of a schema's or a chat template's shape could bound the recursion, time and memory that it
takes. So the process is bounded instead.
"""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

MEMORY = 2**30  # bytes that calls may add to the object's own; only Linux enforces it

_START = "import sys; sys.path[:] = sys.argv[1:]; import zoo.base.sandbox as it; it.serve()"
_TIMED_OUT = 1 if sys.platform == "win32" else -signal.SIGPROF  # as an exit status


class Lost(Exception):
    """The process ended during a call."""

    def __init__(self, timed_out: bool) -> None:
        self.timed_out = timed_out


class Sandbox:
    """For one thread at a time. The process starts at the first call, and again after a loss."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, seconds: float, method: str, *arguments: Any) -> Any:
        """Raises what the method raised, or `Lost`. The `seconds` are the processor's."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        return self._exchange((seconds, method, arguments))

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(OSError), process:  # which closes the pipes, and waits
                pass

    def _start(self) -> None:
        self.close()
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        # In a session of its own, since Ctrl-C is for the caller.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        try:
            self._exchange(self._make)
        except Lost as error:
            raise RuntimeError("a helper process did not start.") from error

    def _exchange(self, message: object) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            raise Lost(process.returncode == _TIMED_OUT) from None
        except BaseException:  # After Ctrl-C, a late answer would go to the next call.
            self.close()
            raise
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
            _end_after(seconds)
            answer(getattr(target, method), *arguments)
            _end_after(0)


def _end_after(seconds: float) -> None:
    """0 is never. Neither way runs any Python, so both end a computation that holds the GIL."""
    if sys.platform != "win32":  # The processor's time, which a busy machine does not use up.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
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
