"""The folder for downloads and for prepared data, which can be deleted at any time."""

import hashlib
import os
from pathlib import Path

import platformdirs

from zoo.base.errors import ZooError


def root() -> Path:
    base = os.environ.get("XDG_CACHE_HOME")  # platformdirs would ignore a relative one.
    try:
        return Path(base or platformdirs.user_cache_dir(), "zoo", "data").expanduser()
    except RuntimeError as error:
        raise ZooError(
            "this user has no home folder to keep prepared data in. Set XDG_CACHE_HOME to a folder."
        ) from error


def entry(kind: str, key: object) -> Path:
    """The place of what `key` describes. A key holds its format's version, so that different
    releases never meet each other's entries."""
    return root() / kind / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


def stamp(path: Path | str) -> tuple[str, int, int, int]:
    """Changes with the file. A copy may keep the time of writing, but not that of its change."""
    status = os.stat(path)
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
