"""How zoo 0.1.0 chose among a data set's files and folders.

A run keeps the rules that it began with, as `data.rules`, since other files or splits would make
the rest of it another experiment, and its scores those of other examples.
"""

import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path

from zoo.data.layout import TRAIN, list_folder, visible

FORMER, CURRENT = 1, 2  # The values of data.rules.
QUESTION_TOKENS = 64
UNREAD_PICTURES = (".avif", ".pbm", ".pnm")

_HELD_OUT = ("valid", "validation", "val", "dev", "test")
_ABOUT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\..*)?", re.IGNORECASE)


def split_folders(root: Path) -> tuple[Path, Path | None]:
    """The folder to train on, and the one beside it that is named as held out, if there is one."""
    folders = {name.lower(): root / name for name in list_folder(root)[0]}
    train = next((folders[name] for name in folders if name in (TRAIN, "training")), None)
    held_out = next((folders[name] for name in _HELD_OUT if name in folders), None)
    return (train, held_out) if train else (root, None)


def matching_files(root: Path, patterns: Sequence[str]) -> list[Path]:
    """Links to folders are not followed."""
    files = []
    for parent, folders, names in os.walk(root):
        folders[:] = visible(folders)
        files += [path for name in visible(names) if (path := Path(parent, name)).is_file()]
    return [f for f in files if any(fnmatch(f.relative_to(root).as_posix(), p) for p in patterns)]


def split_files(
    files: list[Path], root: Path, holds_rows: Callable[[Path], bool]
) -> tuple[list[Path], list[Path]]:
    """Those to train on, and those to validate on. A README is left out only beside rows."""
    if any(map(holds_rows, files)):
        files = [file for file in files if not _ABOUT_DATA.fullmatch(file.name)] or files
    splits = {file: _split_of(file, root) for file in files}
    held_out = [name for name in _HELD_OUT if name in splits.values()]
    if TRAIN not in splits.values() or not held_out:
        return files, []
    train = [file for file in files if splits[file] not in held_out]
    return train, [file for file in files if splits[file] == held_out[0]]


def _split_of(file: Path, root: Path) -> str | None:
    names = (TRAIN, *_HELD_OUT)
    parts = Path(os.path.relpath(file.resolve(), root.resolve())).parts
    if len(parts) > 1 and parts[0].lower() in names:
        return parts[0].lower()
    words = [] if file.suffix == ".py" else re.split(r"[._-]", file.name.lower())
    return next((word for word in words if word in names), None)
