"""What reaches the terminal: results on standard output, logs and errors on standard error."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from zoo.errors import ZooError
from zoo.files.text import printable
from zoo.report.summary import describe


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


@contextmanager
def explain_errors() -> Iterator[None]:
    """What a user can mend becomes a message and an exit code. Bugs keep their traceback."""
    try:
        yield
    except Exception as error:
        if (message := explanation(error)) is None:
            raise
        print(f"zoo: {message}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))


def explanation(error: Exception) -> str | None:
    """None for a bug."""
    engine = sys.modules.get("engine")  # If it was never imported, it raised nothing.
    mendable = (ZooError, OSError, MemoryError, getattr(engine, "EngineError", ZooError))
    if not isinstance(error, mendable):
        return None
    return printable(str(error)) or "out of memory. Lower --batch-size."


def print_results(results: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(results)
    else:
        print_table(describe({name: each for name, each in results.items() if name != "sample"}))
        if "sample" in results:
            print(f"\nA sample:\n\n{printable(results['sample'])}")


def print_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(value, allow_nan=False))


def print_table(rows: Mapping[str, str], indent: str = "") -> None:
    width = max(map(len, rows), default=0)
    for label, text in rows.items():
        print(f"{indent}{label:<{width}}  {text}")
