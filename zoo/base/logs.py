"""How logs and errors reach standard error, from a command or from `zoo.Trainer`."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zoo.base.errors import ZooError

_ENGINE = str(Path(__file__).parents[2] / "engine")  # Its lines would tell a user nothing.


def printable(text: str) -> str:
    """With control characters spelt out, so that they cannot steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(printable(self.format(record)), file=sys.stderr)


@contextmanager
def show_logs() -> Iterator[None]:
    logger, handler = logging.getLogger("zoo"), _AboveProgressBar()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    show = warnings.showwarning

    def show_ours_plainly(message: Any, category: Any, filename: str, *more: Any) -> None:
        if filename.startswith(_ENGINE):
            logger.warning("%s", message)
        else:
            show(message, category, filename, *more)

    warnings.showwarning = show_ours_plainly  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show
        logger.removeHandler(handler)


def explanation(error: Exception) -> str | None:
    """None for a bug."""
    engine = sys.modules.get("engine")  # If it was never imported, it raised nothing.
    mendable = (ZooError, OSError, MemoryError, getattr(engine, "EngineError", ZooError))
    if not isinstance(error, mendable):
        return None
    return printable(str(error)) or "out of memory. Lower --batch-size."
