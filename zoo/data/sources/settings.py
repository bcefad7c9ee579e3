"""The settings that say where a user's data is and how its rows are read."""

import os
from dataclasses import dataclass, field, replace
from typing import Self

from zoo.data.former import CURRENT, FORMER
from zoo.data.layout import each_path
from zoo.data.sources.files import DataFile, Found
from zoo.data.sources.hub import HubDataSet
from zoo.data.sources.mapping import ColumnMap, Template
from zoo.data.sources.published import Part
from zoo.data.text.rows import field_name
from zoo.errors import ZooError

Each = str | tuple[str, ...]  # One value for all sources, or a list with one for each.


@dataclass(frozen=True)
class Sources:
    path: Each = ""
    validation_path: Each = ""
    files: tuple[str, ...] = ("*",)
    subset: Each = ""
    split: Each = ""
    validation_split: Each = ""
    weights: tuple[float, ...] = ()
    columns: dict[str, Each] = field(default_factory=dict)  # By the field that a task reads.
    template: dict[str, Each] = field(default_factory=dict)  # Likewise.
    ignore_columns: tuple[str, ...] = ()
    rules: int = CURRENT

    def __post_init__(self) -> None:
        if self.rules not in (FORMER, CURRENT):
            raise ZooError(f"data.rules must be from {FORMER} to {CURRENT}, not {self.rules}.")

    @property
    def paths(self) -> tuple[str, ...]:
        return each_path(self.path)

    @property
    def validation_paths(self) -> tuple[str, ...]:
        return each_path(self.validation_path)

    @property
    def source(self) -> str:
        """The data's paths, for people to read."""
        return ", ".join(self.paths)

    def find(self, quiet: bool = False) -> Found:
        """Downloads what is on the hub. Unless `quiet`, it names the files that it leaves out."""
        from zoo.data.sources.finding import find  # The tokenizers library is slow to import.

        return find(self, quiet)

    def scored(self) -> list[DataFile]:
        """Of each source, the split that is named, or else the one held out, or else all."""
        from zoo.data.sources.finding import scored

        return scored(self.parts(), self.files, self.rules)

    def pinned(self) -> Self:
        """With each data set on the hub at its present commit, so that a run keeps to that."""

        def pin(given: Each) -> Each:
            if not isinstance(given, str):
                return tuple(str(pin(each)) for each in given)
            return str(on_hub.pinned()) if (on_hub := HubDataSet.named(given)) else given

        return replace(self, path=pin(self.path), validation_path=pin(self.validation_path))

    def parts(self) -> list[Part]:
        """Each source. Several subsets or splits of one path are a source each."""
        paths = [each for each in _listed(self.path) if each]
        if len(paths) == 1:
            paths *= max(len(_listed(self.subset)), len(_listed(self.split)))
        count, parts = len(paths), []
        for number, path in enumerate(paths):
            # A choice that is given once is for the data sets, and not for the files beside them.
            is_aside = os.path.isfile(path) and not all(map(os.path.isfile, paths))
            choices = (
                "" if is_aside and isinstance(given, str) else _own(given, number, count, key)
                for key in ("subset", "split", "validation_split")
                for given in [getattr(self, key)]
            )
            subset, split, validation_split = choices
            parts.append(Part(path, subset, split, validation_split, self._mapping(number, count)))
        self._check_weights(parts)
        return list(dict.fromkeys(parts))

    def validation_parts(self) -> list[Part]:
        """Those of `validation_path`, which are read as the first source is."""
        mapping, subset = self._mapping(0, 0), _own(self.subset, 0, 0, "subset")
        parts = []
        for path in self.validation_paths:
            is_file, is_same = os.path.isfile(path), _name(path) in map(_name, self.paths)
            split = "" if is_file else _own(self.validation_split, 0, 0, "validation_split")
            parts.append(Part(path, subset if is_same else "", split, "", mapping))
        return parts

    def _mapping(self, number: int, count: int) -> ColumnMap:
        columns, templates = (
            {
                field_name(name): own
                for name, given in getattr(self, key).items()
                if (own := _own(given, number, count, f"{key}.{name}"))
            }
            for key in ("columns", "template")
        )
        if both := [name for name in columns if name in templates]:
            raise ZooError(f"{both[0]} is given both a column and a template. Keep one of them.")
        parsed = tuple((name, Template.parse(text)) for name, text in templates.items())
        return ColumnMap(
            tuple(columns.items()), parsed, tuple(map(field_name, self.ignore_columns))
        )

    def _check_weights(self, parts: list[Part]) -> None:
        if self.weights and parts and len(self.weights) != len(set(parts)):
            raise ZooError(
                f"there are {len(self.weights)} weights for {len(set(parts))} sources. Give "
                "--weights one for each --data, as in --weights 3,1."
            )
        if self.weights and min(self.weights) <= 0:
            raise ZooError("a weight must be above 0. To do without a source, leave it out.")


def _listed(given: Each) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _own(given: Each, number: int, count: int, key: str) -> str:
    """A source's value. A `count` of 0 takes a list of any length."""
    values = _listed(given) or ("",)
    if count and len(values) not in (1, count):
        raise ZooError(
            f"data.{key} has {len(values)} values for {count} sources. Give one for all, or one "
            "for each --data, with an empty one where there is none."
        )
    return values[number if len(values) > 1 else 0]


def _name(path: str) -> str:
    return on_hub.repository if (on_hub := HubDataSet.named(path)) else path
