"""Streams the rows of JSONL, JSON and CSV files, each with the line on which it begins, and those
of Parquet and Arrow files, each with its number."""

import ast
import csv
import json
import os
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

from zoo.base.errors import ZooError
from zoo.data.layout import some
from zoo.files import columnar
from zoo.files.text import read_blocks, read_head

MAX_ROW_CHARACTERS = 4_000_000
MAX_LINES_ABOVE_HEADER = 20
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_FIRST_OBJECT = re.compile(r"(\[\s*)?(?=\{)")
_BARE_HEADER = re.compile(rf'"?\w++"?([{_DELIMITERS}]"?\w++"?)++[\r\n]')
_QUOTED = re.compile(r' *"[^"]*+(?:""[^"]*+)*+"')
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")  # Joined files have marks; DOS ends with ^Z.

Rows = Iterator[tuple[int, Any]]
IsHeader = Callable[[Collection[str]], bool]


class RowError(ValueError):
    """What is wrong with a row. Whoever catches it knows the file and the line."""


class ColumnError(RowError):
    """It shows in a row, but mending that row would not end it."""


def field_name(name: str) -> str:
    return name.strip().lower()


def named_fields(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RowError(f"{name} must be an object with named fields, not {reprlib.repr(value)}")
    return {field_name(str(key)): each for key, each in value.items()}


def cell_text(value: Any, name: str) -> str:
    if isinstance(value, int | float) and value == value:  # pandas writes NaN for a missing value.
        return json.dumps(value)
    if isinstance(value, bytes):  # Some writers of Parquet do not mark text as such.
        with suppress(UnicodeDecodeError):
            value = value.decode()
    if not isinstance(value, str):
        given = "null" if value is None else reprlib.repr(value)
        raise RowError(f"{name} must be text, not {given}")
    if re.search("[\ud800-\udfff]", value):
        raise RowError(f"{name} holds half of a surrogate pair, which is not Unicode text")
    return value.replace("\r\n", "\n").replace("\0", "")


def parse_cell(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON, or as pandas writes it."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        try:
            return json.loads(json.dumps(parse(value)))  # Python has literals that JSON lacks.
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return value


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_columnar(path: Path) -> bool:
    return bool(columnar.columnar_format(path))


def is_json(path: Path) -> bool:
    if is_columnar(path):
        return False
    return suffix(path) in JSON_SUFFIXES or bool(_FIRST_OBJECT.match(read_head(path)))


def first_names(path: Path) -> list[str]:
    """Those of the JSON object or of the header that the text begins with, if it begins so."""
    if is_columnar(path):
        return list(map(field_name, columnar.column_names(path)))
    head = read_head(path)
    if start := _FIRST_OBJECT.match(head):
        try:
            names = list(json.JSONDecoder(strict=False).raw_decode(head, start.end())[0])
        except (ValueError, RecursionError):
            return []
    else:
        header = _BARE_HEADER.match(head)
        names = re.findall(r"\w+", header[0]) if header else []
    return list(map(field_name, names))


def place(path: PathLike[str], line: int) -> str:
    is_numbered = os.path.isfile(path) and is_columnar(Path(path))
    return f"{path}, {'row' if is_numbered else 'line'} {line}"


def row_error(path: PathLike[str], line: int, fault: object) -> ZooError:
    advice = "" if isinstance(fault, ColumnError) else " Mend or remove that row."
    return ZooError(f"{place(path, line)}: {str(fault).rstrip('.')}.{advice}")


def read_rows(path: Path, is_header: IsHeader, wanted: str, as_given: bool = False) -> Rows:
    """Of JSON, or of a table that has the `wanted` columns.

    Empty rows and repeats of the header are left out, unless the rows are wanted `as_given`: those
    that pandas would read, with the columns' names as the file spells them.
    """
    if is_columnar(path):
        return _columnar_rows(path, is_header, wanted, as_given)
    return json_rows(path) if is_json(path) else _table_rows(path, is_header, wanted, as_given)


def _columnar_rows(path: Path, is_header: IsHeader, wanted: str, as_given: bool) -> Rows:
    names = first_names(path)
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ZooError(f"{path}: two columns are named {twice[0]!r}. Rename one.")
    if not is_header(names):
        shown = some((repr(name[:60]) for name in names), 12)
        raise ZooError(f"{path} has the columns {shown}, but needs {wanted}.")
    for number, row in enumerate(columnar.read_rows(path), 1):
        if any(isinstance(cell, str) and len(cell) > MAX_ROW_CHARACTERS for cell in row.values()):
            raise row_error(path, number, f"it has over {MAX_ROW_CHARACTERS:,} characters")
        if as_given or any(cell is not None for cell in row.values()):
            yield number, row


def json_rows(path: Path) -> Rows:
    """The values of a JSON array, or those that follow one another, on any number of lines."""
    blocks = read_blocks(path, MAX_ROW_CHARACTERS)
    decoder = json.JSONDecoder(strict=False, parse_constant=_constant)
    text, position, line, in_array = "", 0, 1, False
    while True:
        while len(text) - position <= MAX_ROW_CHARACTERS and (block := next(blocks, "")):
            text, position = text[position:] + block, 0
        if position == len(text):
            break
        gap = _BETWEEN_ROWS.match(text, position)
        end = gap.end() if gap else position
        if end == position and text[position] == ("]" if in_array else "["):
            end, in_array = position + 1, not in_array
        if end == position:
            try:
                row, end = decoder.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                raise row_error(path, line, _json_fault(error, position, line)) from None
            if end - position > MAX_ROW_CHARACTERS:
                raise row_error(path, line, f"it has over {MAX_ROW_CHARACTERS:,} characters")
            yield line, row
        line, position = line + text.count("\n", position, end), end
    if in_array:
        raise ZooError(f"{path}, line {line}: the array has no closing ]. Is the file cut short?")


def _constant(name: str) -> float | None:
    """pandas writes NaN for a value that is missing."""
    return None if name == "NaN" else float(name)


def _table_rows(path: Path, is_header: IsHeader, wanted: str, as_given: bool) -> Rows:
    """Each row by its columns' names. The header gives the delimiter, and may follow a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    rest = lines(path)
    head = list(islice(rest, MAX_LINES_ABOVE_HEADER + 1))
    if not "".join(head).strip():
        return
    if not (found := _find_header(head, is_header)):
        shown = next(line for line in head if line.strip()).strip()[:80]
        raise ZooError(f"{path} needs a header with {wanted}, but begins with {shown!r}.")
    above, delimiter = found
    spellings = _cells(head[above], delimiter)
    names = list(map(field_name, spellings))
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ZooError(f"{path}, line {above + 1}: two columns are named {twice[0]!r}. Rename one.")
    needed = max(index for index, name in enumerate(names) if name) + 1
    spaced = f"{delimiter} " in head[above]  # If the header is not, a cell's first spaces are text.
    body: Iterator[str] = chain(head[above + 1 :], rest)
    if delimiter == "\t" and _has_a_row_on_each_line(path, above):
        body = map(_with_stray_quotes_escaped, body)
    reader = csv.reader(
        (last := each for each in body), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    line, last = above + 2, ""
    bare: list[int] = []  # Lines of only delimiters. Those that Excel leaves last are no rows.
    try:
        for cells in reader:
            is_filled = bool("".join(cells).strip())
            if (len(cells) < needed and is_filled) or any(cells[len(names) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {needed}")
            if not as_given:
                if is_filled and list(map(field_name, cells)) != names:
                    yield line, dict(zip(names, cells, strict=False))
            elif is_filled or '"' in last:
                yield from ((each, dict.fromkeys(spellings, "")) for each in bare)
                bare.clear()
                yield line, dict(zip(spellings, cells + [""] * (needed - len(cells)), strict=False))
            elif len(cells) > 1:
                bare.append(line)
            line = above + 2 + reader.line_num
    except csv.Error as error:
        advice = 'A cell with a delimiter, quote or line break goes in quotes, with each " doubled'
        raise row_error(path, line, f"{error}. {advice}") from error


def _has_a_row_on_each_line(path: Path, above: int) -> bool:
    """Then no quoted cell holds a tab or a line break."""
    return len({line.count("\t") for line in islice(lines(path), above, None) if line.strip()}) == 1


def _with_stray_quotes_escaped(line: str) -> str:
    """Scripts write TSV with no quoting, so a text may begin with a quote of its own."""
    cells = line.removesuffix("\n").split("\t")
    for number, cell in enumerate(cells):
        if cell.lstrip().startswith('"') and not _QUOTED.fullmatch(cell):
            cells[number] = '"' + cell.replace('"', '""') + '"'
    return "\t".join(cells) + "\n"


def _json_fault(error: Exception, start: int, line: int) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if not isinstance(error, json.JSONDecodeError):
        return "it holds a number with too many digits"
    rest = len(error.doc) - start
    cut_off = error.pos == len(error.doc) or error.msg.startswith("Unterminated")
    if cut_off and rest > MAX_ROW_CHARACTERS:
        return f"it has over {MAX_ROW_CHARACTERS:,} characters"
    line += error.doc.count("\n", start, error.pos)
    before = error.doc[max(start, error.pos - 20) : error.pos]
    near = before + error.doc[error.pos : error.pos + 20].partition("\n")[0]
    hint = "; JSON has no comma before a bracket" if re.search(r",\s*[]}]", near) else ""
    return f"not valid JSON ({error.msg.removesuffix(' at')}, on line {line} near {near!r}{hint})"


def lines(path: Path) -> Iterator[str]:
    """Only LF ends a line here: U+2028 and its kin are part of the text."""
    rest, count = "", 0
    for block in read_blocks(path):
        *whole, rest = (rest + block).split("\n")
        yield from (line.lstrip("\ufeff") + "\n" for line in whole)
        count += len(whole)
        if len(rest) > MAX_ROW_CHARACTERS:
            raise row_error(path, count + 1, f"it has over {MAX_ROW_CHARACTERS:,} characters")
    if rest := rest.rstrip("\x1a"):
        yield rest


def _find_header(head: list[str], is_header: IsHeader) -> tuple[int, str] | None:
    """The number of lines above the header, and the delimiter. A name may hold another delimiter,
    so of those that give a header, the one that parts the most columns in the next line wins."""
    for above, (line, below) in enumerate(zip(head, [*head[1:], ""], strict=True)):
        widths, below = {}, below[:MAX_ROW_CHARACTERS]
        for delimiter in _DELIMITERS:
            if is_header(names := list(map(field_name, _cells(line, delimiter)))):
                widths[delimiter] = len(names) if len(names) == len(_cells(below, delimiter)) else 1
        if widths:
            return above, max(widths, key=widths.__getitem__)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]
