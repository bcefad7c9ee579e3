"""Reads CT scans and their segmentations in KiTS19's layout, and cuts patches from them.

A case is a folder with imaging.nii.gz and segmentation.nii.gz. It is prepared once, into the cache:
turned to KiTS19's axes, resampled to one spacing, clipped and normalized.
"""

import gzip
import hashlib
import json
import logging
import math
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from zoo.data import cache
from zoo.data.layout import list_folder
from zoo.data.workers import Workers
from zoo.errors import ZooError
from zoo.files.atomic import replacing, write_atomically
from zoo.files.json_file import read_object

FORMAT = 1  # of the cache
MAX_VOXELS = 1 << 30
AXES = ("I", "P", "L")  # KiTS19's: downward, backward and to the patient's left
FOREGROUND_SHARE = 0.4  # of the patches are placed over a voxel that is not background.
_ANCHORS = 1000  # Such voxels are kept for each class of a case.
_ENDINGS = (".nii.gz", ".nii")
_LAYOUT = (
    "Pass --data with a folder of cases, each a folder with imaging.nii.gz and segmentation.nii.gz."
)

Shape = tuple[int, ...]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preparation:
    classes: int
    spacing: tuple[float, float, float]
    window: tuple[float, float]
    mean: float
    deviation: float

    @property
    def air(self) -> float:
        """The least value of a prepared scan, with which a small one is padded."""
        return (self.window[0] - self.mean) / self.deviation


@dataclass(frozen=True)
class Case:
    """A prepared scan. Its arrays are mapped from the cache, and read only where they are used."""

    name: str
    folder: Path
    digest: str

    def array(self, name: str) -> NDArray[Any]:
        """The "image", the "labels", or the "anchors" [count, 4]: a class and one of its voxels."""
        return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r"))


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
    prepared = workers.map(partial(_prepare, cache.root() / "volumes", how), folders)
    return list(tqdm(prepared, "preparing", len(folders), leave=False, delay=2, disable=None))


