"""Keeps a run's watchers, its report and any loggers, up to date."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

from zoo.devices import ranks
from zoo.report.account import Record, State
from zoo.report.status import Status
from zoo.report.watching import watchers
from zoo.runs.folder import RunFolder
from zoo.train.loop import Loop


class Reporter:
    def __init__(self, loop: Loop, facts: Mapping[str, Any]) -> None:
        self._loop, self._facts, self._stack = loop, facts, ExitStack()
        found = watchers(loop.config) if ranks.is_first() else []
        self._watchers = [self._stack.enter_context(closing(each)) for each in found]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def report(
        self, folder: RunFolder, state: State, message: str = "", records: Sequence[Record] = ()
    ) -> None:
        loop, evaluation = self._loop, self._loop.validation.latest
        status = Status(
            folder=folder.path,
            config=loop.config,
            state=state,
            message=message,
            step=loop.step,
            steps=loop.schedule.steps,
            facts=self._facts,
            results=loop.results(),
            sections=evaluation.sections if evaluation else {},
            history=folder.read_history,
        )
        for watcher in self._watchers:
            watcher.update(status, records)
