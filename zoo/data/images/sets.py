"""Finds the labelled pictures that the settings stand for, in class folders and in tables."""

import logging
import os
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zoo.base.errors import ZooError
from zoo.data.archives import is_archive
from zoo.data.former import FORMER
from zoo.data.images.class_folders import ClassFolder, class_folders, image_folders, unpacked
from zoo.data.images.folders import ImageFiles, checked, joined, list_images
from zoo.data.images.pictures import is_picture
from zoo.data.images.table_search import is_table, tables_in
from zoo.data.images.tables import PictureTable, make_ledger
from zoo.data.layout import TRAIN, describe_splits, list_folder, some, split_named
from zoo.data.on_hub import HubDataSet
from zoo.data.order import Indices
from zoo.data.sources import Sources, mixing
from zoo.data.sources.finding import sides_of_source
from zoo.data.sources.published import Located, Part, locate
from zoo.data.text.classes import Labels
from zoo.data.text.files import divided, splits_of_paths
from zoo.data.text.labelled import declared_classes
from zoo.data.workers import Workers

MOST_MISSING = 0.1  # The share of a table's pictures that may be lost or damaged.

log = logging.getLogger(__name__)


class _Place(NamedTuple):
    source: int  # The number of its --data.
    where: ClassFolder | PictureTable


Sides = tuple[list[_Place], list[_Place]]  # To train on, and to validate on.


class PictureSet:
    """Each side is listed when it is first asked for."""

    def __init__(
        self, data: Sources, workers: Workers, top: str = "auto", white: float = 0
    ) -> None:
        """`top` and `white` are the settings data.top_folders and data.white_level."""
        self._data, self._workers, self._top, self._white = data, workers, top, white
        self._parts = data.parts()
        self.taken: dict[str, str] = {}  # Which columns were read as what, for people.
        self.skipped = 0  # Of the pictures that have been listed, those that cannot be read.

    @cached_property
    def train(self) -> ImageFiles:
        return self._list(self._sides[0])

    @cached_property
    def validation(self) -> ImageFiles | None:
        return self._list(self._held_out) if self._held_out else None

    @property
    def has_validation(self) -> bool:
        return bool(self._held_out)

    def describe(self, share: float) -> str:
        return describe_splits(_shown(self._sides[0]), _shown(self._held_out), share)

    def mixed(self, files: ImageFiles) -> Indices:
        """An epoch's pictures, by the sources' weights."""
        return mixing.mixed(files.sources, self._data.weights, [p.title for p in self._parts])

    @cached_property
    def _sides(self) -> Sides:
        parts = self._parts
        if self._data.validation_paths:
            parts = [replace(part, validation_split="") for part in parts]
        return self._find(parts, scoring=False)

    @cached_property
    def _held_out(self) -> list[_Place]:
        parts = self._data.validation_parts()
        found = ((part, self._find([part], scoring=True)) for part in parts)
        given = [x for part, (own, held) in found for x in (own if part.split else held or own)]
        return given or self._sides[1]

    def _find(self, parts: Sequence[Part], scoring: bool) -> Sides:
        notes, train, held_out = list[str](), list[_Place](), list[_Place]()
        places = [locate(part, self._data.files, notes, scoring) for part in parts]
        named = splits_of_paths([place.path for place in places if not place.train])
        plain = []  # Their names may tell their splits, so they are looked at together.
        for number, (part, place) in enumerate(zip(parts, places, strict=True)):
            if sides := self._tables(number, part, place, notes) or _named_folders(place, notes):
                own, held = ([_Place(number, each) for each in side] for side in sides)
                is_held = named.get(place.path, TRAIN) != TRAIN and not part.split
                train, held_out = train + own * (not is_held), held_out + (own if is_held else held)
            elif part.mapping.read:
                raise ZooError(f"{part.path} has no table of pictures for --column to apply to.")
            else:
                plain += [(number, path) for path in _archives_or(place)]
        for group in [[each] for each in plain] if self._data.weights else [plain] * bool(plain):
            folders = image_folders([str(p) for _, p in group], self._top, self._data.rules)
            train += [_Place(group[0][0], each) for each in folders[0]]
            held_out += [_Place(group[0][0], each) for each in folders[1]]
        for note in notes:
            log.warning(note)
        return train, held_out

    def _tables(
        self, number: int, part: Part, place: Located, notes: list[str]
    ) -> list[list[PictureTable]] | None:
        """Those to train on and to validate on, unless folders give the classes."""
        if self._data.rules == FORMER or self._top == "classes":
            return None
        is_trusted = not HubDataSet.named(part.path)
        if os.path.isfile(place.path) and is_archive(place.path):
            place = Located(unpacked(place.path))
        if os.path.isdir(place.path):
            sides = [[p for p in side if is_table(p)] for side in (place.train, place.held_out)]
            if not place.train:
                found = tables_in(place.path, [*part.inherited, part.mapping][0], notes)
                sides = list(divided(found, place.path, notes)) if found else sides
            if not sides[0]:
                return None
            place = replace(place, train=sides[0], held_out=sides[1])
        elif not os.path.isfile(place.path) or is_picture(place.path.name):
            return None
        files = sides_of_source(number, part, place, ("*",), notes)
        train, held = ([PictureTable.open(file, is_trusted) for file in side] for side in files)
        if unlabelled := [x for x in held if not (part.validation_split or x.has_labels)]:
            notes.append(f"Not using {some(t.file.name for t in unlabelled)}, with no labels.")
        return [train, [table for table in held if table not in unlabelled]]

    def _list(self, places: list[_Place]) -> ImageFiles:
        groups: dict[tuple[int, bool], list] = {}
        for source, where in places:
            groups.setdefault((source, isinstance(where, PictureTable)), []).append(where)
        manner = self._workers, self._white, self._data.rules
        listings = []
        for (source, are_tables), group in groups.items():
            files = self._list_tables(group) if are_tables else list_images(group, *manner)
            listings.append(replace(files, sources=np.full(len(files), source, np.int16)))
            self.skipped += files.skipped
        return joined(listings)

    def _list_tables(self, tables: list[PictureTable]) -> ImageFiles:
        ledger, labels = make_ledger(), Labels()
        names, ends, codes = bytearray(), array("q", [0]), array("q")
        for table in tables:
            if not table.label:
                raise ZooError(f"{table.file} has no labels. Name them with --column label=COLUMN.")
            for line, path, label in table.entries(ledger):
                codes.append(labels.enter(label, table.file, line))
                names += os.fsencode(path)
                ends.append(len(names))
        declared = declared_classes(table.file.classes(table.label) for table in tables)
        classes, numbers = labels.numbered([x for x in declared if x in labels.found], "auto")
        numbered = numbers[np.asarray(codes)]
        spans = np.column_stack([ends[:-1], ends[1:]])
        files = ImageFiles(Path(), classes, bytes(names), spans, numbered)
        title = some(dict.fromkeys(table.file for table in tables), 1)
        files = checked(replace(files, title=title), self._workers, self._white)
        if files.skipped > max(MOST_MISSING * len(numbered), 1):
            raise ZooError(
                f"{files.skipped:,} of the {len(numbered):,} pictures of {title} cannot be read. "
                "Bring them back, or remove their rows."
            )
        taken = {
            f"{role}_column": ", ".join(dict.fromkeys(getattr(table, role) for table in tables))
            for role in ("picture", "label")
        }
        self.taken = taken | {"unused_columns": ledger.unknown} | self.taken
        self.taken = {name: text for name, text in self.taken.items() if text}
        return files


