"""Lists the pictures in class folders, and sets aside those that cannot be decoded."""

import hashlib
import logging
import os
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from zoo.base.errors import ZooError, suggest
from zoo.data import cache
from zoo.data.former import CURRENT, FORMER, UNREAD_PICTURES
from zoo.data.images.class_folders import LAYOUT, MAX_DEPTH, ClassFolder, class_folders
from zoo.data.images.depth import WHITE_OF_FLOATS, Extent, check_range
from zoo.data.images.imagenet import class_names
from zoo.data.images.pictures import FORMATS, UNREAD_SUFFIXES, examine, is_picture, opened
from zoo.data.layout import list_folder, some
from zoo.data.order import Indices
from zoo.data.workers import Workers
from zoo.files.json_file import read_object, write_object

FORMAT = 2  # of the cached findings
FAULTS_NAMED = 20
MOST_UNREAD = 0.1  # The share of a class's pictures that may be in formats that are not read.
_CHECKED_AT_ONCE = 64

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
    content: str = ""  # A digest of all that was listed: each picture's bytes, and its class.
    title: str = ""  # Of the tables that list them, for messages.
    sources: NDArray[np.int16] = field(default_factory=lambda: np.zeros(0, np.int16))  # If known.

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        """The path below the root."""
        return os.fsdecode(self.names[slice(*self.spans[index])])

    def paths(self, indices: Sequence[int] | Indices) -> list[str]:
        return [os.path.join(self.root, self.name(index)) for index in indices]

    def take(self, indices: Indices) -> "ImageFiles":
        sources = self.sources[indices] if len(self.sources) else self.sources
        return replace(
            self, spans=self.spans[indices], labels=self.labels[indices], sources=sources
        )

    def shown(self, index: int) -> str:
        """The picture's name, with its folder or its table."""
        return "/".join(Path(self.name(index)).parts[-2:])

    @property
    def place(self) -> str:
        return self.title or str(self.root)

    @property
    def digest(self) -> str:
        """Of the names alone. It is equal for copies of the folder in other places."""
        return hashlib.sha256(self.names + self.spans.tobytes()).hexdigest()

    def numbered_as(self, classes: Sequence[str]) -> "ImageFiles":
        """With the labels of a model's classes, which a folder may name by id or in words."""
        numbers = {_key(name): number for number, name in enumerate(class_names(classes))}
        numbers |= {_key(name): number for number, name in enumerate(classes)}
        if not numbers.keys() & set(
            map(_key, self.classes)
        ):  # Folders may be the classes' numbers.
            numbers |= {str(number): number for number in range(len(classes))}
        exact = {name: number for number, name in enumerate(classes)}
        for name in self.classes:
            if _key(name) not in numbers:
                offer = suggest(name, classes) if len(classes) <= 50 else ""
                what = f"the label {name!r} of {self.title}" if self.title else self.root / name
                raise ZooError(
                    f"{what} is not one of the {len(classes):,} classes that are trained on. "
                    f"Rename or remove it. {offer}".rstrip()
                )
        table = np.array([exact.get(name, numbers[_key(name)]) for name in self.classes])
        return replace(self, classes=tuple(classes), labels=table[self.labels])


