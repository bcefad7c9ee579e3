"""The checksum in a safetensors file's metadata, which shows damage that leaves the file readable.

It covers the other metadata, and each tensor's name, dtype, shape and bytes, but not their layout.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from zoo.files.tensor_file import (
    DamagedFileError,
    PickleFileError,
    Stored,
    read_any_header,
    read_header,
)

KEY = "zoo.checksum"
BLANK = "-" * 64  # It holds the place until the file is written.
_CHUNK_BYTES = 1 << 20


def fill_in(path: Path) -> str:
    """In a file that was written with BLANK for its KEY."""
    stored, metadata = read_header(path)
    checksum, entry = _checksum(stored, metadata), f'"{KEY}":"'.encode()
    with path.open("r+b") as file:
        header = file.read(length := int.from_bytes(file.read(8), "little"))
        file.seek(header.index(entry + BLANK.encode()) + len(entry) - length, os.SEEK_CUR)
        file.write(checksum.encode())
    return checksum


def verify(path: Path, stored: Mapping[str, Stored], metadata: Mapping[str, str]) -> None:
    """The files of zoo 0.1.0 and of other tools have none."""
    try:
        if KEY in metadata and metadata[KEY] != _checksum(stored, metadata):
            raise DamagedFileError(f"{path} is damaged: it does not match its checksum.")
    except OSError as error:
        raise DamagedFileError(f"cannot read {path}: {error.strerror or error}.") from error


def checksum_of(path: Path) -> str:
    """Of a file that is not ours to write one into."""
    try:
        return _checksum(*read_header(path))
    except PickleFileError:
        return _checksum(read_any_header(path), {})


def _checksum(stored: Mapping[str, Stored], metadata: Mapping[str, str]) -> str:
    with ThreadPoolExecutor() as pool:  # A checkpoint has gigabytes, and the devices wait.
        tensors = dict(zip(stored, pool.map(_summary, stored.values()), strict=True))
    others = {key: value for key, value in metadata.items() if key != KEY}
    return hashlib.sha256(json.dumps([others, tensors], sort_keys=True).encode()).hexdigest()


def _summary(tensor: Stored) -> tuple[str, tuple[int, ...], int]:
    crc = 0
    with tensor.path.open("rb") as file:
        file.seek(tensor.span.start)
        for start in tensor.span[::_CHUNK_BYTES]:
            crc = zlib.crc32(file.read(min(_CHUNK_BYTES, tensor.span.stop - start)), crc)
    return tensor.dtype, tensor.shape, crc
