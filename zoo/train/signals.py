"""Turns Ctrl-C, SIGTERM and a hang-up into a request that the trainer answers between two steps."""

import signal
import threading
import time
from types import FrameType
from typing import Any

from engine import distributed

ECHO_SECONDS = 0.25  # A wrapper, such as `uv run` or `timeout`, passes on what its group also got.


class StopRequest:
    """A context in which signals are only noted. Ctrl-C after the first interrupts at once.

    Not so in an MPI job, where the scheduler and the launcher may each pass on the same signal.
    """

    def __init__(self) -> None:
        self._is_alone = distributed.get_world_size() == 1
        self.signal: int | None = None
        self.agreed: int | None = None  # The signal that all ranks stop for, whichever got it.
        self._noted_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)  # Under nohup the run goes on.
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        is_echo = time.monotonic() - self._noted_at < ECHO_SECONDS
        if self.signal is None:
            self.signal, self._noted_at = number, time.monotonic()
        elif number == signal.SIGINT and self._is_alone and not is_echo:
            raise KeyboardInterrupt
