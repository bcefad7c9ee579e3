"""A file of data with the way to read it, the files of a run, and their rows."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from zoo.base.errors import ZooError
from zoo.data import cache
from zoo.data.layout import describe_splits
from zoo.data.order import Indices
from zoo.data.sources import mixing
from zoo.data.sources.card import Classes
from zoo.data.sources.mapping import ColumnMap
from zoo.data.text import rows
from zoo.data.text.fields import SPLIT_FIELDS, listed
from zoo.data.text.rows import IsHeader, Rows
from zoo.files import columnar

TELLING_ROWS = 1000  # Of JSON, whose rows may leave fields out: the first so many give its columns.


@dataclass(frozen=True)
class DataFile:
    path: Path
    source: int = 0  # The number of the --data that it comes from.
    mapping: ColumnMap = ColumnMap()  # noqa: RUF009 (it is frozen)
    partition: tuple[tuple[str, str], ...] = ()  # The columns that folders such as lang=en give.
    split: str = ""  # If given, only the rows that a column assigns to this split are read.
    card_classes: Classes = field(default=(), compare=False)  # The file's own come first.

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    @classmethod
    def of(cls, file: "DataFile | Path") -> "DataFile":
        return file if isinstance(file, DataFile) else cls(file)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def stamp(self) -> object:
        """For the key of what is made of it. It changes with the file, and with the reading."""
        return cache.stamp(self.path), self.mapping, self.partition, self.split, self.card_classes

    def place(self, line: int) -> str:
        """Such as "a.csv, line 3" or "a.parquet, row 2"."""
        return rows.place(self.path, line)

    def classes(self, field: str) -> tuple[str, ...]:
        """The names and the order that the file or its card declares for a field's classes."""
        declared = _by_field(self.card_classes) | self._own_classes()
        return declared.get(self.mapping.origin(rows.field_name(field)), ())

    def _own_classes(self) -> dict[str, tuple[str, ...]]:
        return _by_field(
            columnar.class_names(self.path).items() if rows.is_columnar(self.path) else ()
        )

    def rows(self, is_header: IsHeader, wanted: str) -> Rows:
        """Each row with its line. `is_header` knows the names that the reader takes, which
        `wanted` puts in words."""
        if not (self.mapping or self.partition or self.split or self.card_classes):
            return rows.read_rows(self.path, is_header, wanted)
        return self._changed_rows(is_header, wanted)

    def own_rows(self, is_header: IsHeader, wanted: str, as_given: bool = False) -> Rows:
        """With the file's own columns, before the mapping. `as_given` is that of `read_rows`."""
        mapping = self.mapping

        def is_own_header(names: Collection[str]) -> bool:
            if mapping.read and (len(names) > 1 or rows.is_columnar(self.path)):
                return mapping.reads_one_of(names) or all(map(str.isidentifier, names))
            return mapping.reads_one_of(names) or is_header([*names, *dict(self.partition)])

        wanted = f"the columns {listed(mapping.read)}" if mapping.read else wanted
        return rows.read_rows(self.path, is_own_header, wanted, as_given)

    def _changed_rows(self, is_header: IsHeader, wanted: str) -> Rows:
        mapping, partition = self.mapping, dict(self.partition)
        own, is_csv = (
            self._own_classes(),
            not (rows.is_json(self.path) or rows.is_columnar(self.path)),
        )
        numbered = {key: x for key, x in _by_field(self.card_classes).items() if key not in own}

        def named(line: int, row: Any) -> tuple[int, dict[str, Any]]:
            with blaming(self, line):
                fields = partition | rows.named_fields(row, "a row")
                for column in numbered.keys() & fields.keys():
                    value = rows.parse_cell(fields[column]) if is_csv else fields[column]
                    if type(value) in (int, list):
                        fields[column] = _class_name(value, column, numbered[column])
                return line, fields

        every: Rows = starmap(named, self.own_rows(is_header, wanted))
        if head := list(islice(every, TELLING_ROWS if rows.is_json(self.path) else 1)):
            names = dict.fromkeys(name for _, fields in head for name in fields)
            mapping.check(self, names)
            every = chain(head, every)
        for line, fields in every:
            if self.split and _taken_split(fields) != self.split:
                continue
            with blaming(self, line):
                fields = mapping.apply(fields)
            yield line, fields

    def count_splits(self) -> Counter[str]:
        """The rows of each split, in a file that has a column for that."""
        wanted = "a column named split, for --split to choose rows by"
        counts = Counter[str]()
        for line, row in rows.read_rows(
            self.path, lambda x: any(s in x for s in SPLIT_FIELDS), wanted
        ):
            with blaming(self, line):
                counts[_taken_split(rows.named_fields(row, "a row"))] += 1
        if not any(counts):
            raise ZooError(f"{self} has no column named split. Leave --split out.")
        return counts


