"""`zoo train`: settles the config and the run folder, and then trains or only describes."""

from dataclasses import replace
from pathlib import Path

from zoo.cli.console import print_json, print_results, print_table
from zoo.config.overrides import Overrides, check_resumable, override, resolve
from zoo.config.recipes import built_in_recipes, find_recipe
from zoo.config.schema import Config
from zoo.config.toml import format_toml
from zoo.errors import ZooError
from zoo.hardware import choose_device
from zoo.models import HUB_MODELS
from zoo.run_folder import RunFolder
from zoo.summary import describe
from zoo.tasks.blueprint import settle
from zoo.text import printable
from zoo.train.run import prepare, run

_COUNTS_OF_DATA = ("train_examples", "test_examples", "steps", "steps_per_epoch")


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
        config = resolve(path, overrides)
        folder = RunFolder(out.expanduser()) if out else RunFolder.unused(path.stem)
        folder.check_free()
        if config.data.is_missing and not dry_run:  # Said before any model is downloaded.
            raise ZooError(f"pass --data with {config.data.kind.wanted} to train on.")
        if config.model.name in HUB_MODELS:
            config = settle(config)
    config = replace(config, train=replace(config.train, device=choose_device(config.train.device)))
    if not dry_run:
        print_results(run(config, folder, resume, profile), as_json)
        return
    _, facts = prepare(config, download=False, home=folder.path if resume else None)
    if config.data.is_missing:
        facts = {name: fact for name, fact in facts.items() if name not in _COUNTS_OF_DATA}
    facts["out"] = str(folder.path)
    if as_json:
        print_json({**facts, "config": config.to_table()})
    else:  # The counts are comments, so the output is itself a recipe.
        print(format_toml(config.to_table()))
        example = facts.pop("example", "")
        print_table(describe(facts), indent="# ")
        if example:
            print("#\n# An example, with the tokens that are trained on between ⟦ and ⟧:")
            print("\n".join(f"#   {line}" for line in printable(example).split("\n")))


def _resumed_config(folder: RunFolder, recipe: str | None, overrides: Overrides) -> Config:
    """The run's own settings. A recipe may be named too, as in the command that began the run."""
    saved = folder.read_config()
    if recipe is not None:
        named = resolve(find_recipe(recipe), overrides)
        undetected = named.data.is_missing and named.data.kind.models == ("Bert",)
        same_model = named.model.name == saved.model.name or saved.finetune.model
        if not same_model or not (named.data.name == saved.data.name or undetected):
            raise ZooError(
                f"{folder.path} holds a run of {saved.model.name} on {saved.data.name}, not of "
                f"the recipe {recipe}. Leave the recipe out, or choose another --out."
            )
    config = override(saved, overrides)
    check_resumable(saved, config)
    return config
