"""The disk cache of plans and machine code. Losing any of it costs time and nothing else."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path

from engine.base import settings

_FORMAT = "v3"
_DIGEST_BYTES = 32
_BLOCK, _TRIMS_PER_FILL = 4096, 32
_ENTRY = re.compile(r"[0-9a-f]{64}")
_FROM_GRAPHS = ("base", "graph", "passes", "kernels", "ir", "targets", "runtime")
# All that a kernel's text goes through, so that its binary outlives a change of the rest.
FROM_SOURCE = ("targets/llvm", "targets/vulkan/spirv")


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()


@functools.cache
def compiler_version(folders: tuple[str, ...] = _FROM_GRAPHS) -> str:
    """A hash of the code that decides what a graph compiles to, and of LLVM's version."""
    import llvmlite

    root = Path(__file__).parents[1]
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
        stored = (path := _path(kind, key)).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that it is among the last to go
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
        # The checksum is as good as a random number, and needs no count shared between processes.
        limit, luck = settings.cache_bytes(), int.from_bytes(_checksum(key, b"")[:8])
        if luck % (limit // _TRIMS_PER_FILL) < max(len(content), _BLOCK):
            _trim(limit)


def _trim(limit: int) -> None:
    """Delete the entries that were not used for longest. Other files are not ours."""
    entries = []
    for path in settings.cache_folder().glob("v[0-9]*/*/*"):
        if _ENTRY.fullmatch(path.name):
            with contextlib.suppress(OSError):  # another process may be doing the same
                status = path.stat()
                entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK), path))
    for _, size, path in sorted(entries, reverse=True):
        if (limit := limit - size) < 0:
            path.unlink(missing_ok=True)
