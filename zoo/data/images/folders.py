"""Lists the pictures in a folder of class folders, and sets aside those that cannot be decoded."""

import hashlib
import logging
import os
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from zoo.data import cache
from zoo.data.archives import is_archive, unpack
from zoo.data.images.imagenet import class_names
from zoo.data.images.pictures import FORMATS, find_faults
from zoo.data.layout import list_folder, split_folders
from zoo.data.order import Indices
from zoo.data.workers import Workers
from zoo.errors import ZooError, suggest
from zoo.files.json_file import read_object, write_object

FORMAT = 1  # of what is cached: an unpacked archive, and a list of faults
MAX_DEPTH = 8  # of the folders within a class's
FAULTS_NAMED = 20
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp"),
    *(".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)
_CHECKED_AT_ONCE = 64
_LAYOUT = "Pass --data with a folder that has a folder of pictures for each class."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageFiles:
    """Labelled pictures. Their names lie end to end, since a million strings take far more room."""

    root: Path
    classes: tuple[str, ...]
    names: bytes
    spans: NDArray[np.int64]  # [count, 2]: where each name begins and ends
    labels: NDArray[np.int64]
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        """The path below the root."""
        return os.fsdecode(self.names[slice(*self.spans[index])])

    def paths(self, indices: Sequence[int] | Indices) -> list[str]:
        return [os.path.join(self.root, self.name(index)) for index in indices]

    def take(self, indices: Indices) -> "ImageFiles":
        return replace(self, spans=self.spans[indices], labels=self.labels[indices])

    @property
    def digest(self) -> str:
        """Equal for copies of the folder in other places."""
        return hashlib.sha256(self.names + self.spans.tobytes()).hexdigest()

    def numbered_as(self, classes: Sequence[str]) -> "ImageFiles":
        """With the labels of a model's classes, which a folder may name by id or in words."""
        numbers = {_key(name): number for number, name in enumerate(class_names(classes))}
        numbers |= {_key(name): number for number, name in enumerate(classes)}
        exact = {name: number for number, name in enumerate(classes)}
        for name in self.classes:
            if _key(name) not in numbers:
                offer = suggest(name, classes) if len(classes) <= 50 else ""
                raise ZooError(
                    f"{self.root / name} is not one of the {len(classes):,} classes that are "
                    f"trained on. Rename or remove that folder. {offer}".rstrip()
                )
        table = np.array([exact.get(name, numbers[_key(name)]) for name in self.classes])
        return replace(self, classes=tuple(classes), labels=table[self.labels])


def image_folders(path: Path) -> tuple[Path, Path | None]:
    """The folder of classes to train on, and any to validate on. An archive is unpacked once."""
    if path.is_file() and is_archive(path):
        archive, path = path, cache.entry("images", (FORMAT, cache.stamp(path)))
        if not path.is_dir():
            log.info("Unpacking %s into %s.", archive, path)
            unpack(archive, path)
    if not path.is_dir():
        fault = "is not a folder" if path.exists() else "does not exist"
        raise ZooError(f"{path} {fault}. {_LAYOUT}")
    for _ in range(MAX_DEPTH):  # Unpacking often leaves one folder around the rest.
        folders = list_folder(path)[0]
        if len(folders) != 1 or any(map(_is_picture, list_folder(path / folders[0])[1])):
            break
        path /= folders[0]
    return split_folders(path.absolute())


def list_images(root: Path, workers: Workers) -> ImageFiles:
    """The classes are the folders that hold a sound picture, in the order of their names."""
    folders, loose = list_folder(root)
    names, ends, labels, stamps = bytearray(), array("q", [0]), array("q"), hashlib.sha256()
    others = [name for name in loose if _is_picture(name)]
    for label, folder in enumerate(folders):
        for name in _walk(root, folder, MAX_DEPTH):
            if not _is_picture(name):
                others.append(name)
                continue
            names += os.fsencode(name)
            ends.append(len(names))
            labels.append(label)
            with suppress(OSError):  # A broken link is named when it is decoded.
                stamps.update(ascii(cache.stamp(os.path.join(root, name))).encode())
    if not labels:
        found = f"pictures or files such as {others[0]}, but" if others else "no pictures:"
        raise ZooError(
            f"{root} has {found} no class folder with a picture that can be read. {_LAYOUT} "
            f"The formats are {', '.join(FORMATS)}."
        )
    if others:
        message = "Passing over %d files that are not pictures in a class's folder, such as %s."
        log.warning(message, len(others), root / others[0])
    spans = np.column_stack([ends[:-1], ends[1:]])
    stamps.update(os.fsencode(root) + names)
    files = ImageFiles(root, tuple(folders), bytes(names), spans, np.array(labels))
    return _without_faults(files, _faults(files, stamps.hexdigest(), workers))


def _walk(root: Path, folder: str, depth: int) -> Iterator[str]:
    if not depth:
        raise ZooError(f"{root / folder} is over {MAX_DEPTH} folders deep. Does a link lead back?")
    folders, files = list_folder(root / folder)
    yield from (f"{folder}/{name}" for name in files)
    for name in folders:
        yield from _walk(root, f"{folder}/{name}", depth - 1)


def _is_picture(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _key(name: str) -> str:
    """macOS spells accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()


def _faults(files: ImageFiles, key: str, workers: Workers) -> dict[int, str]:
    """By the picture's number. They are looked for again only when a file has changed."""
    path = cache.entry("images", (FORMAT, key)).with_suffix(".json")
    with suppress(ZooError, KeyError, TypeError, ValueError):
        if (note := read_object(path))["format"] == FORMAT:
            return {int(index): str(fault) for index, fault in note["faults"]}
    indices = range(len(files))
    groups = (files.paths(indices[n : n + _CHECKED_AT_ONCE]) for n in indices[::_CHECKED_AT_ONCE])
    found = (fault for group in workers.map(find_faults, groups) for fault in group)
    bar = tqdm(found, "checking pictures", len(files), leave=False, delay=2, disable=None)
    faults = {index: fault for index, fault in enumerate(bar) if fault}
    with suppress(ZooError):  # A cache that cannot be written costs only time.
        write_object(path, {"format": FORMAT, "faults": [*faults.items()]})
    return faults


def _without_faults(files: ImageFiles, faults: dict[int, str]) -> ImageFiles:
    if len(faults) == len(files):
        raise ZooError(f"no picture in {files.root} can be read. For one, {faults[0]}")
    for fault in list(faults.values())[:FAULTS_NAMED]:
        log.warning("Skipping a picture: %s", fault)
    if faults:
        log.warning(f"Pictures skipped in {files.root}: {len(faults):,} of {len(files):,}.")
        files = files.take(np.delete(np.arange(len(files)), list(faults)))
    used, labels = np.unique(files.labels, return_inverse=True)
    classes = tuple(files.classes[label] for label in used)
    if empty := sorted(set(files.classes) - set(classes)):
        log.warning("%s has no pictures, so it is not a class.", files.root / empty[0])
    return replace(files, classes=classes, labels=labels.astype(np.int64), skipped=len(faults))
