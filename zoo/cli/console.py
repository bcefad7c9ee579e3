"""What reaches the terminal: results on standard output, logs and errors on standard error."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from zoo.base.logs import explanation, printable
from zoo.report.summary import describe, with_f1_alone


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


def print_results(results: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(results)
    else:
        print_table(describe({name: each for name, each in results.items() if name != "sample"}))
        if "sample" in results:
            print(f"\nA sample:\n\n{printable(results['sample'])}")


def print_json(value: Mapping[str, Any]) -> None:
    print(json.dumps(value, allow_nan=False))


def print_columns(titles: Sequence[str], results: Sequence[Mapping[str, Any]]) -> None:
    """Results side by side, each under its title. Words that are the same for all stand once."""
    shared = {
        name: value
        for name, value in results[0].items()
        if isinstance(value, str) and all(each.get(name) == value for each in results)
    }
    own = ({k: v for k, v in each.items() if k not in shared} for each in results)
    columns = [describe(with_f1_alone(each)) for each in own]
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [["", *titles], *([row, *(each.get(row, "") for each in columns)] for row in labels)]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
    print()
    print_table(describe(shared))


def print_table(rows: Mapping[str, str], indent: str = "") -> None:
    width = max(map(len, rows), default=0)
    for label, text in rows.items():
        print(f"{indent}{label:<{width}}  {text}")
