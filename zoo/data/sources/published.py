"""Chooses a subset and its splits in a data set's folder or on the hub, by its files' names alone.

So only the chosen files are downloaded.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from zoo.base.errors import ZooError
from zoo.data.layout import HELD_OUT, TRAIN, UNLABELLED, some, split_named, visible, walk
from zoo.data.on_hub import CARD, HubDataSet
from zoo.data.sources.card import Classes, Subset, front_matter, read_classes, read_subsets
from zoo.data.sources.mapping import ColumnMap

_SHARD = re.compile(r"(?P<split>\w+)-\d{5}-of-(?P<count>\d{5})\b.*")
_ABOUT = re.compile(r"README\.md|dataset_(infos?|dict)\.json|state\.json|.*\.py")
_SAVED = ("dataset_dict.json", "state.json")  # What the datasets library's save_to_disk leaves.
_LISTED = 12

log = logging.getLogger(__name__)

Splits = dict[str, list[str]]


@dataclass(frozen=True)
class Part:
    """One source: a --data, with its share of the other settings."""

    path: str
    subset: str = ""
    split: str = ""
    validation_split: str = ""
    mapping: ColumnMap = ColumnMap()  # noqa: RUF009 (it is frozen)
    inherited: tuple[ColumnMap, ...] = ()  # The first that fits a file is taken in its place.

    @property
    def title(self) -> str:
        on_hub = HubDataSet.named(self.path)
        name = on_hub.repository if on_hub else Path(self.path).name
        return " ".join(filter(None, (name, self.subset, self.split)))


@dataclass(frozen=True)
class Located:
    """A source on this machine. With no files to train on, the layout of `path` has to tell."""

    path: Path
    train: Sequence[Path] = ()
    held_out: Sequence[Path] = ()
    classes: Classes = ()  # Those that its card declares.


def locate(part: Part, patterns: Sequence[str], notes: list[str], scoring: bool = False) -> Located:
    """For `scoring`, `train` is what to score: the split that is named, or else held out."""
    if part.mapping and not scoring:
        notes.append(f"In {part.title}: {part.mapping}.")
    if on_hub := HubDataSet.named(part.path):
        root, names = on_hub.listing()
        names = [name for name in names if len(visible(name.split("/"))) > name.count("/")]
        _refuse_script(on_hub, names)
    elif _is_published(root := Path(part.path), part):
        names = [file.relative_to(root).as_posix() for file in walk(root)]
    elif part.subset and os.path.isfile(root):
        raise ZooError(f"{root} is one file, and has no subsets. Leave --subset out.")
    else:
        return Located(root, classes=read_classes(root / CARD))
    title = on_hub.repository if on_hub else part.path
    names = [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
    subset, folder, names, splits = _subset(root, names, part.subset, title, notes)
    splits = splits or _splits_by_name(names, folder, part)
    train, held_out = _choose(splits, part, title, scoring) if splits else ([], [])
    sides = [[name for split in side for name in splits[split]] for side in (train, held_out)]
    if splits:
        _note_choice(title, splits, train, held_out, notes)
    if on_hub:
        on_hub.fetch(root, [*sides[0], *sides[1]] or names)
    own, held = ([root / name for name in side] for side in sides)
    return Located(root / folder, own, held, read_classes(root / CARD, subset))


def _is_published(root: Path, part: Part) -> bool:
    is_asked = part.subset or part.split or part.validation_split
    return os.path.isdir(root) and bool(
        is_asked
        or front_matter(root / CARD)
        or any(os.path.isfile(root / name) for name in _SAVED)
        or any(any(root.glob(f"{folder}train*-00000-of-*")) for folder in ("", "data/"))
    )


def _refuse_script(data_set: HubDataSet, names: Collection[str]) -> None:
    if all(_ABOUT.fullmatch(name) for name in names):
        raise ZooError(
            f"{data_set.repository} has no files of data, and no data set's script is run. The hub "
            f"may have converted it: try {data_set.repository}@refs/convert/parquet."
        )


def _subset(
    root: Path, names: list[str], wanted: str, title: str, notes: list[str]
) -> tuple[str, str, list[str], Splits]:
    """Its name, folder and files, and the splits that the card gives. With no card, a folder."""
    if subsets := read_subsets(root / CARD, names):
        chosen = _choose_subset(subsets, wanted, title)
        if chosen.unread_options:
            raise ZooError(
                f"the card of {title} reads its files with the option {chosen.unread_options[0]}, "
                "which is not supported. Save the rows as Parquet or JSON lines, and pass those."
            )
        if len(subsets) > 1:
            notes.append(f"Of {title}, taking the subset {chosen.name}.")
        in_card = {name for subset in subsets for name in subset.files}
        kinds = {PurePosixPath(name).suffix for name in chosen.files}
        beside = [n for n in names if n not in in_card and PurePosixPath(n).suffix in kinds]
        if beside := [name for name in beside if not _ABOUT.fullmatch(name)]:
            notes.append(f"Not using files that the card of {title} leaves out: {some(beside)}.")
        folder = os.path.commonpath([os.path.dirname(name) for name in chosen.files])
        return chosen.name, "" if chosen.splits else folder, chosen.files, chosen.splits
    if not wanted:
        return "", "", names, {}
    for folder in (wanted, f"data/{wanted}"):
        if inside := [name for name in names if name.startswith(f"{folder}/")]:
            return wanted, folder, inside, {}
    folders = dict.fromkeys(name.partition("/")[0] for name in names if "/" in name)
    known = f"Its folders are {some(folders, _LISTED)}" if folders else "Leave --subset out"
    raise ZooError(f"{title} has no subset {wanted!r}. {known}.")


def _choose_subset(subsets: list[Subset], wanted: str, title: str) -> Subset:
    defaults = [each for each in subsets if each.is_default or len(subsets) == 1]
    if chosen := [each for each in subsets if each.name == wanted] if wanted else defaults:
        return chosen[0]
    fault = f"has no subset {wanted!r}" if wanted else "has several subsets"
    known = some((each.name for each in subsets), 4 * _LISTED)
    raise ZooError(f"{title} {fault}. Choose one with --subset: {known}.")


def _splits_by_name(names: list[str], folder: str, part: Part) -> Splits:
    """As the datasets library names shards; or more loosely, if the user has named a split."""
    names = [name for name in names if not _ABOUT.fullmatch(PurePosixPath(name).name)]
    # Beside a saved data set's shards, the library keeps what it has made of them.
    names = [name for name in names if not fnmatch(PurePosixPath(name).name, "cache-*.arrow")]
    asked = [*part.split.split("+"), *part.validation_split.split("+")]
    are_shards = all(_SHARD.fullmatch(PurePosixPath(name).name) for name in names)
    splits: Splits = {}
    for name in names if any(asked) or are_shards else ():
        splits.setdefault(_split_of(PurePosixPath(name).relative_to(folder), asked), []).append(
            name
        )
    if any(asked):
        return {split: own for split, own in splits.items() if split} or {TRAIN: names}
    if list(splits) in ([""], ["data"]):
        return {TRAIN: names}
    return splits if "" not in splits and any(_role(each) == TRAIN for each in splits) else {}


def _split_of(path: PurePosixPath, asked: Collection[str]) -> str:
    shard = _SHARD.fullmatch(path.name)
    own = shard["split"] if shard else path.name.partition(".")[0]
    if shard and own == "data" and path.suffix == ".arrow":
        return path.parent.name
    steps = [*path.parent.parts, own]
    if exact := [step for step in steps if step in asked]:
        return exact[0]
    for step in (*path.parent.parts, own if shard else path.name):
        if role := _role(step):
            alike = [name for name in asked if split_named(name) == (role, "")]
            return own if shard and step == own else [*alike, role][0]
    return own if shard or path.suffix in (".parquet", ".jsonl", ".csv", ".txt") else ""


def _role(split: str) -> str:
    return split_named(split)[0]


def _choose(splits: Splits, part: Part, title: str, scoring: bool) -> tuple[list[str], list[str]]:
    """The splits to train on, and those to validate on."""
    train, held_out = (_named(each, splits, title) for each in (part.split, part.validation_split))
    if both := [split for split in train if split in held_out and not scoring]:
        raise ZooError(f"the split {both[0]} is named both to train on and to validate on.")
    if scoring and (chosen := train or held_out or _held_out(splits, [])):
        return chosen, []
    if not train:
        others = [split for split in splits if split not in held_out]
        train = (
            [split for split in others if split == TRAIN]
            or [split for split in others if _role(split) == TRAIN]
            or [split for split in others if _role(split) not in (*HELD_OUT, UNLABELLED)]
            or others
        )
        if len(train) != 1:
            known = some(splits, _LISTED)
            raise ZooError(f"{title} has the splits {known}. Choose one to train on with --split.")
    return train, held_out or _held_out(splits, train)


def _named(given: str, splits: Splits, title: str) -> list[str]:
    """Several are joined with +, as in the datasets library."""
    if "[" in given:
        raise ZooError(
            f"{given} is a slice of a split. Name the split alone, and take a part of it with "
            "--set data.train_limit=N or data.test_limit=N."
        )
    names = list(dict.fromkeys(filter(None, given.split("+"))))
    if unknown := [name for name in names if name not in splits]:
        raise ZooError(f"{title} has no split {unknown[0]!r}, only {some(splits, _LISTED)}.")
    return names


def _held_out(splits: Splits, train: list[str]) -> list[str]:
    """test_sft goes with train_sft, and validation comes before test."""
    kinds = {split_named(split)[1] for split in train}
    found = [split for split in splits if _role(split) in HELD_OUT and split not in train]
    found.sort(key=lambda split: (split_named(split)[1] not in kinds, HELD_OUT.index(_role(split))))
    return found[:1]


def _note_choice(
    title: str, splits: Splits, train: list[str], held_out: list[str], notes: list[str]
) -> None:
    if unused := [split for split in splits if split not in (*train, *held_out)]:
        notes.append(f"Not using these splits of {title}: {some(unused, _LISTED)}.")
    for split in (*train, *held_out):
        paths = map(PurePosixPath, splits[split])
        shards = Counter((p.parent, int(m["count"])) for p in paths if (m := _SHARD.match(p.name)))
        for (_, count), present in shards.items():
            if present < count:
                notes.append(f"Of {title}, only {present} of {split}'s {count} shards are read.")
