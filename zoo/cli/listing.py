"""`zoo list`."""

from zoo.base.aliases import ALIASES
from zoo.cli.console import print_json, print_table
from zoo.config.recipes import built_in_recipes, read_recipe


def list_command(as_json: bool) -> None:
    recipes = {name: read_recipe(path)["description"] for name, path in built_in_recipes().items()}
    if as_json:
        print_json({"recipes": recipes, "aliases": ALIASES})
    else:
        print("Recipes, for `zoo train RECIPE`:")
        print_table(recipes, indent="  ")
        print("\nModel aliases, for wherever a command takes MODEL:")
        print_table(ALIASES, indent="  ")
