"""Finds a data set's files by name in a folder, a tar or a zip, gzipped or not, and reads them.

Only `unpack` writes to the disk: plain files, and none outside its folder.
"""

import gzip
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO

from zoo.base.errors import ZooError
from zoo.data.layout import visible
from zoo.files.atomic import new_folder

MAX_FILE_BYTES = 256 << 20
MAX_DEPTH = 3
MAX_ENTRIES = 20_000

_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
# zipfile raises RuntimeError for an encrypted member or an unknown compression.
_DAMAGE = (
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
)


@dataclass(frozen=True)
class File:
    origin: str  # Where it was found, for messages.
    content: bytes


@dataclass(frozen=True)
class _Entry:
    name: str
    origin: str
    size: int  # As it is stored, which may be gzipped.
    open: Callable[[], IO[bytes] | None]
    folders: tuple[str, ...] = ()  # That it lies in, within an archive.


class MissingFilesError(ZooError):
    def __init__(self, place: Path, missing: Sequence[str], seen: set[str]) -> None:
        super().__init__(f"{place} does not hold {', '.join(missing)}.")
        self.seen = seen


def read_files(place: Path, names: Sequence[str], keyword: str) -> list[File]:
    """The files called `names`, in that order and unpacked.

    `place` is a folder, an archive, or one of the files. Of the archives in a folder, only those
    with `keyword` in their name are opened, and only if the loose files do not suffice.
    """
    if not place.exists():
        raise ZooError(
            f"{place} does not exist. Pass --data with the data set's folder or archive."
        )
    wanted = {_canonical(name): name for name in names}
    found: dict[str, File] = {}
    seen = set()
    for entry in _entries(place, keyword):
        seen.add(entry.name)
        name = wanted.get(_canonical(entry.name))
        if name and name not in found:
            found[name] = File(entry.origin, _read(entry))
            if len(found) == len(names):
                return [found[name] for name in names]
    raise MissingFilesError(place, [name for name in names if name not in found], seen)


def unpack(archive: Path, folder: Path) -> None:
    """Makes the folder, whole or not at all, from the archive's visible files."""
    with new_folder(folder) as scratch:
        for entry in _members(archive, limit=None):
            parts = [part for part in (*entry.folders, entry.name) if part != "/"]
            if len(visible(parts)) == len(parts) and not re.search(r"[\\:]", "".join(parts)):
                target = scratch.joinpath(*parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(_read(entry))


def _canonical(name: str) -> str:
    """Unpacking tools turn train-images-idx3-ubyte.gz into train-images.idx3-ubyte."""
    return name.lower().removesuffix(".gz").replace(".", "-")


def _entries(place: Path, keyword: str) -> Iterator[_Entry]:
    if place.is_file() and is_archive(place):
        yield from _members(place)
        return
    paths = _walk(place, MAX_DEPTH) if place.is_dir() else [place, *_walk(place.parent, 0)]
    archives = []
    for path in paths:
        yield _Entry(path.name, str(path), os.path.getsize(path), partial(_open_file, path))
        if place.is_dir() and is_archive(path) and keyword in path.name.lower():
            archives.append(path)
    for archive in archives:
        yield from _members(archive)


def _open_file(path: Path) -> IO[bytes]:
    return path.open("rb")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ARCHIVE_SUFFIXES)


def _walk(root: Path, depth: int) -> list[Path]:
    """The visible files down to `depth` folders below `root`, the shallowest first."""
    files, folders, room = [], [root], MAX_ENTRIES
    for _ in range(depth + 1):
        level: list[os.DirEntry[str]] = []
        for folder in folders:
            try:
                with os.scandir(folder) as listing:
                    level += islice(listing, room - len(level))
            except OSError as error:
                if folder == root:
                    raise ZooError(f"cannot read {root}: {error.strerror}.") from error
        room -= len(level)
        shown = sorted(Path(entry) for entry in level if not entry.name.startswith("."))
        files += [path for path in shown if os.path.isfile(path)]
        folders = [path for path in shown if os.path.isdir(path)]
    return files


def _members(path: Path, limit: int | None = MAX_ENTRIES) -> Iterator[_Entry]:
    def entry(name: str, size: int, opener: Callable[[], IO[bytes] | None]) -> _Entry:
        inner = PurePosixPath(name)
        return _Entry(inner.name, f"{name} in {path}", size, opener, inner.parent.parts)

    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                for item in islice(zipped.infolist(), limit):
                    if item.filename and not item.is_dir():
                        yield entry(item.filename, item.file_size, partial(zipped.open, item))
        else:
            with tarfile.open(path) as tar:
                for member in islice(tar, limit):
                    if member.isfile():
                        yield entry(member.name, member.size, partial(tar.extractfile, member))
    except _DAMAGE as error:
        raise _damaged(str(path), error) from error


def _read(entry: _Entry) -> bytes:
    too_large = ZooError(f"{entry.origin} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    if entry.size > MAX_FILE_BYTES:
        raise too_large
    try:
        file = entry.open()
        assert file is not None
        with file:
            # Browsers unpack some downloads and keep the name, so the content decides.
            packed = file.peek(2)[:2] == b"\x1f\x8b"  # type: ignore[attr-defined]
            content = (gzip.GzipFile(fileobj=file) if packed else file).read(MAX_FILE_BYTES + 1)
    except _DAMAGE as error:
        raise _damaged(entry.origin, error) from error
    if len(content) > MAX_FILE_BYTES:
        raise too_large
    return content


def _damaged(origin: str, error: Exception) -> ZooError:
    if isinstance(error, PermissionError):
        return ZooError(f"cannot read {origin}: {error.strerror}.")
    cause = str(error).partition("\n")[0][:200].rstrip(":") or type(error).__name__
    return ZooError(f"{origin} is truncated or damaged ({cause}). Download it again.")
