"""NVIDIA's NCCL: its library, and communicators that never block, so that they can be aborted."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

from engine.base.errors import DeviceError

SUM, BYTE = 0, 1  # of ncclRedOp_t and ncclDataType_t
DTYPES = {"int32": 2, "int64": 4, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
INSTALL = "run `pip install nvidia-nccl-cu12` on every host"
_LIBRARY = "libnccl.so.2"
_IN_PROGRESS = 7  # an ncclResult_t
_OLDEST = 21800  # as ncclGetVersion counts; the version whose ncclConfig_t `Config` is
_MAGIC, _UNSET = 0xCAFEBEEF, -(1 << 31)


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    """NCCL reads `size` bytes, and gives the fields of later versions their defaults."""

    _fields_ = (
        *(("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int)),
        *(("cgaClusterSize", c_int), ("minCTAs", c_int), ("maxCTAs", c_int)),
        *(("netName", c_char_p), ("splitShare", c_int), ("trafficClass", c_int)),
    )


_REDUCING = c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p
_POINT_TO_POINT = c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p
_SIGNATURES: dict[str, Sequence[Any]] = {
    "ncclGetUniqueId": [c_void_p],
    "ncclGetLastError": [c_void_p],
    "ncclCommInitRankConfig": [c_void_p, c_int, UniqueId, c_int, c_void_p],
    "ncclCommGetAsyncError": [c_void_p, c_void_p],
    "ncclCommAbort": [c_void_p],
    "ncclGroupStart": [],
    "ncclGroupEnd": [],
    "ncclAllReduce": _REDUCING,
    "ncclReduceScatter": _REDUCING,
    "ncclAllGather": [c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p],
    "ncclSend": _POINT_TO_POINT,
    "ncclRecv": _POINT_TO_POINT,
}


def _open() -> Any:
    """From NVIDIA's wheel, or else the system's."""
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations or [] if wheels else []
    paths = (Path(folder, "nccl", "lib", _LIBRARY) for folder in folders)
    return ctypes.CDLL(str(next(filter(Path.exists, paths), _LIBRARY)))


@functools.cache
def library() -> Library:
    try:
        return Library(_open())
    except OSError as error:
        raise DeviceError(f"NCCL is not installed ({error}); {INSTALL}") from error


class Library:
    def __init__(self, functions: Any) -> None:
        self._functions = functions
        functions.ncclGetVersion(byref(code := c_int()))
        self.title = f"NCCL {code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
        if code.value < _OLDEST:
            raise DeviceError(f"NCCL is older than 2.18; {INSTALL}")
        for name, types in _SIGNATURES.items():
            getattr(functions, name).argtypes = types
        functions.ncclGetErrorString.restype = functions.ncclGetLastError.restype = c_char_p

    def call(self, name: str, *args: Any) -> None:
        """What it began may still be in progress; see `is_ready`."""
        self._check(getattr(self._functions, name)(*args), f"{name} failed")

    def _check(self, status: int, what: str) -> None:
        if status not in (0, _IN_PROGRESS):
            texts = (
                self._functions.ncclGetErrorString(status),
                self._functions.ncclGetLastError(None),
            )
            said = (text.decode(errors="replace").strip() for text in texts if text)
            raise DeviceError(f"{what}: {': '.join(said)}")

    def new_id(self) -> bytes:
        self.call("ncclGetUniqueId", byref(identity := UniqueId()))
        return bytes(identity)

    def begin(self, communicator: c_void_p, identity: bytes, rank: int, count: int) -> None:
        """In the card's context. Even if it raises, `communicator` may then be one to abort."""
        config = Config(
            ctypes.sizeof(Config), _MAGIC, _OLDEST, 0, *[_UNSET] * 3, None, *[_UNSET] * 2
        )
        given = count, UniqueId.from_buffer_copy(identity), rank, byref(config)
        self.call("ncclCommInitRankConfig", byref(communicator), *given)

    def is_ready(self, communicator: c_void_p) -> bool:
        """Whether its last call has had its effect. It raises what has gone wrong since."""
        self.call("ncclCommGetAsyncError", communicator, byref(state := c_int()))
        self._check(state.value, "NCCL failed")
        return state.value == 0
