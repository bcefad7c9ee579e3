"""Writes files so that a kill or a full disk leaves either the old content or the new."""

import math
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from zoo.base.errors import ZooError

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path to fill, which becomes `path` once it is whole and on the disk.

    It lies in a folder of its own, and so does any temporary file that a library puts beside it.
    """
    with _scratch_folder(path.parent, path) as folder:
        yield (scratch := folder / path.name)
        _flush(scratch, os.O_RDWR)
        scratch.replace(path)
    with suppress(OSError):  # Windows and some network file systems cannot flush a folder.
        _flush(path.parent, os.O_RDONLY)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder to fill, which becomes `path`. That must be absent or empty."""
    check_unused(path)
    target = path.resolve()
    exists = target.exists()  # Then it may be a mount point or a shell's folder, and has to stay.
    with _scratch_folder(target if exists else target.parent, path) as scratch:
        yield scratch
        if exists:
            for file in list(scratch.iterdir()):
                file.rename(target / file.name)
        else:
            scratch.rename(target)


def remove_leftovers(folder: Path, pattern: str = "*", idle_seconds: float = -math.inf) -> None:
    """What killed writers of files so named have left, if it has not changed for so long."""
    for scratch in folder.glob(f".{pattern}.*{PARTIAL}"):
        with suppress(OSError):
            changed = max(each.stat().st_mtime for each in (scratch, *scratch.iterdir()))
            if time.time() - changed > idle_seconds:
                shutil.rmtree(scratch)


def check_unused(path: Path) -> None:
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise ZooError(f"{path} already exists and is not an empty folder. Choose another --out.")


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_error(path: Path, error: Exception) -> ZooError:
    cause = getattr(error, "strerror", None) or error
    return ZooError(
        f"cannot write {path}: {cause}. Check the free space and the permissions there; "
        "what was saved before is intact."
    )


@contextmanager
def _scratch_folder(parent: Path, path: Path) -> Iterator[Path]:
    """Named at random: in containers, a killed process and the next often have the same id."""
    scratch = parent / f".{path.name}.{secrets.token_hex(4)}{PARTIAL}"
    try:
        scratch.mkdir(parents=True)
        yield scratch
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
