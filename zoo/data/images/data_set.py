"""Describes a standard set of labelled images, and loads it from a path, the cache or the web."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from zoo.base.errors import ZooError
from zoo.data import cache
from zoo.data.archives import File, MissingFilesError, read_files
from zoo.data.download import Source, download
from zoo.files.atomic import write_atomically

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledImages:
    images: NDArray[np.uint8]  # [count, channels, height, width]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    @staticmethod
    def joined(parts: Sequence["LabelledImages"]) -> "LabelledImages":
        if len(parts) == 1:
            return parts[0]
        images, labels = [part.images for part in parts], [part.labels for part in parts]
        return LabelledImages(np.concatenate(images), np.concatenate(labels))

    def first(self, count: int) -> "LabelledImages":
        """The first `count` examples; 0 means all."""
        return LabelledImages(self.images[: count or None], self.labels[: count or None])


@dataclass(frozen=True)
class Split:
    files: tuple[str, ...]
    examples: int  # In the official files.


@dataclass(frozen=True)
class ImageDataSet:
    name: str
    title: str
    classes: tuple[str, ...]
    shape: tuple[int, int, int]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    splits: Mapping[str, Split]
    downloads: Mapping[str, tuple[Source, ...]]
    parse: Callable[[Sequence[File]], LabelledImages]
    keyword: str  # An archive in a folder is opened only if its name has this in it.
    dark_background: bool = False
    # Files that look like the data but are not read, each with the reason.
    refused: Mapping[str, str] = field(default_factory=dict)

    @property
    def cache(self) -> Path:
        return cache.root() / self.name

    def is_cached(self) -> bool:
        return all((self.cache / name).is_file() for name in self._names(list(self.splits)))

    def load(self, path: str, splits: Sequence[str]) -> list[LabelledImages]:
        """The named splits from `path`, or from the cache, filled if need be, when it is empty."""
        if not path and not self.is_cached():
            self._fill_cache()
        files = self._read(Path(path) if path else self.cache, self._names(splits))
        loaded = []
        for name in splits:
            split = self.splits[name]
            try:
                examples = self.parse(files[: len(split.files)])
            except ZooError as error:
                remedy = "Download it again." if path else f"Delete {self.cache} to fetch it anew."
                raise ZooError(f"{error} {remedy}") from error
            del files[: len(split.files)]
            if len(examples) != split.examples:
                message = "The %s split has %d images; the official %s has %d."
                log.warning(message, name, len(examples), self.title, split.examples)
            loaded.append(examples)
        return loaded

    def _names(self, splits: Sequence[str]) -> list[str]:
        return [name for split in splits for name in self.splits[split].files]

    def _read(self, place: Path, names: Sequence[str]) -> list[File]:
        try:
            return read_files(place, names, self.keyword)
        except MissingFilesError as error:
            reasons = [reason for name, reason in self.refused.items() if name in error.seen]
            raise ZooError(
                " ".join([str(error), *reasons[:1]])
                + f" Pass --data with {self.title}'s {', '.join(self.downloads)}, packed or "
                "unpacked, or leave --data out to download. For pictures in folders or tables, use "
                "the recipe classify or resnet18."
            ) from error

    def _fill_cache(self) -> None:
        """Leaves the files unpacked in the cache, since unpacking takes longer than a start."""
        names = self._names(list(self.splits))
        try:
            files = self._read(self.cache, names)  # The user may have put them there.
        except ZooError:
            for name, sources in self.downloads.items():
                download(sources, self.cache / name)
            files = self._read(self.cache, names)
        for name, file in zip(names, files, strict=True):
            write_atomically(self.cache / name, file.content)


def checked_labels(labels: NDArray[np.uint8], classes: int, file: File) -> NDArray[np.int64]:
    if labels.max() >= classes:
        index = int(np.argmax(labels >= classes))
        raise ZooError(
            f"{file.origin}: image {index} has the label {labels[index]}, "
            f"but the classes are 0 to {classes - 1}."
        )
    return labels.astype(np.int64)
