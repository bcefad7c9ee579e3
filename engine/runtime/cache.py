"""The disk cache of plans and machine code. Losing any of it costs time and nothing else."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

from engine.base import settings

_FORMAT = "v3"
_DIGEST_BYTES = 32


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()


@functools.cache
def compiler_version() -> str:
    """A hash of the code that decides what a graph compiles to, and of LLVM's version."""
    import llvmlite

    root = Path(__file__).parents[1]
    folders = ("base", "graph", "passes", "kernels", "ir", "targets", "runtime")
    files = [file for name in folders for file in (root / name).rglob("*.py")]
    return digest(llvmlite.__version__, *(file.read_bytes() for file in sorted(files)))


def _path(kind: str, key: str) -> Path:
    return settings.cache_folder() / _FORMAT / kind / key


def _checksum(key: str, content: bytes) -> bytes:
    """It covers the key, so that a sound entry under another's name is never run."""
    return hashlib.sha256(key.encode() + content).digest()


def read(kind: str, key: str) -> bytes | None:
    """The entry, or None if it is missing or damaged."""
    try:
        stored = _path(kind, key).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if _checksum(key, content) == checksum else None


def write(kind: str, key: str, content: bytes) -> None:
    """Store atomically. A full or read-only disk leaves the entry out."""
    with contextlib.suppress(OSError):
        path = _path(kind, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
