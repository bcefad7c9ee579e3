"""Finds the files of a text data set, and tells those of rows from those of plain text."""

import logging
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from zoo.data.layout import HELD_OUT, each_path, visible
from zoo.data.text import chats, rows
from zoo.errors import ZooError
from zoo.files.text import other_format

_ABOUT_DATA = re.compile(r"readme|licen[cs]e|dataset_infos?", re.IGNORECASE)
# Of the standard library: tests and tables of numbers, which teach little, and what is not its own.
_NOT_LIBRARY = {"test", "tests", "idle_test", "encodings", "site-packages", "dist-packages"}

log = logging.getLogger(__name__)


def find_files(path: Path, patterns: Sequence[str] = ("*",)) -> list[Path]:
    """The file itself, or the folder's text files that match a pattern, in a fixed order."""
    if os.path.isfile(path):
        if kind := other_format(path):
            raise ZooError(f"{path} is not text but {kind}. Give plain text, JSONL, JSON or CSV.")
        return [path]
    if not os.path.isdir(path):
        fault = "is neither a file nor a folder" if os.path.exists(path) else "does not exist"
        raise ZooError(f"{path} {fault}. Pass --data with a file or a folder of text or chats.")
    files: list[Path] = []
    binary: list[Path] = []
    for file in _walk(path):
        if any(fnmatch(file.relative_to(path).as_posix(), pattern) for pattern in patterns):
            (binary if other_format(file) else files).append(file)
    if binary:
        log.warning("Skipping %d files that are not text, such as %s.", len(binary), binary[0])
    if not files:
        raise ZooError(f"{path} holds no text file that matches {', '.join(patterns)}.")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise ZooError(f"cannot read {error.filename}: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = visible(folders)
        yield from (path for name in visible(names) if (path := Path(parent, name)).is_file())


def data_files(
    paths: str | Sequence[str], patterns: Sequence[str]
) -> tuple[list[Path], list[Path]]:
    found = [_data_files(path, patterns) for path in each_path(paths)]
    return [f for each in found for f in each[0]], [f for each in found for f in each[1]]


def _data_files(path: str, patterns: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """The files to train on, and those that a folder with a `train` file sets aside."""
    files = find_files(Path(path), patterns)
    if tables := [file for file in files if holds_rows(file)]:
        files = [file for file in files if not _ABOUT_DATA.fullmatch(_stem(file))] or files
        if plain := sorted(set(files) - set(tables)):
            raise ZooError(
                f"{path} holds both rows ({tables[0].name}) and plain text ({plain[0].name}). "
                f"Pass --data with one file, or add --set 'data.files=*{tables[0].suffix}'."
            )
    splits = {file: _split_of(file, Path(path)) for file in files}
    held_out = [name for name in HELD_OUT if name in splits.values()]
    if "train" not in splits.values() or not held_out:
        return files, []
    aside = [file.name for file in files if splits[file] in held_out]
    log.info(f"Not training on {len(aside):,} files named as held out: {', '.join(aside[:4])}.")
    train = [file for file in files if splits[file] not in held_out]
    return train, [file for file in files if splits[file] == held_out[0]]


def scored_files(path: str | Sequence[str], patterns: Sequence[str]) -> list[Path]:
    """Those that a folder sets aside, or else all."""
    train, held_out = data_files(path, patterns)
    return held_out or train


def _split_of(file: Path, root: Path) -> str | None:
    """By a folder directly under the root, or by a word in the name, as in wiki.valid.raw."""
    names = ("train", *HELD_OUT)
    parts = Path(os.path.relpath(file.resolve(), root.expanduser().resolve())).parts
    if len(parts) > 1 and parts[0].lower() in names:
        return parts[0].lower()
    if file.suffix == ".py":  # There, train and test say what the code does.
        return None
    return next((word for word in re.split(r"[._-]", file.name.lower()) if word in names), None)


def standard_library() -> tuple[Path, list[Path]]:
    """The folder and the source files of this Python's standard library."""
    root, files = Path(sysconfig.get_path("stdlib")), []
    for parent, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - _NOT_LIBRARY)
        files += [Path(parent, name) for name in sorted(names) if re.fullmatch(r"\w+\.py", name)]
    if not files:
        raise ZooError(f"this Python has no source files in {root}. Pass --data with some text.")
    return root, files


def _stem(file: Path) -> str:
    return file.name.lower().partition(".")[0]


def holds_rows(file: Path) -> bool:
    """By its name, or else by its start, as when Notepad has added .txt."""
    is_named_so = rows.suffix(file) in (*rows.JSON_SUFFIXES, *rows.TABLE_SUFFIXES)
    return is_named_so or chats.has_layout(rows.first_names(file))
