"""What follows a run while it trains: the report, and the loggers that `--log` names."""

import logging
import math
import time
from collections.abc import Sequence

from zoo.base.errors import ZooError
from zoo.config.schema import Config
from zoo.files.atomic import write_atomically
from zoo.report.account import PAGE_FILE, Account, Record, read_note
from zoo.report.curves import latest_scores
from zoo.report.loggers import LOGGERS
from zoo.report.page import render_report
from zoo.report.status import Status, Watcher

WRITE_SECONDS = 3.0  # The report is written so often,
SCORED_SECONDS = 1.0  # or so soon again after a validation,
MOST_TIME = 0.05  # unless that would take more than this share of the run's time.
_MEASURED = ("items_per_second", "tokens_per_second", "peak_flops_share", "memory_bytes")

log = logging.getLogger(__name__)


def watchers(config: Config) -> list[Watcher]:
    """Made before the run's folder is, so that a logger that cannot work leaves no trace."""
    return [Report(), *(LOGGERS[name]() for name in dict.fromkeys(config.train.log))]


class Report:
    def __init__(self) -> None:
        self._began: float | None = None
        self._costs: dict[str, float] = {}  # From before a resume, which may take no step.
        self._written, self._cost = -math.inf, 0.0
        self._has_news = self._has_steps = self._has_warned = False

    def update(self, status: Status, records: Sequence[Record]) -> None:
        if status.state != "running":
            self._write(status)
            return
        is_first = bool(records) and not self._has_steps
        self._has_steps |= is_first
        self._has_news |= any(name.startswith("val_") for record in records for name in record)
        pause = max(SCORED_SECONDS if self._has_news else WRITE_SECONDS, self._cost / MOST_TIME)
        if is_first or time.monotonic() - self._written >= pause:
            try:
                self._write(status)
            except ZooError as error:  # On Windows, a program that shows the page may hold it.
                if not self._has_warned:
                    log.warning(f"The report is not up to date: {error}")
                self._has_warned = True

    def close(self) -> None:
        pass

    def _write(self, status: Status) -> None:
        start, records = time.monotonic(), status.history()
        if self._began is None:
            note = read_note(status.folder) if status.step else {}
            self._began = note.get("began", 0.0) if status.step else time.time()
            earlier = note.get("results", {})
            self._costs = {name: earlier[name] for name in _MEASURED if name in earlier}
        so_far = {} if status.state == "finished" else latest_scores(records)
        account = Account(
            folder=status.folder,
            settings=status.config.to_table(),
            records=records,
            state=status.state,
            message=status.message,
            step=status.step,
            steps=status.steps,
            began=self._began,
            facts=status.facts,
            results={**self._costs, **so_far, **status.results},
            sections=status.sections,
        )
        try:
            account.write_note()
            write_atomically(status.folder / PAGE_FILE, render_report(account).encode())
        finally:
            self._written, self._has_news = time.monotonic(), False
            self._cost = self._written - start
