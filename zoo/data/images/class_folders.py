"""Tells which folders of pictures are classes, and which are splits such as train and val."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from zoo.base.errors import ZooError
from zoo.data import cache
from zoo.data.archives import is_archive, unpack
from zoo.data.former import CURRENT, FORMER, split_folders
from zoo.data.images.pictures import is_picture
from zoo.data.layout import (
    HELD_OUT,
    TRAIN,
    each_path,
    first_held_out,
    list_folder,
    some,
    split_named,
    splits_among,
)

FORMAT = 1  # of an unpacked archive in the cache
MAX_DEPTH = 8  # of the folders within a class's
LAYOUT = "Pass --data with a folder of pictures for each class, or a table of them."
_AS_CLASSES = "If they are the classes, add --set data.top_folders=classes."
_INPUTS = {"image", "img", "jpegimage"}
_TARGETS = {"mask", "label", "annotation", "segmentation", "gt", "ground_truth"}
_UNSORTED = {*_INPUTS, "unknown", "unlabeled", "unlabelled", "all", "data", "test_image"}

log = logging.getLogger(__name__)


class ClassFolder(NamedTuple):
    name: str
    path: Path


Splits = dict[str, list[ClassFolder]]


def image_folders(
    paths: Path | str | Sequence[str], top: str = "auto", rules: int = CURRENT
) -> tuple[list[ClassFolder], list[ClassFolder]]:
    """The folders to train on, and any to validate on. `top` is the setting data.top_folders."""
    splits: Splits = {}
    given = each_path(paths)
    if rules == FORMER and len(given) == 1:
        return _former_folders(unpacked(Path(given[0])))
    named = splits_among(Path(path).name for path in given)
    for path in given:
        own = named.get(Path(path).name, TRAIN) if TRAIN in named.values() else TRAIN
        root = _unwrapped(unpacked(Path(path)))
        for split, folders in (_splits(root) if top == "auto" else _plain(root)).items():
            splits.setdefault(own if split == TRAIN else split, []).extend(folders)
    if TRAIN not in splits:  # As with only val, which is then what the user means.
        splits[TRAIN] = splits.pop(first_held_out(splits) or next(iter(splits)))
    train, held_out = splits.pop(TRAIN), splits.pop(first_held_out(splits) or "", [])
    if unused := dict.fromkeys(each.path.parent for folders in splits.values() for each in folders):
        log.info(f"Not using what is named as another split: {some(unused)}.")
    if top == "auto":
        _check_are_classes(train)
    for folder in train:
        _refuse_masks(folder.path)
    return train, held_out


def class_folders(root: Path) -> list[ClassFolder]:
    folders, files = list_folder(root)
    if not folders:
        found = f"pictures or files such as {files[0]}, but" if files else "no pictures:"
        raise ZooError(f"{root} has {found} no class folder. {LAYOUT}")
    return [ClassFolder(name, root / name) for name in folders]


def _former_folders(path: Path) -> tuple[list[ClassFolder], list[ClassFolder]]:
    for _ in range(MAX_DEPTH):
        folders = list_folder(path)[0]
        if len(folders) != 1 or any(map(is_picture, list_folder(path / folders[0])[1])):
            break
        path /= folders[0]
    train, held_out = split_folders(path)
    return class_folders(train), class_folders(held_out) if held_out else []


def _plain(root: Path) -> Splits:
    return {TRAIN: class_folders(root)}


def _splits(root: Path) -> Splits:
    folders = [name for name in list_folder(root)[0] if _has_pictures(root / name)]
    inner = {name: _inner_names(root / name) for name in folders}
    named = splits_among(folders)
    if len(folders) == 1 and inner[folders[0]] and split_named(folders[0])[0]:
        named = {folders[0]: TRAIN}
    others = [name for name in folders if name not in named]
    train = [name for name in named if named[name] == TRAIN]
    held_out = [name for name in named if named[name] in HELD_OUT]
    if named and not others:
        return _split_first(root, named)
    if any(len(inner[name]) > 1 for name in train):
        classes = set().union(*(inner[name] for name in train))
        if alike := [name for name in others if len(classes & inner[name]) > 1]:
            raise _unclear(root, [*train, *alike])
        if held_out:
            log.info(f"Not using folders beside the splits: {some(root / n for n in others)}.")
            return _split_first(root, named)
        if len(others) == 1:
            raise _unclear(root, [*train, *others])
    copies = [name for name in folders if len(inner[name] & set(folders) - {name}) > 1]
    if sorted_out := [name for name in held_out if name in copies]:
        splits = _split_first(root, {name: named[name] for name in sorted_out})
        return splits | {TRAIN: [f for f in class_folders(root) if f.name not in sorted_out]}
    if copies:
        raise ZooError(
            f"{root / copies[0]} holds folders of the same names as those beside it, so it may be "
            f"a copy of them. Pass --data with that folder, or move it away. {_AS_CLASSES}"
        )
    if all(TRAIN in splits_among(names).values() for names in inner.values()) and folders:
        return _class_first(root, folders)
    _check_classes(root, inner, [name for name in named if named[name] not in (TRAIN, "valid")])
    return _plain(root)


def _split_first(root: Path, named: dict[str, str]) -> Splits:
    """As train/cat and val/cat. A split with no class folders has no labels."""
    splits: Splits = {}
    classes = set().union(*(_inner_names(root / n) for n in named if named[n] == TRAIN))
    for name, split in named.items():
        folder = _unwrapped(root / name, only_splits=True)
        if split == TRAIN or not _is_unsorted(list_folder(folder)[0], classes):
            splits.setdefault(split, []).extend(class_folders(folder))
        else:
            log.info(f"Not using {folder}, whose pictures are in no class's folder.")
    return splits or _plain(root / next(iter(named)))


def _is_unsorted(folders: list[str], classes: set[str]) -> bool:
    """Loaders that need class folders have led to test/images and test/unknown."""
    return all(name not in classes and _singular(name) in _UNSORTED for name in folders)


def _class_first(root: Path, classes: list[str]) -> Splits:
    """As cat/train and cat/val."""
    splits: Splits = {}
    for name in classes:
        folders, files = list_folder(root / name)
        named = splits_among(folders)
        if stray := [*(each for each in folders if each not in named), *filter(is_picture, files)]:
            raise ZooError(f"{root / name / stray[0]} is in no split. Move it into one of them.")
        for each, split in named.items():
            splits.setdefault(split, []).append(ClassFolder(name, root / name / each))
    return splits


def _check_classes(root: Path, inner: dict[str, set[str]], tests: list[str]) -> None:
    """Folders that hold the same folders may be splits of any name, with the classes inside. Of
    the splits' own names, only train and valid are likely names of classes."""
    shared = Counter(name for names in inner.values() for name in names)
    twins = [name for name in inner if sum(shared[each] > 1 for each in inner[name]) > 1]
    if 2 * len(twins) > len(inner):
        raise _unclear(root, twins)
    if tests:
        raise ZooError(
            f"{root / tests[0]} may be a class, or pictures to test on. If it is a class, add "
            "--set data.top_folders=classes; otherwise move it away."
        )


