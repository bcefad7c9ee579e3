"""Turns Ctrl-C and SIGTERM into a request that the trainer answers between two steps."""

import signal
import threading
from types import FrameType
from typing import Any

from engine import distributed


class StopRequest:
    """A context in which the first signal is only noted. A second one interrupts at once.

    Not so in an MPI job, where the scheduler and the launcher may each pass on the same signal.
    """

    def __init__(self) -> None:
        self._is_alone = distributed.get_world_size() == 1
        self.signal: int | None = None
        self.agreed: int | None = None  # The signal that all ranks stop for, whichever got it.
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal = number
        elif self._is_alone:
            raise KeyboardInterrupt
