"""Finds recipes: the TOML files in configs/, or a user's own."""

import os
from pathlib import Path

from zoo.errors import ZooError, suggest

_PACKAGE = Path(__file__).parent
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