def list_images(
    folders: Path | Sequence[ClassFolder], workers: Workers, white: float = 0, rules: int = CURRENT
) -> ImageFiles:
    """The classes are the folders that hold a sound picture, in the order of their names.

    `white` and `rules` are the settings data.white_level and data.rules.
    """
    folders = class_folders(folders) if isinstance(folders, Path) else folders
    parents = list(dict.fromkeys(folder.path.parent.absolute() for folder in folders))
    root, classes = Path(os.path.commonpath(parents)), _class_of_each(folders)
    numbers = {name: number for number, name in enumerate(sorted(set(classes)))}
    names, ends, labels = bytearray(), array("q", [0]), array("q")
    others = [each / name for each in parents for name in list_folder(each)[1] if is_picture(name)]
    for folder, name in zip(folders, classes, strict=True):
        found = list(_walk(root, folder.path.absolute().relative_to(root).as_posix(), MAX_DEPTH))
        if rules == FORMER:
            found = [each for each in found if not each.lower().endswith(UNREAD_PICTURES)]
        else:
            others += _check_formats(root, found)
        for each in filter(is_picture, found):
            names += os.fsencode(each)
            ends.append(len(names))
            labels.append(numbers[name])
    if not labels:
        seen = f"pictures or files such as {others[0].name}, but" if others else "no pictures:"
        raise ZooError(
            f"{root} has {seen} no class folder with a picture that can be read. {LAYOUT} "
            f"The formats are {', '.join(FORMATS)}."
        )
    if others:
        message = "Passing over %d files that are not pictures in a class's folder, such as %s."
        log.warning(message, len(others), others[0])
    spans = np.column_stack([ends[:-1], ends[1:]])
    files = ImageFiles(root, tuple(numbers), bytes(names), spans, np.array(labels))
    return checked(files, workers, white, rules)


def checked(files: ImageFiles, workers: Workers, white: float, rules: int = CURRENT) -> ImageFiles:
    """Less those that cannot be decoded, which it names, and with the digest of their content."""
    stamps = hashlib.sha256(os.fsencode(files.root) + files.names)
    for index in range(len(files)):
        with suppress(OSError):  # A broken link is named when it is decoded.
            stamps.update(ascii(cache.stamp(*files.paths([index]))).encode())
    faults, extent, content = _findings(files, stamps.hexdigest(), workers, rules)
    if rules == CURRENT or extent.white == WHITE_OF_FLOATS:  # Whole numbers are read as they were.
        check_range(extent, white, f"the pictures in {files.place}")
    digest = hashlib.sha256(f"{content} {white}".encode() + files.labels.tobytes()).hexdigest()
    return _without_faults(replace(files, content=digest), faults)


def joined(parts: Sequence[ImageFiles]) -> ImageFiles:
    """Classes of the same name are one, in the order of the first part that has them."""
    if len(parts) == 1:
        return parts[0]
    classes, names, ends, labels = dict[str, str](), bytearray(), array("q", [0]), []
    for part in parts:
        known = {_key(name): name for name in classes}
        own = [name if name in classes else known.get(_key(name), name) for name in part.classes]
        classes |= dict.fromkeys(own, "")
        labels.append(np.array(list(map([*classes].index, own)))[part.labels])
        for index in range(len(part)):
            names += os.fsencode(*part.paths([index]))
            ends.append(len(names))
    return ImageFiles(
        Path(),
        tuple(classes),
        bytes(names),
        np.column_stack([ends[:-1], ends[1:]]),
        np.concatenate(labels),
        sum(part.skipped for part in parts),
        hashlib.sha256(" ".join(part.content for part in parts).encode()).hexdigest(),
        some(part.place for part in parts),
        np.concatenate([part.sources for part in parts]),
    )


def pictures_in(folder: Path) -> list[str]:
    """At any depth. Those in a format that is not read are among them, so that they are named."""
    pictures, others = list[str](), list[str]()
    for name in _walk(folder, ".", MAX_DEPTH):
        is_named_so = is_picture(name) or name.lower().endswith(UNREAD_SUFFIXES)
        is_taken = is_named_so or _is_picture_with_no_ending(folder / name)
        (pictures if is_taken else others).append(str(folder / name))
    if others:
        log.warning(f"Passing over {len(others):,} files not named as pictures: {some(others)}.")
    return pictures


def _is_picture_with_no_ending(path: Path) -> bool:
    if not path.suffix and path.is_file():
        with suppress(ZooError), opened(path):
            return True
    return False


def _class_of_each(folders: Sequence[ClassFolder]) -> list[str]:
    """Cat in one part of the data is cat in another. Side by side, they are two classes."""
    together = Counter((folder.path.parent, _key(folder.name)) for folder in folders)
    distinct, first = {key for (_, key), count in together.items() if count > 1}, dict[str, str]()
    return [
        name if _key(name) in distinct else first.setdefault(_key(name), name)
        for name, _ in folders
    ]


