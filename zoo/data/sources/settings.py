"""The settings that say where a user's data is and how its rows are read."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Self

from zoo.base.errors import ZooError
from zoo.data.former import CURRENT, FORMER
from zoo.data.layout import each_path
from zoo.data.on_hub import HubDataSet
from zoo.data.sources.files import DataFile, Found
from zoo.data.sources.mapping import ColumnMap, Template
from zoo.data.sources.published import Part
from zoo.data.text.rows import field_name

Each = str | tuple[str, ...]  # One value for all sources, or a list with one for each.


@dataclass(frozen=True)
class Sources:
    path: Each = ""
    validation_path: Each = ""
    #: Patterns that choose among a folder's files.
    files: tuple[str, ...] = ("*",)
    #: The subset of a data set.
    subset: Each = ""
    #: The split to train on. `train+extra` joins two.
    split: Each = ""
    #: The split to validate on.
    validation_split: Each = ""
    #: Each source's share of the examples.
    weights: tuple[float, ...] = ()
    #: For a field that the task reads, the column that holds it.
    columns: dict[str, Each] = field(default_factory=dict)
    #: For such a field, a text with `{columns}`. With no field it makes `text`.
    template: str | dict[str, Each] = ""
    #: Columns to leave out.
    ignore_columns: tuple[str, ...] = ()
    #: Set by zoo: the version of the rules that found the files and splits.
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

    def held_out(self) -> list[DataFile]:
        """What `find` gives to validate on. Given `validation_path`, it looks nowhere else."""
        from zoo.data.sources.finding import scored

        parts = self.validation_parts()
        return scored(parts, self.files, self.rules) if parts else self.find(quiet=True).validation

    def pinned(self) -> Self:
        """With each data set on the hub at its present commit, so that a run keeps to that."""
        return self._with_revisions(HubDataSet.pinned)

    def pinned_as(self, earlier: "Sources") -> Self:
        """A data set that is named again, with no revision, stays at the one that it had."""
        named = map(HubDataSet.named, (*earlier.paths, *earlier.validation_paths))
        known = {each.repository: each for each in named if each}
        return self._with_revisions(lambda x: x if x.revision else known.get(x.repository, x))

    def refuse_all_but_folders(self, task: str) -> None:
        """For a task that takes the paths as they are, and would pass the other settings over."""
        usual, taken = Sources(), ("path", "validation_path", "rules")
        for key in (each.name for each in fields(Sources) if each.name not in taken):
            if getattr(self, key) != getattr(usual, key):
                raise ZooError(f"data.{key} is not for {task}. Leave it out.")
        if on_hub := next(
            filter(None, map(HubDataSet.named, self.paths + self.validation_paths)), None
        ):
            raise ZooError(f"{on_hub.repository} does not exist. Give {task} as a folder.")

    def parts(self) -> list[Part]:
        """Each source. Several subsets or splits of one path are a source each."""
        chosen = self._chosen()
        parts = [replace(x, mapping=self._mapping(n, len(chosen))) for n, x in enumerate(chosen)]
        self._check_weights(parts)
        return list(dict.fromkeys(parts))

    def validation_parts(self) -> list[Part]:
        """Those of `validation_path`. Each file is read by the first mapping that fits it."""
        mappings = self._mappings()
        plain, parts = ColumnMap(ignored=mappings[0].ignored), []
        for path in self.validation_paths:
            same = [each for each in self._chosen() if _name(each.path) == _name(path)]
            split = "" if os.path.isfile(path) else _listed(self.validation_split)[0]
            for each in same or [Part(path, validation_split=split)]:
                parts.append(Part(path, each.subset, each.validation_split, "", plain, mappings))
        return list(dict.fromkeys(parts))

    def _chosen(self) -> list[Part]:
        paths = [each for each in _listed(self.path) if each]
        if len(paths) == 1:
            paths *= max(len(_listed(self.subset)), len(_listed(self.split)))

        def own(key: str, number: int) -> str:
            """A choice that is given once is for the data sets, and not for files beside them."""
            is_aside = os.path.isfile(paths[number]) and not all(map(os.path.isfile, paths))
            values = _listed(getattr(self, key))
            return "" if is_aside and len(values) == 1 else _own(values, number, len(paths), key)

        return [
            Part(path, own("subset", n), own("split", n), own("validation_split", n))
            for n, path in enumerate(paths)
        ]

    def _with_revisions(self, change: Callable[[HubDataSet], HubDataSet]) -> Self:
        def changed(given: Each) -> Each:
            if not isinstance(given, str):
                return tuple(str(changed(each)) for each in given)
            return str(change(on_hub)) if (on_hub := HubDataSet.named(given)) else given

        return replace(self, path=changed(self.path), validation_path=changed(self.validation_path))

    @property
    def _templates(self) -> dict[str, Each]:
        return {"text": self.template} if isinstance(self.template, str) else self.template

    @property
    def first_mapping(self) -> ColumnMap:
        return self._mappings()[0]

    def _mappings(self) -> tuple[ColumnMap, ...]:
        """Of each source, whatever the paths now are."""
        lists = (*self.columns.values(), *self._templates.values())
        count = max((len(_listed(each)) for each in lists), default=1)
        return tuple(self._mapping(number, count) for number in range(count))

    def _mapping(self, number: int, count: int) -> ColumnMap:
        columns, templates = (
            {
                field_name(name): own
                for name, given in table.items()
                if (own := _own(given, number, count, f"{key}.{name}"))
            }
            for key, table in (("columns", self.columns), ("template", self._templates))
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
    return (given,) if isinstance(given, str) else tuple(given) or ("",)


def _own(given: Each, number: int, count: int, key: str) -> str:
    values = _listed(given)
    if len(values) not in (1, count):
        raise ZooError(
            f"data.{key} has {len(values)} values for {count} sources. Give one for all, or one "
            "for each --data, with an empty one where there is none."
        )
    return values[number if len(values) > 1 else 0]


def _name(path: str) -> str:
    return on_hub.repository if (on_hub := HubDataSet.named(path)) else path
