"""Lets a command clean up, as after Ctrl-C, when SIGTERM or a hang-up ends it.

A run and a server answer these signals in their own ways, once they have begun.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Ended(BaseException):
    """Its argument is the signal."""


@contextmanager
def orderly_end() -> Iterator[None]:
    """A signal that is ignored, as nohup has it, stays so."""
    is_main = threading.current_thread() is threading.main_thread()
    caught = [each for each in _SIGNALS if is_main and signal.getsignal(each) == signal.SIG_DFL]

    def end(number: int, frame: FrameType | None) -> None:
        if callable(handler := signal.getsignal(signal.SIGTERM)) and handler is not end:
            signal.raise_signal(signal.SIGTERM)  # What answers that answers a hang-up too.
            return
        for each in caught:  # A hang-up often comes twice, from the terminal and from the shell.
            signal.signal(each, signal.SIG_IGN)
        raise _Ended(number)

    for number in caught:
        signal.signal(number, end)
    try:
        yield
    except _Ended as ended:  # Exiting would wait for other threads and ranks.
        signal.signal(ended.args[0], signal.SIG_DFL)
        signal.raise_signal(ended.args[0])
        os._exit(128 + ended.args[0])  # A container's first process survives its own signal.
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
