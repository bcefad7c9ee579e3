"""Streams the rows of Parquet and Arrow files, as the values that JSON would give.

Memory follows the size of a page or a batch, and not that of the file or of its row groups.
"""

import json
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from zoo.base.errors import ZooError
from zoo.base.extras import require
from zoo.files import mapped
from zoo.files.text import other_format

BATCH_ROWS = 256
BATCH_BYTES = 1 << 22
_END = b"\xff" * 4 + bytes(4)  # of an Arrow stream
_SUFFIXES = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "Parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "Arrow"),
}

Convert = Callable[[Any], Any]


def columnar_format(path: Path) -> str:
    """Parquet, Arrow or nothing. A file that is only named so counts, to be called damaged."""
    found = other_format(path)
    if found in ("", "binary"):
        return _SUFFIXES.get(path.suffix.lower(), "")
    return found if found in _SUFFIXES.values() else ""


def column_names(path: Path) -> list[str]:
    with _opened(path) as (schema, _):
        return list(schema.names)


def class_names(path: Path) -> dict[str, tuple[str, ...]]:
    """Of each column of numbered classes, as the datasets library notes them in the schema."""
    with _opened(path) as (schema, _):
        return _class_names(schema)


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """A class's number is given as its name, and a value that is missing or NaN as None."""
    with _opened(path) as (schema, batches):
        classes = _class_names(schema)
        converters = [
            _naming(classes[each.name]) if each.name in classes else _converter(each.type)
            for each in schema
        ]
        names = schema.names
        for batch in batches:
            columns = (_values(*each) for each in zip(batch.columns, converters, strict=True))
            for cells in zip(*columns, strict=True):
                yield dict(zip(names, cells, strict=True))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The schema and the batches. Whatever goes wrong in reading them names the file."""
    kind = columnar_format(path)
    arrow = require("pyarrow", f"{path} is {kind}, and reading it")
    try:
        with (_parquet if kind == "Parquet" else _arrow)(path) as opened:
            yield opened
    except (arrow.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
        raise ZooError(
            f"{path} is truncated or damaged, or is not {kind} ({cause}). Download or write it "
            "again."
        ) from error


@contextmanager
def _parquet(path: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
    from pyarrow.parquet import ParquetFile

    streamed = {"pre_buffer": False, "buffer_size": 1 << 16, "page_checksum_verification": True}
    with path.open("rb") as source, ParquetFile(source, **streamed) as file:
        yield file.schema_arrow, _parquet_batches(file)


def _parquet_batches(file: Any) -> Iterator[Any]:
    for number in range(file.num_row_groups):
        group, count = file.metadata.row_group(number), 0
        size = _batch_rows(group.num_rows, group.total_byte_size)
        for batch in file.iter_batches(size, [number], use_threads=False):
            batch.validate(full=True)
            count += len(batch)
            yield batch
        if count != group.num_rows:  # pyarrow passes over a page whose header it cannot place.
            raise ValueError(f"row group {number + 1} has {count:,} of its {group.num_rows:,} rows")


@contextmanager
def _arrow(path: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Mapped, since the whole table may be one batch."""
    import pyarrow

    content = pyarrow.py_buffer(pages := mapped.map_file(path))
    if pages[:6] == b"ARROW1":
        reader = pyarrow.ipc.open_file(content)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        if pages[-8:] != _END:  # Cut between two batches, a stream would read as a whole one.
            raise ValueError("the stream has no end mark")
        batches = reader = pyarrow.ipc.open_stream(content)
    yield reader.schema, _slices(batches, pages)


def _slices(batches: Iterator[Any], pages: mmap.mmap) -> Iterator[Any]:
    for batch in batches:
        batch.validate()
        size = _batch_rows(len(batch), batch.get_total_buffer_size())
        for start in range(0, len(batch), size):
            part = batch.slice(start, size)
            for column in part.columns:
                _check(column)
            yield part
            mapped.release(pages)


def _check(array: Any) -> None:
    """pyarrow trusts a file's offsets, and its own check of a slice reads all that it is cut of."""
    import pyarrow

    array.validate()
    if isinstance(array, pyarrow.StructArray):
        for number in range(array.type.num_fields):
            _check(array.field(number))
    elif isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray) and len(array):
        offsets = array.offsets.to_pylist()
        if offsets != sorted(offsets):
            raise ValueError("a list ends before it begins")
        _check(array.values.slice(offsets[0], offsets[-1] - offsets[0]))
    else:
        array.validate(full=True)


def _batch_rows(rows: int, size: int) -> int:
    return min(max(BATCH_BYTES * rows // max(size, 1), 1), BATCH_ROWS)


def _values(column: Any, convert: Convert | None) -> list[Any]:
    import pyarrow

    if pyarrow.types.is_timestamp(column.type):  # Python has no nanoseconds, nor every time zone.
        column = column.cast(pyarrow.timestamp("us"), safe=False)
    values = column.to_pylist()
    return [None if each is None else convert(each) for each in values] if convert else values


def _converter(kind: Any) -> Convert | None:
    """For values that are not None. There is none if they are right as they are."""
    from pyarrow import types

    if types.is_struct(kind):
        # Every object of a column has the keys of all, so a null is a key that it never had.
        fields = {each.name: _converter(each.type) or _same for each in kind}
        return lambda value: {k: fields[k](each) for k, each in value.items() if each is not None}
    if types.is_map(kind):
        item = _converter(kind.item_type) or _same
        return lambda pairs: {str(k): item(each) for k, each in pairs if each is not None}
    if types.is_dictionary(kind):
        return _converter(kind.value_type)
    if hasattr(kind, "value_type"):  # A list of any sort.
        inner = _converter(kind.value_type)
        return inner and (lambda items: [None if each is None else inner(each) for each in items])
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads
    if types.is_floating(kind) or types.is_decimal(kind):
        return lambda number: float(number) if number == number else None
    return str if types.is_temporal(kind) or hasattr(kind, "extension_name") else None


def _same(value: Any) -> Any:
    return value


def _naming(names: tuple[str, ...]) -> Convert:
    """A number that is no class, such as the -1 of a row with no label, stays."""

    def name(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(name, value))
        return names[value] if type(value) is int and 0 <= value < len(names) else value

    return name


def _class_names(schema: Any) -> dict[str, tuple[str, ...]]:
    found = {}
    with suppress(KeyError, TypeError, AttributeError):  # The note is optional, at every level.
        note = json.loads(schema.metadata[b"huggingface"])
        for column, feature in note["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if feature.get("_type") == "ClassLabel" and column in schema.names:
                found[column] = tuple(map(str, feature["names"]))
    return found