def _prepare(home: Path, how: Preparation, folder: Path) -> Case:
    scan, outline = (scan_file(folder, name) or folder for name in ("imaging", "segmentation"))
    stamps = [(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in (scan, outline)]
    target = home / hashlib.sha256(json.dumps([stamps, asdict(how)]).encode()).hexdigest()[:32]
    with suppress(ZooError, KeyError, OSError, ValueError, EOFError):
        note = read_object(target / "note.json")
        case = Case(folder.name, target, note["digest"])
        if note["format"] == FORMAT and case.array("image").shape == case.array("labels").shape:
            case.array("anchors")
            return case
    image, source = read_scan(scan, how)
    labels = nearest(_read_labels(outline, source, how.classes), image.shape)
    arrays = {"image": image, "labels": labels, "anchors": _anchors(labels)}
    digest = hashlib.sha256()
    for name, array in arrays.items():
        with replacing(target / f"{name}.npy") as scratch, scratch.open("wb") as file:
            np.save(file, array := np.ascontiguousarray(array))
        digest.update(array.tobytes())
    note = {"format": FORMAT, "digest": digest.hexdigest()}
    write_atomically(target / "note.json", json.dumps(note).encode())
    return Case(folder.name, target, digest.hexdigest())


def read_scan(path: Path, how: Preparation) -> tuple[NDArray[np.float32], Any]:
    """The model's input, and nibabel's image, which says where the voxels were."""
    values, source = _read(path)
    spacing = np.empty(3)
    spacing[_turn(source)[:, 0].astype(int)] = source.header.get_zooms()[:3]
    sizes = np.maximum(values.shape * spacing / how.spacing + 1e-3, 1)  # Spacings are float32.
    if not sizes.prod() <= MAX_VOXELS:
        raise ZooError(f"{path} would have over {MAX_VOXELS:,} voxels. Raise model.spacing.")
    if not np.isfinite(values).all():
        raise ZooError(f"{path} holds NaN or infinity. Replace those voxels.")
    image = trilinear(values, tuple(sizes.astype(int))).clip(*how.window)
    return ((image - how.mean) / how.deviation).astype(np.float32), source


def write_labels(labels: NDArray[np.uint8], source: Any, path: Path) -> None:
    """As a NIfTI file on the very grid of the scan that `read_scan` read."""
    nibabel, turn = _nibabel(), _turn(source)
    origins = np.argsort(turn[:, 0])
    back = np.column_stack([origins, turn[origins, 1]])
    values = nibabel.apply_orientation(nearest(labels, _turned_shape(source)), back)
    write_atomically(path, gzip.compress(nibabel.Nifti1Image(values, source.affine).to_bytes(), 1))


def _read_labels(path: Path, scan: Any, classes: int) -> NDArray[np.uint8]:
    values, source = _read(path)
    if values.shape != _turned_shape(scan):
        raise ZooError(
            f"{path} has the shape {list(source.shape)}, and its scan {list(scan.shape)}. "
            "Save both on one grid."
        )
    for value in np.unique(values):
        if not (0 <= value < classes and abs(value - round(value)) < 1e-2):
            raise ZooError(
                f"{path} has the label {value:g}, but the classes are 0 to {classes - 1}. "
                "Raise model.classes, or mend the file."
            )
    return np.rint(values).astype(np.uint8)


def _read(path: Path) -> tuple[NDArray[np.float32], Any]:
    """The voxels along KiTS19's axes, and nibabel's image."""
    nibabel = _nibabel()
    faults = nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError
    try:
        source = nibabel.load(path)
        shape = source.shape
        if len(shape) < 3 or math.prod(shape[3:]) != 1 or not 0 < math.prod(shape) <= MAX_VOXELS:
            raise ZooError(
                f"{path} has the shape {list(shape)}. Give one volume of three axes, with at most "
                f"{MAX_VOXELS:,} voxels."
            )
        values = source.get_fdata("unchanged", np.float32).reshape(shape[:3])
        return nibabel.apply_orientation(values, _turn(source)), source
    except (*faults, OSError, EOFError, ValueError, TypeError, zlib.error) as error:
        cause = str(getattr(error, "strerror", None) or error).partition("\n")[0]
        raise ZooError(f"{path} is not a whole NIfTI file ({cause}). Fetch it again.") from error


def _turn(source: Any) -> NDArray[Any]:
    """For each axis of the file, which of KiTS19's it is, and -1 if it runs the other way."""
    tools = _nibabel().orientations
    return np.asarray(
        tools.ornt_transform(tools.io_orientation(source.affine), tools.axcodes2ornt(AXES))
    )


def _turned_shape(source: Any) -> Shape:
    return tuple(source.shape[axis] for axis in np.argsort(_turn(source)[:, 0]))


def _nibabel() -> Any:
    try:
        import nibabel
    except ImportError as error:
        raise ZooError("reading NIfTI files needs nibabel. Run `pip install nibabel`.") from error
    return nibabel


def trilinear(values: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """The corner voxels stay where they are, as with PyTorch's align_corners."""
    for axis in np.argsort(np.divide(shape, values.shape)):  # Shrinking first saves memory.
        if (old := values.shape[axis]) != shape[axis]:
            places = np.linspace(0, old - 1, shape[axis])
            below = places.astype(int)
            share = (places - below).astype(np.float32).reshape(-1, *[1] * (2 - axis))
            low, high = (values.take(each, axis, mode="clip") for each in (below, below + 1))
            values = low + share * (high - low)
    return values


def nearest(values: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """On the same grid as `trilinear`."""
    sizes = zip(values.shape, shape, strict=True)
    return values[np.ix_(*(np.linspace(0, old - 1, new).round().astype(int) for old, new in sizes))]


def _anchors(labels: NDArray[np.uint8]) -> NDArray[np.int64]:
    found = [np.empty((0, 4), np.int64)]
    for label in np.unique(labels[labels > 0]):
        voxels = np.random.default_rng(0).choice(np.flatnonzero(labels == label), _ANCHORS)
        found.append(np.column_stack([[label] * _ANCHORS, *np.unravel_index(voxels, labels.shape)]))
    return np.concatenate(found)


def random_patch(
    case: Case, patch: Shape, air: float, random: np.random.Generator, flip: bool
) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """A patch and its labels, with MLPerf's flips, and now and then its brightness and noise."""
    image, labels, anchors = (case.array(name) for name in ("image", "labels", "anchors"))
    room = np.maximum(np.subtract(image.shape, patch), 0)
    corner = random.integers(room + 1)
    if len(anchors) and random.random() < FOREGROUND_SHARE:
        corner = (random.choice(anchors)[1:] - random.integers(patch)).clip(0, room)
    image, labels = cut(image, corner, patch, air), cut(labels, corner, patch, 0)
    axes = tuple(np.flatnonzero(random.random(3) < flip / 3).tolist())
    image, labels = np.flip(image, axes), np.flip(labels, axes)
    if random.random() < 0.1:
        image = image * np.float32(random.uniform(0.7, 1.3))
    if random.random() < 0.1:
        image = image + random.standard_normal(patch, np.float32) * np.float32(random.random() / 10)
    return image, labels


def cut(values: NDArray[Any], corner: Any, patch: Shape, fill: float) -> NDArray[Any]:
    """What lies beyond the volume's end is filled."""
    part = values[region(corner, patch)]
    return np.pad(part, [(0, n) for n in np.subtract(patch, part.shape)], constant_values=fill)


def region(corner: Any, patch: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(corner, patch, strict=True))


def window_corners(shape: Shape, patch: Shape, overlap: float) -> list[Shape]:
    """Of evenly spaced windows that cover the volume, and share at least `overlap` of a patch."""
    starts = []
    for size, length in zip(shape, patch, strict=True):
        room = max(size - length, 0)
        steps = -(-room // max(int(length * (1 - overlap)), 1))
        starts.append(np.linspace(0, room, steps + 1).round().astype(int).tolist())
    return list(product(*starts))
