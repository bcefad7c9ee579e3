"""How logs and errors reach standard error, from a command or from `zoo.Trainer`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from zoo.errors import ZooError
from zoo.files.text import printable


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(printable(self.format(record)), file=sys.stderr)


@contextmanager
def show_logs() -> Iterator[None]:
    logger, handler = logging.getLogger("zoo"), _AboveProgressBar()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def explanation(error: Exception) -> str | None:
    """None for a bug."""
    engine = sys.modules.get("engine")  # If it was never imported, it raised nothing.
    mendable = (ZooError, OSError, MemoryError, getattr(engine, "EngineError", ZooError))
    if not isinstance(error, mendable):
        return None
    return printable(str(error)) or "out of memory. Lower --batch-size."
