"""Settles a run's config and folder, from a recipe or a saved run, and what the user adds."""

import logging
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import engine
from engine import distributed
from zoo.base.errors import ZooError
from zoo.config.code import is_code, not_named
from zoo.config.overrides import (
    Overrides,
    check_resumable,
    first_reading,
    override,
    resolve,
    task_class,
)
from zoo.config.recipes import built_in_recipes, find_recipe
from zoo.config.schema import Choice, Config
from zoo.config.sections import TrainConfig
from zoo.config.step_schedule import check_step
from zoo.devices import ranks
from zoo.devices.hardware import TRAINING_DTYPES, choose_devices, choose_dtype
from zoo.runs.folder import SHARE_THE_FOLDER, RunFolder
from zoo.tasks.model_builder import settle, with_sound_packing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    config: Config
    folder: RunFolder | str  # Or the name of one to make, once the run's inputs are checked.
    device: str  # As it was asked for. The config of a dry run has a dry device.


def plan(
    recipe: str | None, out: Path | None, overrides: Overrides, resume: bool, dry_run: bool = False
) -> Launch:
    """`recipe` is a built-in one, a TOML file, or a task's class as FILE.py:CLASS."""
    path = None
    if is_code(recipe):
        overrides = replace(overrides, flags={**overrides.flags, "task.name": recipe})
    elif recipe is not None:
        path = find_recipe(recipe)
    folder: RunFolder | str
    if resume:
        if out is None:
            raise ZooError("--resume continues the run in --out. Pass --out with its folder.")
        folder = RunFolder(out.expanduser(), overrides.named_code(path))
        config = _resumed_config(folder, path, overrides)
    else:
        config = _new_config(path, overrides, dry_run)
        folder = path.stem if path else config.title.lower()
        if out:
            folder = RunFolder(ranks.from_first(out.expanduser()))
            folder.check_free()
    config = _for_the_job(config, overrides)
    if resume and not overrides.sets("train.tensor_parallel"):
        config = _with_rows_that_fit(config)
    if not (resume or overrides.sets("train.batch_size") or overrides.sets("train.accumulate")):
        config = _with_no_idle_device(config)
    config, device = _on_devices(config, dry_run)
    if overrides.sets("train.expert_parallel"):
        _check_experts(config.train)
    if not resume and task_class(config).kinds:
        with ranks.first_ahead():
            config = settle(config)
        _check_splitting(config)
    return Launch(config, folder, device)


def with_train(config: Config, **changes: Any) -> Config:
    return replace(config, train=replace(config.train, **changes))


def _new_config(path: Path | None, overrides: Overrides, dry_run: bool) -> Config:
    if path is None and not overrides.sets("task.name"):
        raise ZooError(f"give a recipe: a TOML file, or one of {', '.join(built_in_recipes())}.")
    with ranks.first_ahead():
        config = resolve(path, overrides)
    if config.data.is_missing and not dry_run:  # Said before any model is downloaded.
        raise ZooError(f"pass --data with {config.data.WANTED} to train on.")
    return config


def _resumed_config(folder: RunFolder, recipe: Path | None, overrides: Overrides) -> Config:
    """The run's own settings. A recipe may be named too, as in the command that began the run."""
    ranks.check_alike(os.path.isfile(folder.config), f"run in {folder.path}", SHARE_THE_FOLDER)
    saved = folder.read_config()
    if recipe and not _may_have_begun(first_reading(recipe, overrides), saved):
        raise ZooError(
            f"{folder.path} holds a run of {saved.title} on {saved.data.name or saved.task.name}, "
            f"not of the recipe {recipe.stem}. Leave the recipe out, or choose another --out."
        )
    if not overrides.sets("task.name"):  # If it names another, that is the thing to say.
        task_class(saved)
    if is_code(saved.model.name) and saved.model.definition is None:
        raise not_named(saved.model.name)
    config = override(saved, overrides)
    if config.train.dtype == "auto":  # It was resolved when the run began.
        config = with_train(config, dtype=saved.train.dtype)
    if config.finetune.packing != saved.finetune.packing:
        config = replace(config, finetune=with_sound_packing(config.finetune))
    check_resumable(saved, config)
    return config


