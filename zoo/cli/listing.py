"""`zoo list`."""

from zoo.cli.console import print_json, print_table
from zoo.config.recipes import built_in_recipes, read_recipe


def list_command(as_json: bool) -> None:
    recipes = {name: read_recipe(path)["description"] for name, path in built_in_recipes().items()}
    if as_json:
        print_json({"recipes": recipes})
    else:
        print("Recipes, for `zoo train RECIPE`:")
        print_table(recipes, indent="  ")
