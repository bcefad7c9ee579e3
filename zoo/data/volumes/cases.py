"""Finds the cases in a folder, and prepares them.

A case is a folder with imaging.nii.gz and segmentation.nii.gz. It is prepared once, into the cache:
turned to KiTS19's axes, resampled to one spacing, clipped and normalized.
"""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from zoo.base.errors import ZooError
from zoo.data import cache
from zoo.data.former import CURRENT, FORMER, split_folders
from zoo.data.layout import TRAIN, first_held_out, list_folder, some, splits_among
from zoo.data.volumes.scans import Preparation, nearest, read_labels, read_scan
from zoo.data.workers import Workers
from zoo.files.atomic import replacing
from zoo.files.json_file import read_object, write_object

FORMAT = 1  # of the cache
_ANCHORS = 1000  # voxels are kept of each class of a case, for patches to be placed over.
_ENDINGS = (".nii.gz", ".nii")
_LAYOUT = (
    "Pass --data with a folder of cases, each a folder with imaging.nii.gz and segmentation.nii.gz."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    """A prepared scan. Its arrays are mapped from the cache, and read only where they are used."""

    name: str
    folder: Path
    digest: str

    def array(self, name: str) -> NDArray[Any]:
        """The "image", the "labels", or the "anchors" [count, 4]: a class and one of its voxels."""
        return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r"))


def split_cases(paths: Sequence[str], rules: int = CURRENT) -> tuple[list[Path], list[Path]]:
    """The cases to train on, and those in a folder that is named as the split to validate on."""
    if rules == FORMER and len(paths) == 1 and Path(paths[0]).is_dir():
        folder, beside = split_folders(Path(paths[0]))
        return find_cases(folder), find_cases(beside) if beside else []
    parts: dict[Path, str] = {}
    given = splits_among(Path(path).name for path in paths)
    for root in map(Path, paths):
        folders = list_folder(root)[0] if root.is_dir() else []
        if TRAIN not in (named := splits_among(folders)).values():
            parts[root] = given.get(root.name, TRAIN) if TRAIN in given.values() else TRAIN
            continue
        parts |= {root / name: split for name, split in named.items()}
        if stray := [name for name in folders if name not in named and _has_cases(root / name)]:
            raise ZooError(f"{root / stray[0]} is in none of {some(named)}. Move it into one.")
    chosen = first_held_out([split for part, split in parts.items() if _has_cases(part)])
    if unused := [part for part, split in parts.items() if split not in (TRAIN, chosen)]:
        log.info(f"Not using what is named as another split: {some(unused)}.")
    train, held_out = (
        list(dict.fromkeys(c for part in parts if parts[part] == split for c in find_cases(part)))
        for split in (TRAIN, chosen)
    )
    return train, held_out


def _has_cases(root: Path) -> bool:
    patterns = (f"{folder}segmentation.nii*" for folder in ("", "*/", "data/*/"))
    return any(next(root.glob(pattern), None) for pattern in patterns)


def find_cases(root: Path) -> list[Path]:
    """In `root` or its folder `data`. Those with no segmentation, as KiTS19's last 90, are left."""
    if not root.is_dir():
        raise ZooError(
            f"{root} {'is not a folder' if root.exists() else 'does not exist'}. {_LAYOUT}"
        )
    root = root / "data" if (root / "data").is_dir() else root
    folders = [root, *(root / name for name in list_folder(root)[0])]
    for folder in folders:
        if scan_file(folder, "segmentation") and not scan_file(folder):
            raise ZooError(f"{folder} has a segmentation but no imaging.nii.gz. Download it too.")
    scans = [folder for folder in folders if scan_file(folder)]
    cases = [folder for folder in scans if scan_file(folder, "segmentation")]
    if not cases:
        raise ZooError(f"{root} has no case with a segmentation. {_LAYOUT}")
    if len(cases) < len(scans):
        log.info(f"Cases left out, with no segmentation: {len(scans) - len(cases):,}.")
    return cases


def scan_file(folder: Path, name: str = "imaging") -> Path | None:
    return next((path for end in _ENDINGS if (path := folder / (name + end)).is_file()), None)


def prepare_cases(folders: Sequence[Path], how: Preparation, workers: Workers) -> list[Case]:
    jobs = (
        (cache.entry("volumes", (FORMAT, [*map(cache.stamp, _files(folder))], how)), folder)
        for folder in folders
    )
    prepared = workers.map(partial(_prepare, how), jobs)
    return list(tqdm(prepared, "preparing", len(folders), leave=False, delay=2, disable=None))


def _files(folder: Path) -> list[Path]:
    return [scan_file(folder, name) or folder for name in ("imaging", "segmentation")]


def _prepare(how: Preparation, job: tuple[Path, Path]) -> Case:
    target, folder = job
    scan, outline = _files(folder)
    with suppress(ZooError, KeyError, OSError, ValueError, EOFError):
        note = read_object(target / "note.json")
        case = Case(folder.name, target, note["digest"])
        if note["format"] == FORMAT and case.array("image").shape == case.array("labels").shape:
            case.array("anchors")
            return case
    image, source = read_scan(scan, how)
    labels = nearest(read_labels(outline, source, how.classes), image.shape)
    arrays = {"image": image, "labels": labels, "anchors": _anchors(labels)}
    digest = hashlib.sha256()
    for name, array in arrays.items():
        with replacing(target / f"{name}.npy") as scratch, scratch.open("wb") as file:
            np.save(file, array := np.ascontiguousarray(array))
        digest.update(array.reshape(-1).data)
    write_object(target / "note.json", {"format": FORMAT, "digest": digest.hexdigest()})
    return Case(folder.name, target, digest.hexdigest())


def _anchors(labels: NDArray[np.uint8]) -> NDArray[np.int64]:
    found = [np.empty((0, 4), np.int64)]
    for label in np.unique(labels[labels > 0]):
        voxels = np.random.default_rng(0).choice(np.flatnonzero(labels == label), _ANCHORS)
        found.append(np.column_stack([[label] * _ANCHORS, *np.unravel_index(voxels, labels.shape)]))
    return np.concatenate(found)
