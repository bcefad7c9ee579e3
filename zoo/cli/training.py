"""`zoo train`: trains, or only describes the run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from engine import distributed
from zoo import hub
from zoo.base.logs import printable
from zoo.cli.console import print_json, print_results, print_table
from zoo.cli.streams import prints_aside
from zoo.config.overrides import Overrides
from zoo.config.schema import Config
from zoo.config.toml import format_toml
from zoo.report.summary import describe
from zoo.runs.folder import RunFolder
from zoo.train.job import as_one_job, goes_on_after_restart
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
    if dry_run:
        with hub.leaving_weights():
            _dry_run(recipe, out, overrides, resume, as_json)
        return
    with as_one_job():
        resume = resume or goes_on_after_restart(out)
        with prints_aside(as_json):
            launch = plan(recipe, out, overrides, resume)
            results = run(launch.config, launch.folder, resume, profile)[1]
        print_results(results, as_json)


def _dry_run(
    recipe: str | None, out: Path | None, overrides: Overrides, resume: bool, as_json: bool
) -> None:
    """Under a launcher the first rank does it alone, for as many devices as there are ranks."""
    rank, ranks = distributed.stay_alone()
    if rank:
        return
    if ranks > 1 and not overrides.sets("train.devices"):
        overrides = replace(overrides, flags={**overrides.flags, "train.devices": ranks})
    with prints_aside(as_json):
        launch = plan(recipe, out, overrides, resume, dry_run=True)
        home = launch.folder.path if resume and isinstance(launch.folder, RunFolder) else None
        facts = outline(launch.config, home) | {"device": launch.device}
    folder = RunFolder.unused(launch.folder) if isinstance(launch.folder, str) else launch.folder
    _print_outline(with_train(launch.config, device=launch.device), facts, folder, as_json)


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