def _named_folders(place: Located, notes: list[str]) -> list[list[ClassFolder]] | None:
    """The class folders of the splits that a card or the user has named."""
    sides = []
    for files in (place.train, place.held_out):
        parents = list(dict.fromkeys(file.parent for file in files if is_picture(file.name)))
        if parents[1:] and all(split_named(parent.name)[0] for parent in parents):  # As cat/train.
            sides.append([ClassFolder(parent.parent.name, parent) for parent in parents])
        elif parents[1:] or (parents and not sides):
            sides.append(class_folders(Path(os.path.commonpath(parents))))
        else:
            sides.append([])
            notes += [
                f"Not using {each}, whose pictures are in no class's folder." for each in parents
            ]
    return sides if sides[0] else None


def _archives_or(place: Located) -> list[Path]:
    """A data set on the hub may be nothing but archives."""
    files = [*place.train, *place.held_out]
    if not files and os.path.isdir(place.path) and not (listing := list_folder(place.path))[0]:
        files = [place.path / name for name in listing[1]]
    return [file for file in files if is_archive(file)] or [place.path]


def _shown(places: list[_Place]) -> list[Path]:
    """Tables, and the folders around the classes, or those inside if the splits are there."""
    paths = (
        where.file.path
        if isinstance(where, PictureTable)
        else (where.path.parent if where.path.name == where.name else where.path)
        for _, where in places
    )
    return list(dict.fromkeys(paths))