def _check_are_classes(folders: list[ClassFolder]) -> None:
    """Another layout has its labels in pictures."""
    names = {_singular(folder.name): folder.path for folder in folders}
    if names.keys() & _INPUTS and (targets := sorted(names.keys() & _TARGETS)):
        raise ZooError(
            f"{names[targets[0]]} seems to hold the other folder's labels as pictures, and this "
            f"model gives a whole picture one class. {LAYOUT} {_AS_CLASSES}"
        )


def _refuse_masks(folder: Path) -> None:
    inner = {_singular(name): folder / name for name in list_folder(folder)[0]}
    for name in sorted(inner.keys() & _TARGETS) if inner.keys() & _INPUTS else ():
        if _has_pictures(inner[name]):
            raise ZooError(
                f"{inner[name]} seems to hold masks, which would be trained on as pictures of "
                "the class. Move it out of the class's folder."
            )


def _unclear(root: Path, names: Iterable[str]) -> ZooError:
    return ZooError(
        f"in {root}, the folders {some(names)} may be classes, or parts of the data with the "
        "classes inside. If they are parts, pass each to train on with a --data of its own, and "
        f"any to validate on with --set data.validation_path=PATH. {_AS_CLASSES}"
    )


def _inner_names(folder: Path) -> set[str]:
    return set(list_folder(_unwrapped(folder, only_splits=True))[0])


def _has_pictures(folder: Path, depth: int = MAX_DEPTH) -> bool:
    folders, files = list_folder(folder)
    if any(map(is_picture, files)) or not depth:  # Listing it will say that it is too deep.
        return True
    return any(_has_pictures(folder / name, depth - 1) for name in folders)


def unpacked(path: Path) -> Path:
    """An archive is unpacked once."""
    if path.is_file() and is_archive(path):
        archive, path = path, cache.entry("images", (FORMAT, cache.stamp(path)))
        if not path.is_dir():
            log.info("Unpacking %s into %s.", archive, path)
            unpack(archive, path)
    if not path.is_dir():
        fault = "is not a folder" if path.exists() else "does not exist"
        raise ZooError(f"{path} {fault}. {LAYOUT}")
    return path.absolute()


def _without_notes(root: Path, folders: list[str]) -> list[str]:
    """Beside images, a folder such as meta or annotations has no pictures, and is no class."""
    inputs = [name for name in folders if _singular(name) in _INPUTS]
    others = (name for name in folders if name not in inputs)
    return inputs if inputs and not any(_has_pictures(root / n) for n in others) else folders


def _singular(name: str) -> str:
    return name.lower().removesuffix("s")


def _unwrapped(path: Path, only_splits: bool = False) -> Path:
    """Unpacking often leaves one folder around the rest, as in test_set/test_set."""
    for _ in range(MAX_DEPTH):
        folders, files = list_folder(path)
        if len(folders) > 1 and not only_splits:
            folders = _without_notes(path, folders)
        if len(folders) != 1 or any(map(is_picture, files)):
            break
        repeats = split_named(folders[0])[0] and split_named(folders[0]) == split_named(path.name)
        is_class = any(map(is_picture, list_folder(path / folders[0])[1]))
        if not repeats and (is_class or only_splits):
            break
        path /= folders[0]
    return path
