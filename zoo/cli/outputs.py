"""Writes the results of `zoo predict` and `zoo embed`, one for each input, as CSV or JSON lines."""

import csv
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from zoo.base.errors import ZooError
from zoo.base.logs import printable
from zoo.cli.inputs import Input
from zoo.config.values import choose
from zoo.files.atomic import write_atomically

FORMATS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_FORMULA = re.compile(r"\s*[-+=@＝＋－＠]|[\t\r\n]")  # how a cell begins that spreadsheets compute

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Destination:
    form: str
    file: Path | None  # or standard output

    @classmethod
    def of(
        cls, out: Path | None, form: str | None, as_json: bool, others: Sequence[str] = ()
    ) -> Self | None:
        """None if no table is wanted. It is checked before the work is done.

        `others` are the endings of the files that the command itself writes.
        """
        if form is None and out is None:
            return None
        form = choose(form, dict.fromkeys(FORMATS.values()), "--format") if form else None
        if out is None:
            if as_json:
                raise ZooError("--json and --format both choose what is printed. Pass one.")
            return cls(str(form), None)
        check_new(out)
        if not (form := form or FORMATS.get(out.suffix.lower())):
            endings = ", ".join((*others, *FORMATS))
            raise ZooError(f"--out must end in {endings}, or come with --format.")
        return cls(form, out)

    def write(
        self, inputs: Sequence[Input], entries: Iterable[Fields], cells: Iterable[Fields]
    ) -> None:
        """JSON lines have the `entries`, and a table the `cells`. Both keep a row's own columns."""
        if self.form == "jsonl":
            lines = (
                json.dumps({**entry, **({"row": _plain(given.row)} if given.row else {})}) + "\n"
                for given, entry in zip(inputs, entries, strict=True)
            )
            text = "".join(lines)
        else:
            text = _table(inputs, list(cells), "\t" if self.form == "tsv" else ",")
        if self.file:
            write_atomically(self.file, text.encode(errors="backslashreplace"))
        else:
            sys.stdout.write(printable(text) if sys.stdout.isatty() else text)


def check_new(file: Path) -> None:
    if os.path.lexists(file):
        raise ZooError(f"{file} already exists. Choose another --out.")


def raise_for_faults(results: Sequence[object]) -> None:
    if faults := [each for each in results if isinstance(each, ZooError)]:
        if len(results) == 1:
            raise faults[0]
        raise ZooError(f"{len(faults):,} of {len(results):,} inputs have no result: {faults[0]}")


def _table(inputs: Sequence[Input], cells: Sequence[Fields], delimiter: str) -> str:
    given = [_plain(each.row) or each.named for each in inputs]
    theirs, ours = (
        [*dict.fromkeys(name for row in rows for name in row)] for rows in (given, cells)
    )
    ours.sort(key=lambda name: name == "error")
    prefix, taken = "", {name.lower() for name in theirs}
    while any(prefix + name.lower() in taken for name in ours):  # as when results are read again
        prefix += "new_"
    rows = [[*theirs, *(prefix + name for name in ours)]]
    rows += [[*map(a.get, theirs), *map(b.get, ours)] for a, b in zip(given, cells, strict=True)]
    return "".join(_line(row, delimiter) for row in rows)


def _line(row: Iterable[Any], delimiter: str) -> str:
    """The writer quotes only the line breaks that are in its own."""
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(map(_cell, row))
    return text.getvalue().removesuffix("\r\n") + "\n"


def _cell(value: Any) -> Any:
    """A text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _plain(value: Any) -> Any:
    """In JSON's types. Bytes, such as a picture's, are left out."""
    if isinstance(value, Mapping):
        return {str(key): _plain(x) for key, x in value.items() if not isinstance(x, bytes)}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)
