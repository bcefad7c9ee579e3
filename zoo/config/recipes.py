"""Finds recipes, the TOML files in configs/ or a user's own, and reads them as plain tables."""

import os
from pathlib import Path

from zoo.config.toml import Table, read_toml
from zoo.errors import ZooError, suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout keeps it beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.toml"))}


def find_recipe(name: str) -> Path:
    """The file of a built-in recipe, or else the file at that path."""
    recipes = built_in_recipes()
    if name in recipes:
        return recipes[name]
    if os.path.isfile(name):
        return Path(name)
    raise ZooError(f"{name!r} is neither a recipe nor a TOML file. {suggest(name, recipes)}")


def read_recipe(path: Path) -> Table:
    """The file's table, laid over the built-in recipe that its `base` names."""
    table = read_toml(path)
    data = table.get("data")
    if isinstance(data, dict) and isinstance(data.get("path"), str) and data["path"]:
        data["path"] = str(path.parent / os.path.expanduser(data["path"]))
    if "base" not in table:
        return table
    base, recipes = str(table.pop("base")), built_in_recipes()
    if base not in recipes:
        raise ZooError(f"{path}: base must be a built-in recipe. {suggest(base, recipes)}")
    return merge(read_recipe(recipes[base]), table)


def merge(base: Table, changes: Table) -> Table:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_tables else value
    return merged