def _by_field(classes: Iterable[tuple[str, tuple[str, ...]]]) -> dict[str, tuple[str, ...]]:
    return {rows.field_name(column): names for column, names in classes}


def _class_name(value: Any, column: str, names: tuple[str, ...]) -> Any:
    """The -1 of a row with no label stays."""
    if isinstance(value, list):
        return [_class_name(each, column, names) for each in value]
    if type(value) is not int or value < 0:
        return value
    if value >= len(names):
        raise rows.RowError(
            f"its {column} is {value}, but the card's classes end at {len(names) - 1}"
        )
    return names[value]


def _taken_split(fields: dict[str, Any]) -> str:
    """Removes it from the row."""
    column = next((name for name in SPLIT_FIELDS if name in fields), "split")
    return "" if (split := fields.pop(column, None)) is None else rows.field_name(str(split))


@dataclass(frozen=True)
class Found:
    """The files that the settings stand for."""

    train: list[DataFile]
    validation: list[DataFile]
    weights: tuple[float, ...] = ()  # Of each source. With none, each example counts once.
    titles: tuple[str, ...] = ()  # Of each source, for people.

    def describe(self, share: float) -> str:
        """For a run's first lines. The `share` is held out if there is nothing to validate on."""
        sides = ([file.path for file in files] for files in (self.train, self.validation))
        words = describe_splits(next(sides), next(sides), share)
        if named := dict.fromkeys(f.split for f in (*self.train, *self.validation) if f.split):
            return f"{words} (the rows of {' and of '.join(named)})"
        return words

    def grouped(self, files: Sequence[DataFile]) -> list[list[DataFile]]:
        """By their source if the sources have weights, or else all together."""
        groups: dict[int, list[DataFile]] = {}
        for file in files:
            groups.setdefault(file.source if self.weights else 0, []).append(file)
        return list(groups.values())

    def mixed(self, sources: ArrayLike) -> Indices:
        """An epoch's examples, by the source of each: all once, and some again, by the weights.

        Hold examples out before this, or their copies would be trained on.
        """
        return mixing.mixed(sources, self.weights, self.titles)


@dataclass(frozen=True)
class Row:
    file: DataFile
    line: int
    fields: dict[str, Any]  # By their names in lower case.
    spellings: tuple[str, ...] = ()  # Those names, as the file has them.

    def blamed(self) -> Any:
        """A context in which a RowError gets this row's file and line."""
        return blaming(self.file, self.line)


@contextmanager
def blaming(file: DataFile, line: int) -> Iterator[None]:
    try:
        yield
    except (rows.RowError, ZooError) as error:
        raise rows.row_error(file, line, error) from None


def read_rows(files: Sequence[DataFile], needs: Collection[str]) -> Iterator[Row]:
    """Every row of the files in turn, each of which must have the fields that are needed."""
    wanted = f"the columns {listed(needs)} (name others with --column FIELD=COLUMN)"
    for file in files:
        for line, value in file.rows(lambda names: all(name in names for name in needs), wanted):
            with blaming(file, line):
                fields = rows.named_fields(value, "a row")
                if missing := [name for name in needs if name not in fields]:
                    raise rows.RowError(
                        f"it has no {missing[0]!r}, only {listed(fields)}. If that has another "
                        f"name, add --column {missing[0]}=COLUMN"
                    )
            yield Row(file, line, fields, tuple(str(name).strip() for name in value))
