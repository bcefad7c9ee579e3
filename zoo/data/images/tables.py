"""Lists the pictures that a table holds or names, with their labels.

Those inside a Parquet or an Arrow file are unpacked into the cache once, as an archive's are.
"""

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any
from unicodedata import normalize

from zoo.base.errors import ZooError
from zoo.data import cache
from zoo.data.images.pictures import SUFFIXES, is_picture
from zoo.data.layout import list_folder, split_named
from zoo.data.sources.files import DataFile, blaming
from zoo.data.text import cells, rows
from zoo.data.text.columns import LABEL_COLUMNS
from zoo.data.text.fields import Ledger, is_blank, is_harmless, listed
from zoo.files.atomic import new_folder

FORMAT = 1  # of the unpacked pictures in the cache
SAMPLE_ROWS = 50
_PICTURE_COLUMN = re.compile(r"(image|img|picture|photo|file)?[ _-]?(name|path|file|id)?s?")
_REFUSED = dict.fromkeys(
    ("weight", "weights", "sample_weight"), "weighs the row, and all rows count alike"
) | dict.fromkeys(
    ("objects", "bbox", "boxes", "mask", "segmentation", "annotation"),
    "says where things are in the picture, and a whole picture is given one class",
)
_HIDDEN = (None, "", -1, "-1")
_WANTED = "a column of pictures or of their paths, named image, and one named label"

log = logging.getLogger(__name__)


class NoPicturesError(ZooError):
    """None of a table's columns has pictures."""


@dataclass(frozen=True)
class PictureTable:
    file: DataFile
    picture: str  # These two are columns.
    label: str  # Or nothing, if the rows have no labels.
    folder: Path  # That the paths start from.
    is_trusted: bool  # A table from the hub may name no file outside its data set.

    @classmethod
    def open(cls, file: DataFile, is_trusted: bool = True, labelled: bool = True) -> "PictureTable":
        """By its first rows."""
        first_rows = [fields for _, fields in islice(table_rows(file), SAMPLE_ROWS)]
        if not first_rows:
            raise ZooError(f"{file} has no rows.")
        sample = {name: [row.get(name) for row in first_rows] for name in first_rows[0]}
        picture, folder = _picture_column(file, sample)
        label = _label_column(file, sample, picture) if labelled else ""
        return cls(file, picture, label, folder, is_trusted)

    @property
    def has_labels(self) -> bool:
        """A contest's test rows have no such column, or -1 or nothing in it."""
        sample = (fields.get(self.label) for _, fields in table_rows(self.file))
        return bool(self.label) and any(cell not in _HIDDEN for cell in sample)

    def entries(self, ledger: Ledger | None) -> Iterator[tuple[int, str, str]]:
        """Each row's line, the path of its picture, and its label."""
        for line, fields in table_rows(self.file):
            with blaming(self.file, line):
                if ledger:
                    ledger.enter(fields, (self.picture, self.label))
                label = _class_name(fields.get(self.label), self.label)
            yield line, self.picture_of(line, fields)[1], label

    def picture_of(self, line: int, fields: Mapping[str, Any]) -> tuple[str, str]:
        """Its name and its path."""
        with blaming(self.file, line):
            content, name = _parts(fields.get(self.picture), self.picture)
            if content is None:
                return name, self._path(name)
        if not self._home.is_dir():
            self._unpack(self._home)
        return name or f"row {line}", str(self._home / _own_name(line, name))

    @cached_property
    def _home(self) -> Path:
        """Of the pictures that are inside the table."""
        return cache.entry("images", (FORMAT, self.file.stamp, self.picture)) / self.file.name

    def _path(self, name: str) -> str:
        if "://" in name:
            raise rows.RowError(f"its {self.picture} is an address. Download the pictures first")
        if not self.is_trusted and (os.path.isabs(name) or ".." in PurePosixPath(name).parts):
            raise rows.RowError(f"its {self.picture} leads out of the data set")
        return os.path.abspath(_found(self.folder, name) or self.folder / name)

    def _unpack(self, home: Path) -> None:
        log.info("Unpacking the pictures of %s into %s.", self.file, home)
        with new_folder(home) as scratch:
            for line, fields in table_rows(self.file):
                with suppress(rows.RowError):  # It is raised when that row's picture is asked for.
                    content, name = _parts(fields.get(self.picture), self.picture)
                    if content is not None:
                        (scratch / _own_name(line, name)).write_bytes(content)


def make_ledger() -> Ledger:
    return Ledger(_REFUSED)


def table_rows(file: DataFile) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, row in file.rows(partial(_is_header, file), _WANTED):
        with blaming(file, line):
            fields = rows.named_fields(row, "a row")
        yield line, fields


def given_rows(file: DataFile) -> rows.Rows:
    """Empty ones too, and with the file's own columns."""
    return file.own_rows(partial(_is_header, file), _WANTED, as_given=True)