def _may_have_begun(recipe: Config, saved: Config) -> bool:
    if not (recipe.model.name == saved.model.name or saved.finetune.model):
        return False
    if issubclass(task := task_class(recipe), Choice):
        return saved.model.kind in task.kinds
    return (recipe.task.name, recipe.data.name) == (saved.task.name, saved.data.name)


def _for_the_job(config: Config, overrides: Overrides) -> Config:
    """Under a launcher there is a device for each rank, whatever the recipe or the run had."""
    if (count := distributed.get_world_size()) == 1:
        return config
    if overrides.sets("train.devices") and config.train.devices != count:
        raise ZooError(
            f"--devices is {config.train.devices}, but {count} ranks were started, and each takes "
            "one device. Leave --devices out, and start a rank for each device."
        )
    return with_train(config, devices=count)


def _with_rows_that_fit(config: Config) -> Config:
    """A run may be resumed on a number of devices that its own settings do not suit."""
    train = config.train
    width = 1 if train.strategy == "tensor" else math.gcd(train.tensor_parallel, train.devices)
    if width == train.tensor_parallel:
        return config
    log.info(f"On {train.devices:,} devices, --tensor-parallel becomes {width}.")
    return with_train(config, tensor_parallel=width)


def _with_no_idle_device(config: Config) -> Config:
    """Some of the batches that the recipe accumulates are taken at once. A step stays the same."""
    train = config.train
    needed = -(-train.devices // (train.batch_size * train.width))
    fitting = (n for n in range(needed, train.accumulate) if not train.accumulate % n)
    factor = next(fitting, train.accumulate)
    if factor == 1 or not task_class(config).may_join_batches:
        return config
    size, count = train.batch_size * factor, train.accumulate // factor
    log.info(f"On {train.devices:,} devices, a step is --batch-size {size} --accumulate {count}.")
    return with_train(config, batch_size=size, accumulate=count)


def _on_devices(config: Config, dry_run: bool) -> tuple[Config, str]:
    _check_strategy(config)
    check_step(config.train)
    wanted, is_absent = config.train.device, False
    try:
        wanted = choose_devices(wanted)
    except ZooError:
        if not (is_absent := dry_run and wanted.startswith(("cuda", "opencl", "vulkan"))):
            raise
    device = distributed.dry_devices(wanted.partition(",")[0])[0] if dry_run else wanted
    if is_absent:
        stand_in = engine.device_info(device)["name"]
        log.info(f"{wanted} is not usable here, so the plan is for an {stand_in}.")
    dtype = choose_dtype(config.train.dtype, device, TRAINING_DTYPES)
    return with_train(config, device=device, dtype=dtype), wanted


def _check_experts(train: TrainConfig) -> None:
    if train.expert_parallel and train.strategy != "tensor" and train.tensor_parallel == 1:
        raise ZooError(
            "--expert-parallel shares the experts out among the devices that split a layer. "
            "Pass it with --tensor-parallel or --strategy tensor."
        )


def _check_splitting(config: Config) -> None:
    """Where a task takes several kinds of model, a new run's is known only once it is settled."""
    train = config.train
    may_split = "decoder" in task_class(config).kinds and config.model.kind in ("", "decoder")
    flag = "--strategy tensor" if train.strategy == "tensor" else "--tensor-parallel"
    if (train.strategy == "tensor" or train.width > 1) and not may_split:
        raise ZooError(
            f"{flag} splits language models, not {config.title}. Use data or fsdp alone."
        )


def _check_strategy(config: Config) -> None:
    train, width = config.train, config.train.width
    _check_splitting(config)
    if train.tensor_parallel not in (1, width):
        raise ZooError(
            f"--strategy tensor splits each layer over all {train.devices:,} devices. With "
            f"--tensor-parallel {train.tensor_parallel}, pass --strategy fsdp or data."
        )
    if train.devices % width:
        raise ZooError(
            f"--tensor-parallel is {width}, which does not divide the {train.devices:,} devices. "
            f"Pass --devices with a multiple of {width}, or start as many ranks."
        )
    if train.tune and train.devices > 1:
        raise ZooError("--tune works on one device only. Leave out either it or --devices.")
    if (spare := train.devices - train.batch_size * width) > 0:
        log.warning(
            f"A batch of {train.batch_size} leaves {spare:,} of {train.devices:,} devices with no "
            "example. Raise --batch-size, and lower --accumulate to match."
        )
