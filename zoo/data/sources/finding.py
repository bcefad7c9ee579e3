"""Finds the files of text or of rows that the settings stand for, and the split of each."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from zoo.base.errors import ZooError
from zoo.data.former import CURRENT, FORMER
from zoo.data.layout import TRAIN, first_held_out, some
from zoo.data.sources.files import DataFile, Found
from zoo.data.sources.published import Located, Part, locate
from zoo.data.text import rows
from zoo.data.text.fields import listed
from zoo.data.text.files import (
    divided,
    find_files,
    former_files,
    holds_rows,
    readable,
    splits_of_paths,
)

if TYPE_CHECKING:
    from zoo.data.sources.settings import Sources

log = logging.getLogger(__name__)

Sides = tuple[list[DataFile], list[DataFile]]  # To train on, and to validate on.


def find(settings: "Sources", quiet: bool) -> Found:
    parts, notes = settings.parts(), list[str]()
    given = settings.validation_parts()
    if given:
        parts = [replace(part, validation_split="") for part in parts]
    train, held_out = _sides(parts, settings.files, settings.rules, notes)
    for note in () if quiet else notes:
        log.warning(note)
    if given:
        held_out = scored(given, settings.files, settings.rules, quiet)
        scored_paths = {file.path.resolve() for file in held_out}
        roots = [Path(part.path).resolve() for part in given if part.path not in settings.paths]
        outside = [
            file
            for file in train
            if (path := file.path.resolve()) not in scored_paths
            and not any(map(path.is_relative_to, roots))
        ]
        train = outside if outside and settings.rules == CURRENT else train
    if settings.weights and (idle := set(range(len(parts))) - {file.source for file in train}):
        raise ZooError(
            f"{parts[min(idle)].title} has a weight, but nothing of its own to train on. Leave it "
            "out, or pass it with --validation."
        )
    return Found(train, held_out, settings.weights, tuple(part.title for part in parts))


def scored(
    parts: Sequence[Part], patterns: Sequence[str], rules: int, quiet: bool = False
) -> list[DataFile]:
    files, notes = dict[DataFile, int](), list[str]()
    for number, part in enumerate(parts):
        whole, held_out = _sides([part], patterns, rules, notes, scoring=True)
        files |= dict.fromkeys(whole if part.split else held_out or whole, number)
    for note in () if quiet else notes:
        log.warning(note)
    return [replace(file, source=number) for file, number in files.items()]


def _sides(
    parts: Sequence[Part],
    patterns: Sequence[str],
    rules: int,
    notes: list[str],
    scoring: bool = False,
) -> Sides:
    if rules == FORMER and len(parts) == 1 and (old := former_files(Path(parts[0].path), patterns)):
        return list(map(DataFile, old[0])), list(map(DataFile, old[1]))
    places = [locate(part, patterns, notes, scoring) for part in parts]
    named = splits_of_paths([place.path for place in places if not place.train])
    chosen = first_held_out(set(named.values()))
    train, held_out = dict[object, DataFile](), dict[object, DataFile]()
    for number, (part, place) in enumerate(zip(parts, places, strict=True)):
        own, held = sides_of_source(number, part, place, patterns, notes)
        if (split := TRAIN if part.split else named.get(place.path, TRAIN)) != TRAIN:
            own, held = [], own if split == chosen else []
            notes += [] if held else [f"Not training on {place.path}, which is named as held out."]
        # A file that two paths lead to is read once.
        train |= {replace(file, source=0): file for file in own}
        held_out |= {replace(file, source=0): file for file in held}
    return [file for key, file in train.items() if key not in held_out], list(held_out.values())


def sides_of_source(
    number: int, part: Part, place: Located, patterns: Sequence[str], notes: list[str]
) -> Sides:
    def described(path: Path, split: str = "") -> DataFile:
        if (part.mapping.read or split) and not (holds_rows(path) or rows.first_names(path)):
            raise ZooError(
                f"{path} is plain text, with no columns for --column, --template or --split. Give "
                "those once for each --data, and leave them empty for this one."
            )
        file = DataFile(
            path, number, part.mapping, _partition(path, place.path), split, place.classes
        )
        others = [replace(file, mapping=each) for each in part.inherited if each.read]
        if fitting := next(filter(_has_its_columns, others), None):
            return fitting
        if others:
            notes.append(f"{path} lacks what --column or --template names, and is read as it is.")
        return file

    if place.train:
        sides = [readable(list(side), place.path, notes) for side in (place.train, place.held_out)]
    elif os.path.isfile(place.path) and (part.split or part.validation_split):
        (path,) = find_files(place.path, patterns, notes)
        asked = [each.lower().split("+") for each in (part.split or TRAIN, part.validation_split)]
        train, held = ([described(path, split) for split in side if split] for side in asked)
        _account_for_rows([*train, *held], notes)
        return train, held
    else:
        sides = list(divided(find_files(place.path, patterns, notes), place.path, notes))
    return list(map(described, sides[0])), list(map(described, sides[1]))


def _account_for_rows(files: list[DataFile], notes: list[str]) -> None:
    """Of one file, whose rows have their splits in a column."""
    file, counts, taken = files[0], files[0].count_splits(), [each.split for each in files]
    if len(set(taken)) < len(taken):
        raise ZooError(f"a split of {file} is named both to train on and to validate on.")
    if lacking := [split for split in taken if split not in counts]:
        raise ZooError(f"{file} has no row of the split {lacking[0]!r}, only {listed(counts)}.")
    if left := [f"{n:,} of {name[:60]!r}" for name, n in counts.items() if name not in taken]:
        notes.append(f"Not using the rows of other splits in {file}: {some(left, 12)}.")


def _has_its_columns(file: DataFile) -> bool:
    """Whatever else is wrong with it will be said when it is read."""
    try:
        return next(file.rows(lambda names: False, ""), None) is not None
    except ZooError:
        return False


def _partition(path: Path, root: Path) -> tuple[tuple[str, str], ...]:
    """Spark and pyarrow keep a column in the names of folders, such as label=spam."""
    folders = path.relative_to(root).parts[:-1]
    pairs = [folder.split("=", 1) for folder in folders if "=" in folder]
    if not (pairs and rows.is_columnar(path)):
        return ()
    return tuple(
        (rows.field_name(name), unquote(value).replace("__HIVE_DEFAULT_PARTITION__", ""))
        for name, value in pairs
    )
