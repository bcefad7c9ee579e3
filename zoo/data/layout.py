"""What folders of any kind of data share: clutter to pass over, and a part that is held out."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from zoo.base.errors import ZooError

TRAIN, UNLABELLED = "train", "unlabelled"
HELD_OUT = ("valid", "validation", "val", "dev", "eval", "test")  # The first that is there is used.

# The splits, by the words that people name them with.
_SPLITS = {
    **{split: split for split in HELD_OUT},
    **dict.fromkeys(("train", "training", "trainval"), TRAIN),
    **dict.fromkeys(("evaluation", "holdout", "heldout"), "eval"),
    "testing": "test",
    **dict.fromkeys(("pred", "predict", "prediction", "predictions", "inference"), UNLABELLED),
    **dict.fromkeys(("unlabeled", "unlabelled", "unsup", "unsupervised"), UNLABELLED),
}
_FILLER = re.compile(r"(data|dataset|set|split|images?|imgs?|photos|pics|files|folder|dir)$")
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


def walk(folder: Path) -> Iterator[Path]:
    """Its visible files. Links are followed, after the real folders, and none is entered twice."""

    def refuse(error: OSError) -> None:
        raise ZooError(f"cannot read {error.filename}: {error.strerror}.")

    roots, seen = [folder], set[str]()
    for root in roots:
        if folder.resolve() != root.resolve() and folder.resolve().is_relative_to(root.resolve()):
            continue  # It leads back, to a folder around the data.
        for parent, folders, names in os.walk(root, onerror=refuse):
            is_new = (real := os.path.realpath(parent)) not in seen
            seen.add(real)
            folders[:] = visible(folders) if is_new else []
            roots += [path for name in folders if (path := Path(parent, name)).is_symlink()]
            if is_new:
                yield from (
                    path for name in visible(names) if (path := Path(parent, name)).is_file()
                )


def split_named(name: str) -> tuple[str, str]:
    """The split that a word of the name gives, if any, and the name's other words that matter.

    So training_set and TrainData2017 are ("train", ""), and bullet_train is ("train", "bullet").
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = [_FILLER.sub("", word) for word in re.findall(r"[^\W\d_]+", spaced)]
    named = next((word for word in words if word in _SPLITS), "")
    return _SPLITS.get(named, ""), " ".join(word for word in words if word not in ("", named))


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """The split of each name that is one's.

    With other words, it needs a partner: seg_train and seg_test are splits, and test_tube is not.
    """
    found = {name: each for name in names if (each := split_named(name))[0]}
    partners = Counter(rest for _, rest in set(found.values()))
    return {name: split for name, (split, rest) in found.items() if not rest or partners[rest] > 1}


def first_held_out(splits: Collection[str]) -> str | None:
    """The split to validate on."""
    return next((split for split in HELD_OUT if split in splits), None)


def some(names: Iterable[object], most: int = 4) -> str:
    """The first few, for people to read."""
    listed = list(map(str, names))
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def describe_splits(train: Sequence[Path], validation: Sequence[Path], share: float) -> str:
    """For a run's first lines. The `share` is held out if nothing is there to validate on."""
    paths = [path.absolute() for path in (*train, *validation)]
    drives = {path.anchor for path in paths}
    root = os.path.commonpath([path.parent for path in paths]) if len(drives) == 1 else None
    names = [path.relative_to(root) if root else path for path in paths]
    held = some(names[len(train) :]) or (f"{100 * share:g}% of that" if share else "nothing")
    return f"{some(names[: len(train)])} to train on, {held} to validate on"
