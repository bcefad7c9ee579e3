"""Reads a file of weights one tensor at a time, so that the whole is never in memory."""

import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import engine
from engine import Tensor
from engine.distributed import Region, from_regions, region_index
from zoo.base.errors import ZooError

# NumPy lacks these, so their bits travel as integers.
_AS_BITS = {"BF16": engine.bfloat16, "F8_E4M3": engine.float8_e4m3fn}
_STORAGE = {
    **{"F16": "<f2", "BF16": "<i2", "F32": "<f4", "F64": "<f8"},
    **{"F8_E4M3": "u1", "I8": "i1", "U8": "u1", "I32": "<i4", "I64": "<i8"},
}

# What DistributedDataParallel and torch.compile put into the names of a state dict.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")

Shapes = Mapping[str, tuple[int, ...]]


class DamagedFileError(ZooError):
    """The file cannot be read at all. Whoever catches it knows the remedy."""


class PickleFileError(DamagedFileError):
    """It is what torch.save writes."""


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, under the `key` that it has there."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    span: range  # of its bytes
    strides: tuple[int, ...] | None = None  # in elements; None is row-major

    @property
    def storage(self) -> np.dtype[Any]:
        if self.dtype not in _STORAGE:
            raise ZooError(
                f"{self.key} in {self.path} is {self.dtype}. Save it as one of "
                f"{', '.join(_STORAGE)}."
            )
        return np.dtype(_STORAGE[self.dtype])

    def elements(self, region: Region | None = None) -> NDArray[Any]:
        """Of a region, only the pages that hold it are read."""
        storage, span = self.storage, self.span
        content: NDArray[np.uint8]
        if region and span:
            content = np.memmap(self.path, np.uint8, "r", span.start, len(span))
        else:
            content = np.fromfile(self.path, np.uint8, len(span), offset=span.start)
        steps = [step * storage.itemsize for step in self.strides] if self.strides else None
        whole = np.ndarray(self.shape, storage, content, 0, steps)
        return np.require(whole[region_index(region)] if region else whole, requirements="C")

    def read(self, device: str, region: Region | None = None) -> Tensor:
        elements = self.elements(region)
        return from_bytes(elements.reshape(-1).view(np.uint8), self.dtype, elements.shape, device)

    def read_like(self, like: Tensor, transposed: bool = False) -> Tensor:
        """Onto the devices of a tensor of its shape, for each of which only its part is read."""
        if transposed:
            return from_regions(like, lambda region: self.read("cpu", region[::-1]).t())
        return from_regions(like, lambda region: self.read("cpu", region))


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and the metadata of a file that the library finds sound."""
    try:
        with path.open("rb") as file:
            if file.peek(16).startswith(b"version https://"):
                raise ZooError(f"{path} is a Git LFS pointer. Run `git lfs pull` there.")
        entries, metadata = engine.read_safetensors_header(path)
    except OSError as error:
        raise DamagedFileError(f"cannot read {path}: {error.strerror or error}.") from error
    except pickle.UnpicklingError as error:
        raise PickleFileError(f"{error}, not a safetensors file.") from error
    except ValueError as error:
        raise DamagedFileError(f"{error}.") from error
    return {key: Stored(path, key, *entry) for key, entry in entries.items()}, metadata


def read_any_header(path: Path) -> dict[str, Stored]:
    """Also of what torch.save writes, whose code is never run."""
    try:
        return read_header(path)[0]
    except PickleFileError:
        pass
    try:
        entries = engine.read_torch_header(path)
    except engine.EngineError as error:
        raise ZooError(f"{error}.") from error
    return {key: Stored(path, _WRAPPERS.sub("", key), *entry) for key, entry in entries.items()}


def from_bytes(content: NDArray[np.uint8], dtype: str, shape: Sequence[int], device: str) -> Tensor:
    tensor = engine.tensor(content.reshape(-1).view(_STORAGE[dtype]).reshape(shape), device=device)
    return tensor.view(_AS_BITS[dtype]) if dtype in _AS_BITS else tensor


def list_misfits(wanted: Shapes, found: Shapes) -> list[str]:
    problems = [f"{name} is missing" for name in wanted if name not in found]
    problems += [f"{name} is not expected" for name in found if name not in wanted]
    return problems + [
        f"{name} has shape {found[name]}, not {shape}"
        for name, shape in wanted.items()
        if found.get(name, shape) != shape
    ]


def summarize(problems: Sequence[str]) -> str:
    more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
    return "; ".join(problems[:3]) + more
