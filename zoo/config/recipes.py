"""Finds recipes, the TOML files in configs/ or a user's own, and reads them as plain tables."""

import inspect
import os
from collections.abc import Sequence
from pathlib import Path

from zoo.base.aliases import ALIASES
from zoo.base.errors import ZooError, suggest
from zoo.config.code import CODE_KEYS, code_in, file_of, is_code
from zoo.config.migration import migrate
from zoo.config.toml import Table, read_toml
from zoo.data.on_hub import anchored

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout keeps it beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# The settings that hold paths, and whether each may hold a model's name instead.
_PATHS = {
    ("data", "path"): False,
    ("data", "validation_path"): False,
    ("data", "tokenizer"): True,
    ("data", "chat_template"): True,
    ("finetune", "model"): True,
    ("task", "teacher"): True,
}


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.toml"))}


def find_recipe(name: str) -> Path:
    """The file of a built-in recipe, or else the file at that path."""
    recipes = built_in_recipes()
    if name in recipes:
        return recipes[name]
    if name.endswith(".py"):
        raise ZooError(f"{name} is no recipe. Name the task's class in it, as {name}:CLASS.")
    if os.path.isfile(name):
        return Path(name)
    if os.path.isfile(os.path.join(name, "config.toml")):
        remedy = "To continue that run, pass --resume --out with it."
    elif name in ALIASES or os.path.isfile(os.path.join(name, "config.json")):
        remedy = (
            f"To fine-tune that model, pass a recipe such as sft or classify, and --from {name}."
        )
    else:
        remedy = suggest(name, recipes)
    raise ZooError(f"{name!r} is neither a recipe nor a TOML file. {remedy}")


def read_recipe(path: Path, conditions: Sequence[str] = ()) -> Table:
    """The file's table, laid over the built-in recipe that its `base` names.

    For each of the `conditions` in turn, the file's [when.CONDITION] table is laid over its own.
    """
    if not (table := read_toml(path)):
        raise ZooError(f'{path} has no settings. Begin it with a line such as base = "gpt2".')
    migrate(table)
    cases = table.pop("when", {})
    if not isinstance(cases, dict) or not all(isinstance(case, dict) for case in cases.values()):
        raise ZooError(f"{path}: when holds only tables, such as [when.lora].")
    for condition in conditions:
        table = _lay_over(table, cases.get(condition, {}))
    anchor_paths(table, path.parent)
    if "base" not in table:
        return table
    base, recipes = str(table.pop("base")), built_in_recipes()
    if base not in recipes:
        raise ZooError(f"{path}: base must be a built-in recipe. {suggest(base, recipes)}")
    return _lay_over(read_recipe(recipes[base], conditions), table)


def _lay_over(base: Table, changes: Table) -> Table:
    """A group that gets another optimizer loses the old one's arguments, all but the rate."""
    merged = merge(base, changes)
    if is_code(name_in(changes, "model")):  # The arguments of the base's model are not its own.
        merged["model"] = changes["model"]
    old, new = _groups(base), _groups(changes)
    for label in old.keys() & new.keys():
        before = str(old[label].get("name")).lower()
        if str(new[label].get("name", before)).lower() != before:
            for key in _arguments_of(before) - {"lr", *new[label]}:
                merged["optimizer"][label].pop(key, None)
    return merged


def name_in(table: Table, section: str, key: str = "name") -> object:
    return table[section].get(key) if isinstance(table.get(section), dict) else None


def files_named(path: Path) -> list[Path]:
    """Those with the recipe's own code. A run's config.toml is not trusted to name any."""
    if path.name.lower() == "config.toml":
        return []
    table, keys = read_recipe(path), (key.split(".") for key in CODE_KEYS)
    names = [name for section, key in keys for name in code_in(name_in(table, section, key))]
    return [path.parent / os.path.expanduser(file_of(each)) for each in names]


def _groups(table: Table) -> dict[str, Table]:
    groups = table.get("optimizer")
    pairs = groups.items() if isinstance(groups, dict) else ()
    return {label: group for label, group in pairs if isinstance(group, dict)}


def _arguments_of(optimizer: str) -> set[str]:
    from zoo.optim import OPTIMIZERS  # It imports the engine, which `zoo list` does without.

    kind = OPTIMIZERS.get(optimizer)
    return set(inspect.signature(kind).parameters) if kind else set()


def anchor_paths(table: Table, folder: Path) -> None:
    """Makes the paths absolute, from `folder`, so that the run can be used from anywhere."""
    for (section, key), may_be_a_name in _PATHS.items():
        values = table.get(section)
        if not isinstance(values, dict) or key not in values:
            continue
        if isinstance(values[key], list | tuple):
            values[key] = [_anchored(each, folder, may_be_a_name) for each in values[key]]
        else:
            values[key] = _anchored(values[key], folder, may_be_a_name)


def _anchored(given: object, folder: Path, may_be_a_name: bool) -> object:
    if not isinstance(given, str) or not given:
        return given
    if not may_be_a_name:
        return anchored(given, folder)
    path = os.path.abspath(folder / os.path.expanduser(given))
    return given if given == "bytes" or not os.path.exists(path) else path


def merge(base: Table, changes: Table) -> Table:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_tables else value
    return merged
