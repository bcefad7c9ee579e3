"""Reads which files make a data set's subsets and splits, from the YAML at the top of its card."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from zoo.data.layout import TRAIN
from zoo.errors import ZooError
from zoo.files.text import read_head

_FRONT_MATTER = re.compile(r"---\s*\n(.*?)\n---", re.DOTALL)
# Options of the datasets library's readers that change which rows and columns there are.
_UNREAD_OPTIONS = ("field", "names", "column_names", "usecols", "columns", "filters", "nrows")


@dataclass(frozen=True)
class Subset:
    name: str
    is_default: bool
    files: list[str]
    splits: dict[str, list[str]]  # Empty if only the files' names tell them.
    unread_options: list[str]


def front_matter(card: Path) -> str:
    """The YAML, if the card exists and says which files make which subsets."""
    found = card.is_file() and _FRONT_MATTER.match(re.sub("\r\n?", "\n", read_head(card)))
    return found[1] if found and re.search("^configs:", found[1], re.MULTILINE) else ""


def read_subsets(card: Path, names: Sequence[str]) -> list[Subset]:
    """Those that have some of the files so named. A copy may hold only a part of the data set."""
    if not (text := front_matter(card)):
        return []
    import yaml

    try:
        subsets = [_subset(each, names) for each in yaml.safe_load(text)["configs"] or ()]
    except (
        yaml.YAMLError,
        RecursionError,
        KeyError,
        TypeError,
        AttributeError,
        ValueError,
    ) as error:
        cause = " ".join(str(error).split())[:200]
        raise ZooError(
            f"{card}: its configs cannot be read ({cause}). Mend the YAML at its top, or pass "
            "--data with the files themselves."
        ) from error
    return [each for each in subsets if each.files]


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
