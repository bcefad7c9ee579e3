"""A checkpoint's split tensors, of which each rank writes its own part into a file of its own.

The checkpoint's file is written last, and its note lists the parts with their checksums.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import engine
from engine import Tensor, distributed
from engine.distributed import Region, region_index
from zoo.base.errors import check_format
from zoo.files.atomic import replacing, write_error
from zoo.files.tensor_file import DamagedFileError, Stored, read_header
from zoo.runs import checksum

FORMAT = 1
SUFFIX = ".parts"
_REGIONS_KEY = "zoo.regions"


def folder_of(path: Path) -> Path:
    return path.with_suffix(SUFFIX)


def split_ones(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of which some rank lacks a part. Tied ones keep only their first name."""
    firsts = {id(each): name for name, each in reversed(list(tensors.items()))}
    sizes = {name: size_of(distributed.own_regions(tensors[name])[0]) for name in firsts.values()}
    lacking = [name for name, size in sizes.items() if size < tensors[name].numel()]
    names = set[str]().union(*distributed.all_gather_object(lacking))
    return {name: each for name, each in tensors.items() if name in names}


def size_of(region: Region) -> int:
    return math.prod(shape_of(region))


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(sum(map(len, runs)) for runs in region)


def write(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns once every rank's part is on the disk, with what the checkpoint's note says of them.

    Of ranks that hold the same part of a tensor, the first writes it.
    """
    rank, file = distributed.get_rank(), folder_of(path) / _name(distributed.get_rank())
    regions = {name: distributed.own_regions(each)[0] for name, each in tensors.items()}
    earlier = distributed.all_gather_object(regions)[:rank]
    own = {
        name: [[(run.start, run.stop) for run in runs] for runs in region]
        for name, region in regions.items()
        if size_of(region) and all(other[name] != region for other in earlier)
    }
    metadata = {_REGIONS_KEY: json.dumps(own), checksum.KEY: checksum.BLANK}
    with replacing(file) as scratch:
        try:
            engine.save_shards({name: tensors[name] for name in own}, scratch, metadata)
        except OSError as error:
            raise write_error(file, error) from error
        digest = checksum.fill_in(scratch)
    shapes = {name: list(each.shape) for name, each in tensors.items()}
    return {"format": FORMAT, "checksums": distributed.all_gather_object(digest), "shapes": shapes}


def read(path: Path, note: Any, checked: slice) -> dict[str, Stored]:
    """The tensors that `write` gave that note of. The files that are `checked` are read through."""
    try:
        check_format(note["format"], FORMAT, path)
        pieces: dict[str, list[tuple[Region, Stored]]] = {name: [] for name in note["shapes"]}
        for rank, digest in enumerate(note["checksums"]):
            stored, metadata = read_header(file := folder_of(path) / _name(rank))
            if metadata.get(checksum.KEY) != digest:
                raise DamagedFileError(f"{file} is not the part that {path} was saved with.")
            if rank in range(len(note["checksums"]))[checked]:
                checksum.verify(file, stored, metadata)
            for name, bounds in json.loads(metadata[_REGIONS_KEY]).items():
                region = tuple(tuple(range(*run) for run in runs) for runs in bounds)
                pieces[name].append((region, stored[name]))
        return {name: _joined(path, name, note["shapes"][name], pieces[name]) for name in pieces}
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFileError(f"{path} is damaged: its parts do not fit together.") from error


def _name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def _joined(path: Path, name: str, shape: list[int], pieces: list[tuple[Region, Stored]]) -> Stored:
    is_whole = sum(size_of(region) for region, _ in pieces) == math.prod(shape)
    if not is_whole or any(shape_of(region) != piece.shape for region, piece in pieces):
        raise ValueError(name)
    return _InParts(path, name, tuple(shape), pieces[0][1].dtype, range(0), pieces=tuple(pieces))


@dataclass(frozen=True)
class _InParts(Stored):
    pieces: tuple[tuple[Region, Stored], ...] = ()

    def elements(self, region: Region | None = None) -> NDArray[Any]:
        """It reads only the pieces that overlap the region, and of those only the overlap."""
        wanted = region or tuple((range(size),) for size in self.shape)
        found = np.empty(shape_of(wanted), self.storage)
        for held, piece in self.pieces:
            here, there = zip(*map(_overlap, wanted, held), strict=True)
            if all(here):
                found[region_index(here)] = piece.elements(there)
        return found


def _overlap(
    ours: tuple[range, ...], theirs: tuple[range, ...]
) -> tuple[tuple[range, ...], tuple[range, ...]]:
    """Where the indices that both have lie among ours, and where among theirs."""
    here, there = [], []
    for a, to_ours in _with_shifts(ours):
        for b, to_theirs in _with_shifts(theirs):
            if (start := max(a.start, b.start)) < (stop := min(a.stop, b.stop)):
                here.append(range(start + to_ours, stop + to_ours))
                there.append(range(start + to_theirs, stop + to_theirs))
    return tuple(here), tuple(there)


def _with_shifts(runs: tuple[range, ...]) -> Iterable[tuple[range, int]]:
    """Each run, with what takes its indices to their places when the runs lie end to end."""
    starts = accumulate(map(len, runs), initial=0)
    return ((run, start - run.start) for run, start in zip(runs, starts, strict=False))
