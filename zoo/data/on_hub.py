"""Tells a data set's hub id from a path, and downloads its files through the hub's client."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from zoo.base.errors import ZooError
from zoo.files.hub_client import explained, snapshot

PREFIX = "hf://datasets/"
CARD = "README.md"
_NAME = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?"
_ADDRESS = re.compile(rf"({PREFIX}|https://huggingface\.co/datasets/){_NAME}/?", re.ASCII)
_FILE = re.compile(r".*\.(txt|md|raw|[ct]sv|(nd)?jsonl?|parquet|arrow|gz|tgz|tar|zip)", re.I)
_LOCAL_FOLDERS = ("data", "datasets", "runs")  # A mistyped path is not sent to the hub.


@dataclass(frozen=True)
class HubDataSet:
    repository: str
    revision: str | None = None

    @classmethod
    def named(cls, given: str, folder: Path = Path()) -> "HubDataSet | None":
        """What is on this machine comes first, as does what looks like a file's name."""
        found = _ADDRESS.fullmatch(given)
        if not found and (found := re.fullmatch(_NAME, given, re.ASCII)):
            owner = given.partition("/")[0]
            if _FILE.fullmatch(given) or owner in _LOCAL_FOLDERS or os.path.exists(folder / owner):
                return None
        if not found and given.startswith(("hf://", "https://", "http://")):
            raise ZooError(
                f"{given} is not a data set on the hub. Give OWNER/NAME, with any @REVISION, and "
                "choose among its files with --subset, --split or --set data.files=PATTERN."
            )
        return cls(found["repository"], found["revision"]) if found else None

    def __str__(self) -> str:
        return PREFIX + self.repository + (f"@{self.revision}" if self.revision else "")

    def pinned(self) -> "HubDataSet":
        """At the commit that it has now."""
        return replace(self, revision=self.listing()[0].name)

    def listing(self) -> tuple[Path, list[str]]:
        """Its folder in the client's cache, with the card in it, and the names of all its files."""
        from huggingface_hub import get_cached_repo_tree

        with self._explained():
            folder = snapshot(self.repository, self.revision, [CARD], kind="dataset")
            tree = get_cached_repo_tree(self.repository, repo_type="dataset", revision=folder.name)
        return folder, sorted(each.path for each in tree)

    def fetch(self, folder: Path, names: Iterable[str]) -> None:
        """Into the folder that `listing` gave. The hub is asked only for what the cache lacks."""
        if missing := [glob.escape(name) for name in names if not (folder / name).exists()]:
            with self._explained():
                snapshot(self.repository, folder.name, missing, kind="dataset")

    def _explained(self) -> AbstractContextManager[None]:
        remedy = "pass --data with a copy of its files"
        return explained(self.repository, self.revision, remedy, "dataset")


def anchored(given: str, folder: Path) -> str:
    """A path from `folder`, or a hub id, spelt so that it means the same from anywhere."""
    on_hub = HubDataSet.named(given, folder)
    return str(on_hub) if on_hub else os.path.abspath(folder / os.path.expanduser(given))
