"""Writes files so that a kill or a full disk leaves either the old content or the new."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from zoo.errors import ZooError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path to fill, which becomes `path` once it is whole and on the disk."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        _flush(scratch, os.O_RDWR)
        scratch.replace(path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with suppress(OSError):
            scratch.unlink()
    with suppress(OSError):  # Windows and some network file systems cannot flush a folder.
        _flush(path.parent, os.O_RDONLY)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder to fill, which becomes `path`. That must be absent or empty."""
    check_unused(path)
    target = path.resolve()
    exists = target.exists()  # Then it may be a mount point or a shell's folder, and has to stay.
    scratch = (
        target if exists else target.parent
    ) / f".{target.name}.{os.getpid()}{PARTIAL_SUFFIX}"
    try:
        scratch.mkdir(parents=True)
        yield scratch
        if exists:
            for file in list(scratch.iterdir()):
                file.rename(target / file.name)
        else:
            scratch.rename(target)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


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


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
