"""`zoo train`: trains, or only describes the run."""

from pathlib import Path
from typing import Any

from zoo.cli.console import print_json, print_results, print_table
from zoo.config.overrides import Overrides
from zoo.config.schema import Config
from zoo.config.toml import format_toml
from zoo.files.text import printable
from zoo.report.summary import describe
from zoo.runs.folder import RunFolder
from zoo.train.launch import plan, with_train
from zoo.train.run import outline, run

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
    launch = plan(recipe, out, overrides, resume, dry_run)
    config, folder = launch.config, launch.folder
    if dry_run:
        folder = RunFolder.unused(folder) if isinstance(folder, str) else folder
        facts = outline(config, folder.path if resume else None) | {"device": launch.device}
        _print_outline(with_train(config, device=launch.device), facts, folder, as_json)
    else:
        print_results(run(config, folder, resume, profile)[1], as_json)


def _print_outline(config: Config, facts: dict[str, Any], folder: RunFolder, as_json: bool) -> None:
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