def _is_header(file: DataFile, names: Collection[str]) -> bool:
    """One column is enough if it is named for pictures, as in a list to predict for."""
    named = [*filter(None, names)]
    is_named_so = any(map(_PICTURE_COLUMN.fullmatch, named))
    return len(named) > 1 or rows.is_columnar(file.path) or is_named_so


def _parts(cell: Any, column: str) -> tuple[bytes | None, str]:
    """The picture's bytes and its name, of which one may be missing. datasets stores both."""
    content, name = (
        (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, cell)
    )
    if isinstance(content, bytes):
        return content, name if isinstance(name, str) else ""
    if is_blank(name):
        raise rows.RowError(f"it has no {column}")
    return None, rows.cell_text(name, f"its {column}").strip().replace("\\", "/")


def _class_name(cell: Any, column: str) -> str:
    if cells.is_list(cell):
        raise rows.RowError(f"its {column} is a list, and a picture has one class")
    return cells.label(cell, column)


def _own_name(line: int, given: str) -> str:
    """It shows in messages and in the report."""
    name = re.sub(r"[^\w.-]", "_", PurePosixPath(given).name, flags=re.ASCII)[-80:]
    return f"row-{line}-{name}" if name else f"row-{line}"


def _found(folder: Path, name: str) -> Path | None:
    """Contests list their pictures by id, with no ending. macOS spells accents apart."""
    names = dict.fromkeys((name, normalize("NFC", name), normalize("NFD", name)))
    endings = ("",) if is_picture(name) else ("", *SUFFIXES, ".JPG", ".JPEG", ".PNG")
    return next(
        filter(os.path.isfile, (folder / (x + end) for x in names for end in endings)), None
    )


def _picture_column(file: DataFile, sample: Mapping[str, list[Any]]) -> tuple[str, Path]:
    """Pictures that are in the table come before any that it names."""
    here, named = file.path.parent, dict[str, list[str]]()
    held = []
    for column in ["image"] if "image" in sample else sample:
        for cell in sample[column]:
            try:
                content, name = _parts(cell, column)
            except rows.RowError:
                continue
            if content is not None:
                held.append(column)
            elif is_picture(name) or _PICTURE_COLUMN.fullmatch(column):
                named.setdefault(column, []).append(name)
    places = dict.fromkeys(held, here) or {
        column: folder for column, names in named.items() if (folder := _home(file, names))
    }
    if len(places) > 1 and (held or not _name_the_same(places, named)):
        raise ZooError(
            f"{file} has several columns of pictures: {listed(places)}. Name one with "
            "--column image=COLUMN."
        )
    if not places and (lost := [n for names in named.values() for n in names if is_picture(n)]):
        raise ZooError(
            f"{file} names pictures such as {lost[0][:200]}, which are neither in {here} nor in a "
            "folder there. Say where they are, as in --template 'image=/photos/{COLUMN}'."
        )
    if not places:
        raise NoPicturesError(
            f"{file} has the columns {listed(sample)}, but needs {_WANTED}. Name others with "
            "--column image=COLUMN and --column label=COLUMN."
        )
    return next(iter(places.items()))


def _name_the_same(places: Mapping[str, Path], named: Mapping[str, list[str]]) -> bool:
    """As an id and a file's name do."""
    return len({_found(folder, named[column][0]) for column, folder in places.items()}) == 1


def _home(file: DataFile, names: list[str]) -> Path | None:
    """The table's own folder, or the one in it that has the pictures: train for train.csv."""
    here, split = file.path.parent, split_named(file.name)[0]
    if any("://" in name or _found(here, name) for name in names):
        return here
    inner = [here / name for name in list_folder(here)[0]]
    inner += [folder / folder.name for folder in inner]  # As unpacking leaves them.
    found = [folder for folder in inner if any(_found(folder, name) for name in names[:5])]
    found = [folder for folder in found if split_named(folder.name)[0] == split] or found
    if len(found) > 1:
        raise ZooError(
            f"the pictures that {file} names are both in {found[0]} and in {found[1]}. Say "
            f"which, as in --template 'image={found[0].name}/{{COLUMN}}'."
        )
    return found[0] if found else None


def _label_column(file: DataFile, sample: Mapping[str, list[Any]], picture: str) -> str:
    """One named label; or else the only one of a usual name, of declared classes, or at all."""
    others = [
        name
        for name in sample
        if name != picture and not (is_harmless(name) or _PICTURE_COLUMN.fullmatch(name))
    ]
    found = (
        [name for name in others if name in ("label", "labels")]
        or [name for name in others if name in LABEL_COLUMNS or file.classes(name)]
        or [name for name in others if name not in ("text", "caption", "split", *_REFUSED)]
    )
    if len(found) > 1:
        raise ZooError(
            f"{file} has several columns that may be the labels: {listed(found)}. Name one with "
            "--column label=COLUMN."
        )
    return found[0] if found else ""
