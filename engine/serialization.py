"""Saving and loading named tensors as safetensors. Loading also takes PyTorch's files."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import pickle
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors

from engine.base import dtypes
from engine.base.errors import EngineError
from engine.frontend import nesting, torch_files
from engine.frontend.attributes import DeviceLike, device_name
from engine.frontend.ops.sharding import first_part
from engine.frontend.realize import from_storage, realize, to_storage
from engine.frontend.tensor import Tensor
from engine.frontend.tracing import forbid
from engine.graph.node import Node
from engine.graph.placing import within_reach
from engine.nn import whole

_LETTERS = {"unsigned": "U", "signed": "I", "float": "F"}
_DTYPES = {
    "BOOL": dtypes.bool_,
    "BF16": dtypes.bfloat16,
    "F8_E4M3": dtypes.float8_e4m3fn,
    "F8_E5M2": dtypes.float8_e5m2,
    **{
        f"{_LETTERS[dtype.kind]}{dtype.bits}": dtype
        for dtype in dtypes.ALL
        if dtype is not dtypes.bool_ and not dtype.is_foreign
    },
}
# Keys of the metadata. A new form of one gets a new version in its name.
_OURS = "engine."
_TIED = "engine.tied.v1"  # JSON from each name left out to the name that holds it
_NESTED = "engine.nested.v1"  # JSON from `nesting.describe`
_LENGTH_BYTES = 8  # the file starts with its header's length
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def save(
    state: Any,
    path: str | os.PathLike[str] | BinaryIO | None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write the tensors to `path`, which holds either its old content or all of the new.

    An open file may stand for the path. Sharded tensors are gathered and written one at a time,
    and a rank that is only to help with that gives None.
    A tensor that has several names is stored once, under the first; `load` restores the others.
    A state that is more than a dict of tensors, as an optimizer's is, has its structure and its
    plain values stored in the metadata. Equal states give equal bytes.
    """
    forbid("saving tensors", "return them and save them outside")
    notes = dict(metadata or {})
    if not _maps_strings_to(notes, str):
        raise TypeError(f"the metadata must map strings to strings, but it is {metadata!r}")
    if not _maps_strings_to(state, Tensor):
        nested, state = state, {}
        notes[_NESTED] = json.dumps(nesting.describe(nested, state, whole.Writer()))
    if "__metadata__" in state or any(name.startswith(_OURS) for name in metadata or {}):
        raise EngineError(f"the names __metadata__ and {_OURS}* are reserved; choose others")
    first_names: dict[object, str] = {}
    holders = {name: first_names.setdefault(t._elements(), name) for name, t in state.items()}
    tied = {name: holder for name, holder in holders.items() if name != holder}
    nodes = {name: state[name]._node for name in first_names.values()}
    realize(nodes.values())
    if path is None:
        for node in _in_file_order(nodes).values():
            realize([within_reach(node)])
        return
    notes |= {_TIED: json.dumps(tied)} if tied else {}
    if isinstance(path, str | os.PathLike):
        _write_atomically(Path(path), nodes, notes)
        return
    with tempfile.TemporaryDirectory() as folder:
        _write_atomically(whole_file := Path(folder, "state"), nodes, notes)
        with whole_file.open("rb") as written:
            shutil.copyfileobj(written, path)


def save_shards(
    state: Mapping[str, Tensor], path: str | os.PathLike[str], metadata: Mapping[str, str] = {}
) -> None:
    """Write what this process's first device holds of each tensor. No other process takes part."""
    nodes = {name: tensor._node for name, tensor in state.items()}
    realize(nodes.values())
    with open(path, "wb") as file:
        _stream(file, {name: first_part(node) for name, node in nodes.items()}, metadata)


def _in_file_order(nodes: Mapping[str, Node]) -> dict[str, Node]:
    """The widest elements first, so that every tensor is aligned."""
    return dict(sorted(nodes.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])))


def _stream(file: BinaryIO, nodes: Mapping[str, Node], metadata: Mapping[str, str]) -> None:
    """One tensor at a time, where the library wants all of them in the host's memory at once."""
    nodes, spellings = _in_file_order(nodes), {dtype: name for name, dtype in _DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))} if metadata else {}
    spans = itertools.pairwise(itertools.accumulate((x.nbytes for x in nodes.values()), initial=0))
    for (name, node), span in zip(nodes.items(), spans, strict=True):
        header[name] = {"dtype": spellings[node.dtype], "shape": node.shape, "data_offsets": span}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for node in nodes.values():
        file.write(to_storage(node).reshape(-1).view(np.uint8).data)


def _maps_strings_to(entries: object, kind: type) -> bool:
    return isinstance(entries, Mapping) and all(
        isinstance(name, str) and isinstance(value, kind) for name, value in entries.items()
    )