def _check_formats(root: Path, names: list[str]) -> list[Path]:
    """Gives a class's files that are not read, unless too many of its pictures are among them."""
    converted = {os.path.splitext(name)[0] for name in names if is_picture(name)}
    others = [name for name in names if not is_picture(name)]
    unread = [
        name
        for name in others
        if name.lower().endswith(UNREAD_SUFFIXES) and os.path.splitext(name)[0] not in converted
    ]
    if len(unread) > max(MOST_UNREAD * (len(unread) + len(converted)), bool(converted)):
        raise ZooError(
            f"{len(unread):,} pictures of a class, such as {root / unread[0]}, are in a format "
            f"that is not read. Convert them to one of: {', '.join(FORMATS)}."
        )
    return [root / name for name in others]


def _walk(root: Path, folder: str, depth: int) -> Iterator[str]:
    if not depth:
        raise ZooError(f"{root / folder} is over {MAX_DEPTH} folders deep. Does a link lead back?")
    folders, files = list_folder(root / folder)
    yield from (f"{folder}/{name}" for name in files)
    for name in folders:
        yield from _walk(root, f"{folder}/{name}", depth - 1)


def _key(name: str) -> str:
    """macOS spells accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()


def _findings(
    files: ImageFiles, key: str, workers: Workers, rules: int
) -> tuple[dict[int, str], Extent, str]:
    """The faults by the picture's number, the range of any deep pictures, and a digest of all
    their bytes. The pictures are read again only when a file has changed."""
    path = cache.entry("images", (FORMAT, key, rules)).with_suffix(".json")
    with suppress(ZooError, KeyError, TypeError, ValueError):
        if (note := read_object(path))["format"] == FORMAT:
            faults = {int(index): str(fault) for index, fault in note["faults"]}
            return faults, Extent(*map(float, note["extent"])), str(note["content"])
    indices = range(len(files))
    groups = (files.paths(indices[n : n + _CHECKED_AT_ONCE]) for n in indices[::_CHECKED_AT_ONCE])
    found = chain.from_iterable(workers.map(partial(examine, rules=rules), groups))
    bar = tqdm(found, "checking pictures", len(files), leave=False, delay=2, disable=None)
    faults, extent, content = {}, Extent(), hashlib.sha256()
    for index, finding in enumerate(bar):
        faults |= {index: finding.fault} if finding.fault else {}
        extent = extent.joined(finding.extent)
        content.update(finding.digest)
    note = {"faults": [*faults.items()], "extent": extent, "content": content.hexdigest()}
    with suppress(ZooError):  # A cache that cannot be written costs only time.
        write_object(path, {"format": FORMAT, **note})
    return faults, extent, content.hexdigest()


def _without_faults(files: ImageFiles, faults: dict[int, str]) -> ImageFiles:
    if len(faults) == len(files):
        raise ZooError(f"no picture in {files.place} can be read. For one, {faults[0]}")
    sound = files.take(np.delete(np.arange(len(files)), list(faults)))
    used, labels = np.unique(sound.labels, return_inverse=True)
    if lost := [index for index in faults if files.labels[index] not in used]:
        name = files.classes[files.labels[lost[0]]]
        raise ZooError(f"no picture of the class {name!r} can be read. For one, {faults[lost[0]]}")
    for fault in list(faults.values())[:FAULTS_NAMED]:
        log.warning("Skipping a picture: %s", fault)
    if faults:
        log.warning(f"Pictures skipped in {files.place}: {len(faults):,} of {len(files):,}.")
    classes = tuple(files.classes[label] for label in used)
    if empty := sorted(set(files.classes) - set(classes)):
        log.warning(
            "A folder of %s that has no pictures is not a class: %s.", files.root, some(empty)
        )
    return replace(sound, classes=classes, labels=labels.astype(np.int64), skipped=len(faults))
