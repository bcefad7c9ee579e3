"""The processes of a job: what they tell each other, and the watch that ends a job gone silent."""

from __future__ import annotations

import atexit
import platform
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

from numpy.typing import NDArray

from engine.base import settings
from engine.base.errors import DeviceError

T = TypeVar("T")
_ENDING = "has ended"


class World(ABC):
    """Each rank hears from the one before it, on a thread of its own, however busy they are."""

    name: str  # of what carries the messages

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.hosts: list[str] = []  # by rank
        self.is_ending = self.has_failed = False
        self._left = ""  # says which rank has, once one has
        self._stop = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="engine watch", daemon=True)

    @abstractmethod
    def _all_gather(self, value: T) -> list[T]: ...

    @abstractmethod
    def shift(self, outgoing: NDArray[Any], incoming: NDArray[Any], to: int, source: int) -> None:
        """Send bytes to one rank, and receive as many from another."""

    @abstractmethod
    def _beat(self, seconds: float) -> bool:
        """Signal the next rank and wait so long. Returns whether the one before has signalled."""

    @abstractmethod
    def abort(self, status: int) -> NoReturn:
        """End every process of the job, from any thread."""

    @abstractmethod
    def _disconnect(self) -> None:
        """Called by every rank, once its watch is over."""

    def begin(self, watches: bool = True) -> None:
        self.hosts = self._all_gather(platform.node())
        report = sys.excepthook

        def note_failure(*exception: Any) -> None:
            report(*exception)
            self.has_failed = True

        sys.excepthook = note_failure
        atexit.register(self.end)
        if watches:
            self._watcher.start()

    def end(self) -> None:
        """Waits for the others to end too. Any that waits for this rank instead gets an error."""
        if self.has_failed:
            self.abort(1)
        if not self.is_ending:
            self.is_ending = True
            if not self._left:
                self._all_gather((_ENDING, None))
            self._stop.set()
            if self._watcher.is_alive():
                self._watcher.join()
            self._disconnect()

    def gather(self, doing: str, value: T) -> list[T]:
        """Every rank's value. All must call it, and say that they are `doing` the same."""
        if self._left:
            raise DeviceError(self._left)
        deeds, values = zip(*self._all_gather((doing, value)), strict=True)
        if _ENDING in deeds:
            self._left = f"{self.title(deeds.index(_ENDING))} has ended, but the others go on"
            raise DeviceError(self._left)
        usual = max(deeds, key=deeds.count)
        if odd := [rank for rank, deed in enumerate(deeds) if deed != usual]:
            raise DeviceError(
                f"ranks {deeds.index(usual)} and {odd[0]} are computing different things: one "
                f"{usual}, and {self.title(odd[0])} {deeds[odd[0]]}; every rank must run the same "
                "operations on sharded tensors, and read the same results"
            )
        return list(values)

    def title(self, rank: int) -> str:
        return f"rank {rank} on {self.hosts[rank]}" if self.hosts else f"rank {rank}"

    def neighbours(self) -> Sequence[int]:
        """The ranks on this host."""
        return [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.rank]]

    def give_up(self, cause: str) -> NoReturn:
        """The main thread may be anywhere, so it is not asked."""
        message = f"{cause}, so {self.title(self.rank)} ends the job\n"
        print(message, end="", file=sys.__stderr__, flush=True)
        self.abort(1)

    def _watch(self) -> None:
        """It counts beats and not seconds, so that a job may be suspended as a whole."""
        patience, missed = settings.timeout(), 0
        period = min(0.25, patience / 8)
        while not self._stop.is_set():
            missed = 0 if self._beat(period) else missed + 1
            if missed * period >= patience:
                self.give_up(
                    f"{self.title((self.rank - 1) % self.size)} has not been heard for "
                    f"{patience} s (ENGINE_TIMEOUT): it has stopped, or the network has"
                )
