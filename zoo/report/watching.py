"""What follows a run while it trains: the report, and the loggers that `--log` names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from zoo.config.schema import Config
from zoo.files.atomic import write_atomically
from zoo.report.page import render_report

Record = Mapping[str, float]  # A step's metrics, with its `step`.
State = Literal["running", "finished", "stopped", "diverged", "failed"]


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


class Report:
    def update(self, status: Status, records: Sequence[Record]) -> None:
        if status.state != "running":
            page = render_report(
                status.config, status.results, status.history(), status.sections, status.message
            )
            write_atomically(status.folder / "report.html", page.encode())

    def close(self) -> None:
        pass


def watchers(config: Config) -> list[Watcher]:
    """Made before the run's folder is, so that a logger that cannot work leaves no trace."""
    return [Report()]
