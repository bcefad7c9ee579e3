"""Reads a recipe as a plain table, and lays one table over another."""

import os
from pathlib import Path

from zoo.config.toml import Table, read_toml
from zoo.errors import ZooError, suggest
from zoo.recipes import built_in_recipes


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
