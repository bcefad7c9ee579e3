"""Reads a NIfTI scan as the model's input, and writes labels on the scan's own grid."""

import gzip
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.base.errors import ZooError
from zoo.base.extras import require
from zoo.files.atomic import write_atomically

MAX_VOXELS = 1 << 30
AXES = ("I", "P", "L")  # KiTS19's: downward, backward and to the patient's left

Shape = tuple[int, ...]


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


def read_labels(path: Path, scan: Any, classes: int) -> NDArray[np.uint8]:
    values, source = _read(path)
    if values.shape != _turned_shape(scan):
        raise ZooError(
            f"{path} has the shape {list(source.shape)}, and its scan {list(scan.shape)}. "
            "Save both on one grid."
        )
    labels = np.empty(values.shape, np.uint8)
    for number, plane in enumerate(values):  # One at a time, so that no copy of the whole is made.
        with np.errstate(invalid="ignore"):
            whole = np.rint(plane)
            is_class = (plane >= 0) & (whole < classes) & (np.abs(plane - whole) < 1e-2)
        if not is_class.all():
            raise ZooError(
                f"{path} has the label {plane[~is_class][0]:g}, but the classes are 0 to "
                f"{classes - 1}. Raise model.classes, or mend the file."
            )
        labels[number] = whole
    return labels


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
        if not np.isfinite(source.affine).all():
            raise ValueError("its orientation holds NaN or infinity")
        values = source.get_fdata("unchanged", np.float32).reshape(shape[:3])
        return nibabel.apply_orientation(values, _turn(source)), source
    except (*faults, OSError, EOFError, ValueError, TypeError, OverflowError, zlib.error) as error:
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
    return require("nibabel", "reading NIfTI files")


def trilinear(values: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """The corner voxels stay where they are, as with PyTorch's align_corners."""
    for axis in np.argsort(np.divide(shape, values.shape)):  # Shrinking first saves memory.
        if (old := values.shape[axis]) != shape[axis]:
            places = np.linspace(0, old - 1, shape[axis])
            below = places.astype(int)
            share = (places - below).astype(np.float32).reshape(-1, *[1] * (2 - axis))
            low, high = (values.take(each, axis, mode="clip") for each in (below, below + 1))
            high -= low  # In place, since a scan may take gigabytes.
            high *= share
            values = np.add(low, high, out=high)
    return values


def nearest(values: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """On the same grid as `trilinear`."""
    sizes = zip(values.shape, shape, strict=True)
    return values[np.ix_(*(np.linspace(0, old - 1, new).round().astype(int) for old, new in sizes))]
