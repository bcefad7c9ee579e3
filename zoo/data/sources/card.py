"""Reads a data set's subsets, splits and classes, from the YAML at the top of its card."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from zoo.base.errors import ZooError
from zoo.data.layout import TRAIN
from zoo.files.text import read_head

_FRONT_MATTER = re.compile(r"---\s*\n(.*?)\n---", re.DOTALL)
# Options of the datasets library's readers that change which rows and columns there are.
_UNREAD_OPTIONS = ("field", "names", "column_names", "usecols", "columns", "filters", "nrows")

Classes = tuple[tuple[str, tuple[str, ...]], ...]  # Columns, each with the names of its numbers.


@dataclass(frozen=True)
class Subset:
    name: str
    is_default: bool
    files: list[str]
    splits: dict[str, list[str]]  # Empty if only the files' names tell them.
    unread_options: list[str]


def front_matter(card: Path, key: str = "configs") -> str:
    """The YAML, if the card exists and has that key. `configs` says which files make a subset."""
    found = card.is_file() and _FRONT_MATTER.match(re.sub("\r\n?", "\n", read_head(card)))
    return found[1] if found and re.search(f"^{key}:", found[1], re.MULTILINE) else ""


def read_subsets(card: Path, names: Sequence[str]) -> list[Subset]:
    """Those that have some of the files so named. A copy may hold only a part of the data set."""
    if not (text := front_matter(card)):
        return []
    import yaml

    with _explained(card, "configs"):
        subsets = [_subset(each, names) for each in yaml.safe_load(text)["configs"] or ()]
    return [each for each in subsets if each.files]


def read_classes(card: Path, subset: str = "") -> Classes:
    """Those of the subset's `dataset_info`, or with no subset those of the only one."""
    if "class_label" not in (text := front_matter(card, "dataset_info")):
        return ()
    import yaml

    with _explained(card, "dataset_info"):
        given = yaml.load(text, yaml.BaseLoader)["dataset_info"]  # So that `no` stays a word.
        infos = given if isinstance(given, list) else [given]
        own = [each for each in infos if not subset or each.get("config_name", subset) == subset]
        features = own[0].get("features", ()) if len(own) == 1 else ()
        return tuple((each["name"], names) for each in features if (names := _class_names(each)))


def _class_names(feature: dict[str, Any]) -> tuple[str, ...]:
    """Of a column of classes, or of lists of them."""
    inner = feature.get("dtype") or feature.get("list") or feature.get("sequence")
    if not isinstance(inner, dict):
        return ()
    if "class_label" not in inner:
        return _class_names(inner)
    names = inner["class_label"].get("names") or []
    if isinstance(names, dict):
        names = [names[str(number)] for number in range(len(names))]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError("a class_label's names must be a list of words")
    return tuple(names)


@contextmanager
def _explained(card: Path, key: str) -> Iterator[None]:
    from yaml import YAMLError

    try:
        yield
    except (YAMLError, RecursionError, KeyError, TypeError, AttributeError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ZooError(
            f"{card}: its {key} cannot be read ({cause}). Mend the YAML at its top, or pass "
            "--data with the files themselves."
        ) from error


def _subset(config: dict[str, Any], names: Sequence[str]) -> Subset:
    folder, given = str(config.get("data_dir") or "."), config.get("data_files")
    if isinstance(given, dict):
        patterns = given
    elif isinstance(given, list) and all(isinstance(each, dict) for each in given):
        patterns = {each["split"]: each["path"] for each in given}
    else:
        patterns = {TRAIN: given or "**"}
    splits = {str(split): _matching(names, folder, each) for split, each in patterns.items()}
    files = list(dict.fromkeys(name for own in splits.values() for name in own))
    name = str(config.get("config_name", "default"))
    return Subset(
        name,
        bool(config.get("default", name == "default")),
        files,
        {split: own for split, own in splits.items() if own} if given else {},
        [option for option in _UNREAD_OPTIONS if config.get(option)],
    )


def _matching(names: Sequence[str], folder: str, patterns: str | list[str]) -> list[str]:
    """In the order of the patterns. Only names that were listed can match, so none leads out."""
    each = [patterns] if isinstance(patterns, str) else patterns
    steps = (Path(folder, pattern).parts for pattern in each)
    return list(dict.fromkeys(n for own in steps for n in names if _matches(n.split("/"), own)))


def _matches(parts: Sequence[str], steps: Sequence[str]) -> bool:
    """As a glob does: * stays within a folder, and ** goes through any number of them."""
    places = {0}
    for step in steps:
        if step == "**":
            places = set(range(min(places, default=len(parts) + 1), len(parts) + 1))
        else:
            places = {n + 1 for n in places if n < len(parts) and fnmatchcase(parts[n], step)}
    return len(parts) in places