def _write_atomically(path: Path, nodes: Mapping[str, Node], metadata: dict[str, str]) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        try:
            with partial.open("xb") as file:
                _stream(file, nodes, metadata)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise EngineError(
            f"cannot write {path}: {error.strerror or error}; "
            "check that its folder exists, is writable and has room"
        ) from error


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as the format spells it
    span: range  # of its bytes in the file
    strides: tuple[int, ...] | None = None  # in elements; None is row-major


def read_safetensors_header(
    path: str | os.PathLike[str],
) -> tuple[dict[str, _Entry], dict[str, str]]:
    """The tensors and the metadata of a file that the safetensors library finds sound.

    Raises OSError, UnpicklingError for what torch.save writes, and ValueError for other files.
    """
    with open(path, "rb") as file:
        start, opening = file.read(_LENGTH_BYTES), file.peek(1)[:1]
        try:
            with safetensors.safe_open(path, framework="numpy") as checked:
                names, metadata = checked.offset_keys(), checked.metadata() or {}
            header, entries = json.loads(file.read(int.from_bytes(start, "little"))), {}
            for name in names:
                span = range(*(file.tell() + at for at in header[name]["data_offsets"]))
                entries[name] = _Entry(tuple(header[name]["shape"]), header[name]["dtype"], span)
            return entries, metadata
        except (safetensors.SafetensorError, ValueError, TypeError) as error:
            if start.startswith(_PICKLE_STARTS) and opening != b"{":  # a length can start like one
                raise pickle.UnpicklingError(f"{path} is a pickle or a zip archive") from None
            raise ValueError(
                f"{path} is truncated, damaged or not a safetensors file ({error})"
            ) from None


def read_torch_header(path: str | os.PathLike[str]) -> dict[str, _Entry]:
    """The same for the state dict in a file from torch.save, of which no code is run."""
    spellings = {dtype: spelling for spelling, dtype in _DTYPES.items()}
    with open(path, "rb") as file:
        found = torch_files.place_weights(file, path)
    return {key: _Entry(x.shape, spellings[x.dtype], x.span, x.strides) for key, x in found.items()}


def _ties(path: Path, metadata: Mapping[str, str], stored: Mapping[str, Any]) -> dict[str, str]:
    try:
        ties = dict(json.loads(metadata.get(_TIED, "{}")))
        if all(isinstance(name, str) and holder in stored for name, holder in ties.items()):
            return ties
    except (TypeError, ValueError):
        pass
    raise EngineError(f"{path} has a damaged list of tied tensors; download or save it again")


@contextlib.contextmanager
def safe_globals(allowed: object) -> Iterator[None]:
    """PyTorch's list of what a file may name. Here that is any module that is defined."""
    yield


def load(
    path: str | os.PathLike[str] | BinaryIO,
    device: DeviceLike = None,
    *,
    map_location: DeviceLike | Callable[..., Any] = None,
    weights_only: bool = True,
    mmap: bool | None = None,
) -> Any:
    """What `save` or `torch.save` wrote, with its tensors on `device` or the default one.

    `map_location` is PyTorch's name for `device`; a function there means the CPU. No code is ever
    loaded, whatever `weights_only`.
    """
    forbid("loading tensors", "load them outside and pass them in")
    map_location = "cpu" if callable(map_location) else map_location
    target = device_name(map_location if device is None else device)
    if isinstance(path, str | os.PathLike):
        return _load(Path(path), target)
    with tempfile.TemporaryDirectory() as folder:
        with (copy := Path(folder, "the open file")).open("wb") as file:
            shutil.copyfileobj(path, file)
        return _load(copy, target)


def _load(path: Path, target: str) -> Any:
    try:
        entries, notes = read_safetensors_header(path)
    except OSError as error:
        raise EngineError(
            f"cannot read {path}: {error.strerror or error}; give the path of a saved file"
        ) from error
    except pickle.UnpicklingError:
        with path.open("rb") as file:
            return torch_files.read(file, path, target)
    except ValueError as error:
        raise EngineError(f"{error}; download or save it again") from None
    if unknown := [
        name for name in notes if name.startswith(_OURS) and name not in (_TIED, _NESTED)
    ]:
        raise EngineError(f"{path} uses {unknown[0]}, from a newer version; upgrade zoo to read it")
    ties = _ties(path, notes, entries)
    tensors = {}
    for name, (shape, spelling, span, _) in entries.items():
        if (dtype := _DTYPES.get(spelling)) is None:
            raise EngineError(
                f"{name} in {path} has the dtype {spelling}; "
                f"convert it to one of {', '.join(_DTYPES)}"
            )
        array = np.fromfile(path, dtype.storage, math.prod(shape), offset=span.start)
        tensors[name] = Tensor._of(from_storage(array.reshape(shape), dtype, target))
    tensors = {name: tensors[holder] for name, holder in ties.items()} | tensors
    if _NESTED not in notes:
        return tensors
    try:
        return nesting.rebuild(json.loads(notes[_NESTED]), tensors, whole.Reader(path))
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError):
        raise EngineError(f"{path} has a damaged structure; download or save it again") from None
