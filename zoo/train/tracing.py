"""Records the kernels of a few steps for `zoo train --profile`."""

import logging
from contextlib import ExitStack
from pathlib import Path

import engine

TRACED_STEPS = 3

log = logging.getLogger(__name__)


class StepTrace:
    """Traces the steps after the first, which compiles. With no path it does nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._steps, self._stack = path, 0, ExitStack()

    def before_step(self) -> None:
        if self._path and self._steps == 1:
            self._stack.enter_context(engine.profile(trace=self._path))

    def after_step(self) -> None:
        self._steps += 1
        if self._steps > TRACED_STEPS:
            self.close()

    def close(self) -> None:
        self._stack.close()
        if self._path and self._steps > 1:
            log.info("The trace is in %s. Open it at https://ui.perfetto.dev.", self._path)
        elif self._path:
            log.warning("There is no trace: --profile needs a run of at least 2 steps.")
        self._path = None
