"""The model that a LoRA run adapts, kept in the run's folder as the very files that it came in."""

import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path

from zoo.base.errors import ZooError, check_format
from zoo.devices import ranks
from zoo.files.atomic import new_folder
from zoo.files.json_file import read_object, write_object
from zoo.hub import holds_adapter
from zoo.hub.architectures import PREPROCESSOR_FILES
from zoo.hub.weights import WEIGHT_FILES, has_weights, is_index, weight_files
from zoo.runs.checksum import checksum_of

FORMAT = 1
CHECKSUMS = "checksums.json"
_CLONE = 0x40049409  # Linux's FICLONE


def is_published(source: Path) -> bool:
    """Whether its files are the model, with nothing to merge or to rename."""
    is_derived = holds_adapter(source) or (source / "config.toml").exists()
    return (source / "config.json").exists() and has_weights(source) and not is_derived


@ranks.on_first
def keep(source: Path, target: Path) -> None:
    weights = weight_files(source)
    with new_folder(target) as scratch:
        for name in ("config.json", *filter(is_index, WEIGHT_FILES), *PREPROCESSOR_FILES):
            if (source / name).exists():
                shutil.copyfile(source / name, scratch / name)
        for file in weights:
            _share(file.resolve(), scratch / file.name, source.parent.name == "snapshots")
        sums = {file.name: checksum_of(scratch / file.name) for file in weights}
        write_object(scratch / CHECKSUMS, {"format": FORMAT, "files": sums})


def verify(base: Path) -> None:
    remedy = (
        f"Restore {base} from a copy; or remove it, and `zoo train --resume --out {base.parent}` "
        "writes it again from the model that the run began with."
    )
    try:
        note = read_object(base / CHECKSUMS)
        sums = {file.name: checksum_of(file) for file in weight_files(base)}
    except ZooError as error:
        raise ZooError(f"{error} {remedy}") from error
    check_format(note.get("format"), FORMAT, base / CHECKSUMS)
    if note.get("files") != sums:
        raise ZooError(f"the weights in {base} do not match their checksums. {remedy}")


def _share(source: Path, target: Path, is_cached: bool) -> None:
    """A clone shares the bytes until either file changes. A hard link shares every change too, so
    it is only for files that nobody writes: the hub's cache, and those that are read-only."""
    is_fixed = is_cached or not source.stat().st_mode & stat.S_IWUSR
    with suppress(OSError):
        if is_fixed:
            os.link(source, target)
            return
    with source.open("rb") as old, target.open("wb") as new:
        if not _clone(old.fileno(), new.fileno()):
            shutil.copyfileobj(old, new)
        new.flush()
        os.fsync(new.fileno())


def _clone(source: int, target: int) -> bool:
    """Whether the file system could, as Btrfs and XFS can."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            return fcntl.ioctl(target, _CLONE, source) == 0
    return False
