"""`zoo train`: settles the config and the run folder, and then trains or only describes."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine import distributed
from zoo.cli.console import print_json, print_results, print_table
from zoo.config.overrides import Overrides, check_resumable, first_reading, override, resolve
from zoo.config.recipes import built_in_recipes, find_recipe
from zoo.config.schema import Config
from zoo.config.toml import format_toml
from zoo.devices import ranks
from zoo.devices.hardware import choose_devices, choose_dtype
from zoo.errors import ZooError
from zoo.files.text import printable
from zoo.models import FAMILIES
from zoo.report.summary import describe
from zoo.runs.folder import SHARE_THE_FOLDER, RunFolder
from zoo.tasks.model_builder import settle
from zoo.train.run import outline, run
from zoo.train.step_schedule import check_step

_COUNTS_OF_DATA = ("train_examples", "test_examples", "steps", "steps_per_epoch")

log = logging.getLogger(__name__)


def train_command(
    recipe: str | None,
    out: Path | None,
    overrides: Overrides,
    resume: bool,
    dry_run: bool,
    profile: bool,
    as_json: bool,
) -> None:
    folder: RunFolder | str  # Or the name of one to make, once the run's inputs are checked.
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
        folder = path.stem
        if out:
            folder = RunFolder(ranks.from_first(out.expanduser()))
            folder.check_free()
        if config.data.is_missing and not dry_run:  # Said before any model is downloaded.
            raise ZooError(f"pass --data with {config.data.kind.wanted} to train on.")
    config = _for_the_job(config, overrides)
    _check_strategy(config)
    check_step(config.train)
    wanted = config.train.device
    try:
        config = _with_train(config, device=(wanted := choose_devices(wanted)))
    except ZooError:
        if not (dry_run and config.train.devices > 1 and wanted.startswith(("cuda", "opencl"))):
            raise
        log.info("%s is not usable here, so this host's memory is taken as a device's.", wanted)
        config = _with_train(config, device="cpu")
    config = _with_train(config, dtype=choose_dtype(config.train.dtype, wanted))
    if not resume and config.model.name in FAMILIES:
        with ranks.first_ahead():
            config = settle(config)
    if dry_run:
        folder = RunFolder.unused(folder) if isinstance(folder, str) else folder
        facts = outline(config, folder.path if resume else None) | {"device": wanted}
        _print_outline(_with_train(config, device=wanted), facts, folder, as_json)
    else:
        print_results(run(config, folder, resume, profile), as_json)


def _with_train(config: Config, **changes: Any) -> Config:
    return replace(config, train=replace(config.train, **changes))


def _for_the_job(config: Config, overrides: Overrides) -> Config:
    """Under MPI there is a device for each rank, whatever the recipe or the run had."""
    if (count := distributed.get_world_size()) == 1:
        return config
    if overrides.sets("train.devices") and config.train.devices != count:
        raise ZooError(
            f"--devices is {config.train.devices}, but {count} ranks were started, and each takes "
            "one device. Leave --devices out, and start a rank for each device."
        )
    return _with_train(config, devices=count)


def _check_strategy(config: Config) -> None:
    train = config.train
    if train.strategy == "tensor" and not config.data.is_text:
        raise ZooError(
            f"--strategy tensor splits language models, not {config.model.name}. Use data or fsdp."
        )
    if train.tune and train.devices > 1:
        raise ZooError("--tune works on one device only. Leave out either it or --devices.")
    if train.strategy != "tensor" and train.batch_size < train.devices:
        log.warning(
            f"A batch of {train.batch_size} leaves {train.devices - train.batch_size:,} of "
            f"{train.devices:,} devices with no example. Raise --batch-size, and lower "
            "--accumulate to match."
        )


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


def _resumed_config(folder: RunFolder, recipe: str | None, overrides: Overrides) -> Config:
    """The run's own settings. A recipe may be named too, as in the command that began the run."""
    ranks.check_alike(os.path.isfile(folder.config), f"run in {folder.path}", SHARE_THE_FOLDER)
    saved = folder.read_config()
    if recipe is not None:
        named = first_reading(find_recipe(recipe), overrides)
        undetected = named.data.name == "detect" and saved.model.name in named.data.kind.models
        same_model = named.model.name == saved.model.name or saved.finetune.model
        if not same_model or not (named.data.name == saved.data.name or undetected):
            raise ZooError(
                f"{folder.path} holds a run of {saved.model.name} on {saved.data.name}, not of "
                f"the recipe {recipe}. Leave the recipe out, or choose another --out."
            )
    config = override(saved, overrides)
    if config.train.dtype == "auto":  # It was resolved when the run began.
        config = _with_train(config, dtype=saved.train.dtype)
    check_resumable(saved, config)
    return config
