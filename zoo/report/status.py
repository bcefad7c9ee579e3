"""What the trainer tells those that follow a run, and what it asks of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from zoo.config.schema import Config
from zoo.report.account import Record, State


@dataclass(frozen=True)
class Status:
    """A run as it is now."""

    folder: Path
    config: Config
    state: State
    message: str  # Why it has not finished, and what to do.
    step: int
    steps: int
    facts: Mapping[str, Any]  # Of the model and the data, as the run's first lines give them.
    results: Mapping[str, Any]  # So far, as --json gives them.
    sections: Mapping[str, str]  # From the task's last evaluation: HTML by heading.
    history: Callable[[], Sequence[Record]]  # Reads every record so far.


class Watcher(Protocol):
    """Only the first rank has any."""

    def update(self, status: Status, records: Sequence[Record]) -> None:
        """Called as a run begins or resumes, a few times a second with the new records, and with
        the state in which the run ends."""

    def close(self) -> None:
        """Called however the run ends."""
