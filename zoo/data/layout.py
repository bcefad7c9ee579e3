"""What folders of any kind of data share: clutter to pass over, and a part that is held out."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from zoo.errors import ZooError

HELD_OUT = ("valid", "validation", "val", "dev", "test")  # The first that is there is used.
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"}


def each_path(given: Path | str | Iterable[str]) -> tuple[str, ...]:
    """Of a setting that holds one path, several, or none. One that is repeated counts once."""
    paths = [str(given)] if isinstance(given, Path | str) else given
    return tuple(dict.fromkeys(filter(None, paths)))


def visible(names: Iterable[str]) -> list[str]:
    """In a fixed order, and without what systems and editors leave behind."""
    hidden = (".", "~$")
    return sorted(n for n in names if not n.startswith(hidden) and n.lower() not in _CLUTTER)


def list_folder(folder: Path | str) -> tuple[list[str], list[str]]:
    """The names of its visible folders and files. Links are followed."""
    try:
        with os.scandir(folder) as listing:
            kinds = {entry.name: entry.is_dir() for entry in listing}
    except OSError as error:
        raise ZooError(f"cannot read {folder}: {error.strerror}.") from error
    names = visible(kinds)
    return [name for name in names if kinds[name]], [name for name in names if not kinds[name]]


def split_folders(root: Path) -> tuple[Path, Path | None]:
    """The folder to train on, and the one beside it that is named as held out, if there is one."""
    folders = {name.lower(): root / name for name in list_folder(root)[0]}
    train = next((folders[name] for name in folders if re.fullmatch("train(ing)?", name)), None)
    held_out = next((folders[name] for name in HELD_OUT if name in folders), None)
    return (train, held_out) if train else (root, None)
