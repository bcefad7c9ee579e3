"""Reading what `torch.save` writes, in its zip format or the older one, and running none of it.

A pickle can call only what `find_class` gives it. Here that is a few makers of inert records, from
which the tensors are built once the whole pickle has been read.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import math
import os
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from engine.base import dtypes
from engine.base.dtypes import DType
from engine.base.errors import EngineError
from engine.frontend.realize import from_storage
from engine.frontend.tensor import Tensor
from engine.frontend.tree import MAX_DEPTH

_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_MEMBER_HEADER = struct.Struct("<26xHH")  # in a zip file; the lengths of the two fields after it
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "net")  # in a training checkpoint
_DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}
_STORAGES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"Bool": "bool", "Untyped": "uint8"},
}


class _DType(NamedTuple):
    name: str


class _Storage(NamedTuple):
    key: str
    dtype: str
    length: int

    @property
    def nbytes(self) -> int:
        return self.length * _DTYPES[self.dtype].itemsize


class _View(NamedTuple):
    storage: _Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool


class _NumpyType:
    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


def _view(storage: _Storage, offset: int, shape: Any, strides: Any, *more: Any) -> _View:
    """`more` is requires_grad, hooks, then a dtype or flags, each in newer files only."""
    if any(isinstance(flags, dict) and any(flags.values()) for flags in more[2:]):
        raise ValueError("a tensor is marked as negated or conjugated")
    dtype = next((x.name for x in more if isinstance(x, _DType)), storage.dtype)
    return _View(storage, dtype, offset, tuple(shape), tuple(strides), bool(more and more[0]))


def _parameter(view: _View, requires_grad: bool, *hooks_and_state: object) -> _View:
    return view._replace(requires_grad=requires_grad)


def _number(kind: _NumpyType, content: bytes) -> Any:
    return np.frombuffer(content, np.dtype(kind.code)).item()


_MAKERS: dict[str, Callable[..., Any]] = {
    **{f"torch._utils._rebuild_tensor{form}": _view for form in ("", "_v2", "_v3")},
    **{f"torch._utils._rebuild_parameter{form}": _parameter for form in ("", "_with_state")},
    **{f"numpy.{core}.multiarray.scalar": _number for core in ("core", "_core")},
    **{f"{module}.set": lambda items: set(items) for module in ("builtins", "__builtin__")},
    "numpy.dtype": _NumpyType,
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": lambda counts: collections.Counter(dict(counts)),
    "torch.Size": lambda sizes: tuple(sizes),
    "torch.device": lambda *parts: ":".join(map(str, parts)),
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if maker := _MAKERS.get(f"{module}.{name}"):
            return lambda *args: maker(*args)  # a new one, as a pickle can set its attributes
        if (module, name) == ("argparse", "Namespace"):
            return type("Namespace", (argparse.Namespace,), {})
        dtype = _STORAGES.get(name.removesuffix("Storage"), name)
        if module in ("torch", "torch.cuda", "torch.storage") and dtype in _DTYPES:
            return _DType(dtype)
        raise EngineError(
            f"is a pickle that needs {module}.{name}, and loading runs no code; in PyTorch, "
            "save only state dicts, dense real tensors and plain values"
        )

    def persistent_load(self, pid: Any) -> _Storage:
        _, kind, key, _, length, *part = pid
        if any(part):
            raise ValueError("it has a view of a storage, from before PyTorch 0.4")
        return self.storages.setdefault(key, _Storage(key, kind.name, length))


class _Contents(NamedTuple):
    state: Any
    read: Callable[[_Storage], bytes]
    start: Callable[[_Storage], int]  # of its bytes in the file


def _from_archive(file: BinaryIO) -> _Contents:
    archive = zipfile.ZipFile(file)
    folder = archive.namelist()[0].partition("/")[0]
    if (order := f"{folder}/byteorder") in archive.namelist() and archive.read(order) != b"little":
        raise ValueError("it is from a big-endian machine")

    def read(storage: _Storage) -> bytes:
        with archive.open(f"{folder}/data/{storage.key}") as member:
            return member.read(storage.nbytes)

    def start(storage: _Storage) -> int:
        member = archive.getinfo(f"{folder}/data/{storage.key}")
        if member.compress_type != zipfile.ZIP_STORED or member.file_size < storage.nbytes:
            raise ValueError("a storage is compressed or cut short")
        file.seek(member.header_offset)
        lengths = _MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))
        return file.tell() + int(sum(lengths))

    with archive.open(f"{folder}/data.pkl") as member:
        return _Contents(_Unpickler(member).load(), read, start)


def _from_stream(file: BinaryIO) -> _Contents:
    """Five pickles, and then each storage after its length."""
    if _Unpickler(file).load() != _OLD_MAGIC:
        raise ValueError("it is a plain pickle")
    _, system = _Unpickler(file).load(), _Unpickler(file).load()
    if not system["little_endian"]:
        raise ValueError("it is from a big-endian machine")
    state = (main := _Unpickler(file)).load()
    keys, starts = _Unpickler(file).load(), {}
    place = file.tell()
    for key in keys:
        starts[key] = place + 8
        place = starts[key] + main.storages[key].nbytes

    def read(storage: _Storage) -> bytes:
        file.seek(starts[storage.key])
        return file.read(storage.nbytes)

    return _Contents(state, read, lambda storage: starts[storage.key])


def _tensor(view: _View, content: bytes, device: str) -> Tensor:
    dtype: DType = _DTYPES[view.dtype]
    stored = [n if step else min(n, 1) for n, step in zip(view.shape, view.strides, strict=True)]
    if math.prod(stored) * dtype.itemsize > len(content):
        raise ValueError("a tensor is larger than its storage")
    array = np.zeros(stored, dtype.storage)
    if array.size:  # NumPy checks that the strides stay inside
        strides = [step * dtype.itemsize for step in view.strides]
        array[...] = np.ndarray(
            stored, dtype.storage, content, view.offset * dtype.itemsize, strides
        )
    tensor = Tensor._of(from_storage(array, dtype, device))
    tensor = tensor if tensor.shape == view.shape else tensor.expand(view.shape).clone()
    return tensor.requires_grad_(view.requires_grad)


def _built(state: Any, read: Callable[[_Storage], bytes], device: str) -> Any:
    """The state with tensors for its records. What the file holds once is built once."""
    read = functools.lru_cache(1)(read)
    tensor = functools.cache(lambda view: _tensor(view, read(view.storage), device))
    done: dict[int, Any] = {}

    def build(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"its containers nest more than {MAX_DEPTH} deep")
        if id(value) not in done:
            done[id(value)] = convert(value, depth + 1)
        return done[id(value)]

    def convert(value: Any, depth: int) -> Any:
        if isinstance(value, _View):
            return tensor(value)
        if isinstance(value, _DType):
            return _DTYPES[value.name]
        if isinstance(value, argparse.Namespace):
            return argparse.Namespace(**build(vars(value), depth))
        if isinstance(value, dict):
            return type(value)({build(k, depth): build(x, depth) for k, x in value.items()})
        if type(value) in (list, tuple, set):
            return type(value)(build(x, depth) for x in value)
        if value is None or isinstance(value, int | float | complex | str | bytes):
            return value
        raise ValueError("it holds what is neither a tensor nor a plain value")

    return build(state, 0)


@contextlib.contextmanager
def _opened(file: BinaryIO, name: object) -> Iterator[_Contents]:
    try:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        yield (_from_archive if is_archive else _from_stream)(file)
    except Exception as error:  # a damaged pickle can raise nearly anything
        if type(error) is EngineError:
            raise EngineError(f"{name} {error}") from None
        if isinstance(error, EngineError):
            raise
        raise EngineError(
            f"{name} is truncated, damaged or not from torch.save ({error}); "
            "download or save it again"
        ) from error


def read(file: BinaryIO, name: object, device: str) -> Any:
    with _opened(file, name) as contents:
        return _built(contents.state, contents.read, device)


class Placed(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    span: range  # of the file's bytes, from its first element to its last
    strides: tuple[int, ...]  # in elements


def _is_state_dict(state: Any) -> bool:
    entries = state.items() if isinstance(state, dict) else ()
    return bool(entries) and all(type(key) is str and type(x) is _View for key, x in entries)


def _placed(view: _View, start: int, file_size: int) -> Placed:
    dtype, numbers = _DTYPES[view.dtype], (view.offset, *view.shape, *view.strides)
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("a tensor has a size or a stride that is no count")
    last = sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
    first, count = view.offset * dtype.itemsize, last + 1 if all(view.shape) else 0
    if (end := first + count * dtype.itemsize) > min(view.storage.nbytes, file_size - start):
        raise ValueError("a tensor is larger than its storage")
    return Placed(view.shape, dtype, range(start + first, start + end), view.strides)


def place_weights(file: BinaryIO, name: object) -> dict[str, Placed]:
    """Where each tensor of its state dict lies. That may be one entry of a training checkpoint."""
    with _opened(file, name) as contents:
        whole = contents.state
        parts = [whole.get(key) for key in _STATE_KEYS] if isinstance(whole, dict) else []
        if not (state := next(filter(_is_state_dict, [whole, *parts]), None)):
            raise EngineError(
                f"holds no state dict, by itself or under one of {', '.join(_STATE_KEYS)}; "
                "in PyTorch, save model.state_dict()"
            )
        size = file.seek(0, os.SEEK_END)
        return {key: _placed(x, contents.start(x.storage), size) for key, x in state.items()}
