"""`zoo train`: settles the config and the run folder, and then trains or only describes."""

from dataclasses import replace
from pathlib import Path

from zoo.cli.console import print_json, print_results, print_table
from zoo.config.overrides import Overrides, check_resumable, override, read_config
from zoo.config.recipes import built_in_recipes, find_recipe
from zoo.config.schema import Config
from zoo.config.toml import format_toml
from zoo.errors import ZooError
from zoo.hardware import choose_device
from zoo.run_folder import RunFolder
from zoo.summary import describe
from zoo.train.run import prepare, run


def train_command(
    recipe: str | None,
    out: Path | None,
    overrides: Overrides,
    resume: bool,
    dry_run: bool,
    profile: bool,
    as_json: bool,
) -> None:
    if resume:
        if out is None:
            raise ZooError("--resume continues the run in --out. Pass --out with its folder.")
        folder = RunFolder(out.expanduser())
        config = _resumed_config(folder, recipe, overrides)
    elif recipe is None:
        raise ZooError(f"give a recipe: a TOML file, or one of {', '.join(built_in_recipes())}.")
    else:
        path = find_recipe(recipe)
        config = override(read_config(path), overrides)
        folder = RunFolder(out.expanduser()) if out else RunFolder.unused(path.stem)
    config = replace(config, train=replace(config.train, device=choose_device(config.train.device)))
    if not dry_run:
        print_results(run(config, folder, resume, profile), as_json)
        return
    if not resume:
        folder.check_free()
    facts = {**prepare(config, download=False)[1], "out": str(folder.path)}
    if as_json:
        print_json({**facts, "config": config.to_table()})
    else:  # The counts are comments, so the output is itself a recipe.
        print(format_toml(config.to_table()))
        print_table(describe(facts), indent="# ")


def _resumed_config(folder: RunFolder, recipe: str | None, overrides: Overrides) -> Config:
    """The run's own settings. A recipe may be named too, as in the command that began the run."""
    saved = folder.read_config()
    if recipe is not None:
        named = override(read_config(find_recipe(recipe)), overrides)
        if (named.model.name, named.data.name) != (saved.model.name, saved.data.name):
            raise ZooError(
                f"{folder.path} holds a run of {saved.model.name} on {saved.data.name}, not of "
                f"the recipe {recipe}. Leave the recipe out, or choose another --out."
            )
    config = override(saved, overrides)
    check_resumable(saved, config)
    return config
