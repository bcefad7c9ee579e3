"""A run from start to end: checks its inputs, trains, and leaves a complete folder."""

import logging
import os
import shlex
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from engine import distributed
from zoo.config.schema import Config, Precision
from zoo.devices import ranks
from zoo.devices.hardware import choose_dtype, choose_placement, job_placement
from zoo.devices.placement import Placement
from zoo.errors import NotFiniteError, SharedError
from zoo.files.atomic import write_atomically
from zoo.quantize.models import count_weights
from zoo.report.page import render_report
from zoo.report.summary import describe
from zoo.runs import checkpoint
from zoo.runs.folder import RunFolder
from zoo.tasks import make_task
from zoo.tasks.task import DatasetInfo
from zoo.train.memory import check_room, memory_needed
from zoo.train.pretrained import changing_weights, frozen_weights
from zoo.train.signals import StopRequest
from zoo.train.step_schedule import StepSchedule, check_step
from zoo.train.traffic import bytes_sent
from zoo.train.trainer import Trainer

_NOT_OF_DATA = (
    *("parameters", "steps", "steps_per_epoch", "examples_per_step", "example"),
    *("device", "devices", "strategy", "dtype"),
)

log = logging.getLogger(__name__)


class StoppedError(SharedError):
    """The run was asked to stop, and has saved a checkpoint."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + number


def prepare(config: Config, home: Path | None = None) -> tuple[Trainer, dict[str, Any]]:
    """A trainer and the facts of its run. It meets any fault of the recipe or the data here."""
    train = config.train
    if distributed.get_world_size() > 1:
        placement = job_placement(train.device, train.strategy)
    else:
        placement = choose_placement(train.device, train.devices, train.strategy)
    return _prepare(config, home, placement, download=True)


def outline(config: Config, home: Path | None = None) -> dict[str, Any]:
    """The facts of a run and what it needs. It takes one device, and downloads no data."""
    trainer, facts = _prepare(config, home, choose_placement(config.train.device, 1), False)
    model, config = trainer.model, trainer.config
    facts["trained_parameters"] = sum(p.numel() for p in model.parameters() if p.requires_grad)
    facts |= {f"memory_{use}": size for use, size in memory_needed(model, config).items()}
    if config.train.devices > 1:
        facts["sent_bytes_per_step"] = bytes_sent(model, config, trainer.groups.needed_whole())
    return facts


def _prepare(
    config: Config, home: Path | None, placement: Placement, download: bool
) -> tuple[Trainer, dict[str, Any]]:
    dtype = cast(Precision, choose_dtype(config.train.dtype, placement.device))
    config = replace(config, train=replace(config.train, dtype=dtype))
    task = make_task(config, home, placement)
    if config.data.is_text:  # Before the data is read. A dry run is only warned.
        check_room(memory_needed(task.build_model(), config), config, placement, refuse=download)
    if config.data.is_missing and not download:
        dataset_info = DatasetInfo("none yet: pass --data", 0, 0, config.train.examples_per_step)
    else:
        with ranks.first_ahead():
            dataset_info = task.dataset_info(download)
    counts = dataset_info.train_examples, dataset_info.test_examples, dataset_info.digest
    ranks.check_alike(counts, "data", "Give every host the same files, at the same path.")
    check_step(config.train, dataset_info.train_examples or dataset_info.epoch_size)
    schedule = StepSchedule.of(config.train, dataset_info.epoch_size or dataset_info.train_examples)
    trainer = Trainer(config, task, schedule, placement, dataset_info)
    return trainer, {
        "source": dataset_info.source,
        "train_examples": dataset_info.train_examples,
        "test_examples": dataset_info.test_examples,
        "parameters": count_weights(trainer.model),
        "steps": schedule.steps,
        "steps_per_epoch": schedule.steps_per_epoch,
        "examples_per_step": config.train.examples_per_step,
        "device": config.train.device,
        **config.train.spread,
        "dtype": config.train.dtype,
        **dataset_info.details,
    }


def run(
    config: Config, out: RunFolder | str, resume: bool = False, profile: bool = False
) -> dict[str, Any]:
    """Trains into a folder, or into a new one of that name in runs/, and returns the results.

    Bad input leaves no trace there.
    """
    began = time.perf_counter()
    trainer, facts = prepare(config, out.path if resume and isinstance(out, RunFolder) else None)
    config, folder = trainer.config, RunFolder.create(out) if isinstance(out, str) else out
    with folder.locked(), StopRequest() as stop:
        if not resume:
            folder.check_free()  # Another run may have come and gone while the data loaded.
        trainer.start(folder if resume else None)
        folder.check_replaceable()
        _write_beginning(trainer, folder)
        log.info(
            f"Training {config.model.name} ({facts['parameters']:,} parameters) on "
            f"{trainer.placement.title} in {config.train.dtype} for {facts['steps']:,} steps, "
            f"into {folder.path}"
        )
        _say_what_was_taken(facts)
        try:
            _fit(trainer, folder, stop, profile)
        except MemoryError:
            if not resume and trainer.step == 0:  # Free the folder for a try with a smaller batch.
                folder.remove_files()
            raise
        checkpoint.save(folder.model, changing_weights(trainer.model, config), step=trainer.step)
        _write_report(trainer, folder, "")
    total = time.perf_counter() - began
    results = {**trainer.results(), "total_seconds": total, "out": str(folder.path)}
    sample = trainer.evaluation.sample if trainer.evaluation else ""
    return {**results, "sample": sample} if sample else results


def _say_what_was_taken(facts: dict[str, Any]) -> None:
    """So that a wrong column, class or split shows before the time is spent."""
    rows = describe({name: fact for name, fact in facts.items() if name not in _NOT_OF_DATA})
    width = max(map(len, rows))
    log.info("\n".join(f"  {label:<{width}}  {text}" for label, text in rows.items()))


def _write_beginning(trainer: Trainer, folder: RunFolder) -> None:
    """In this order, so that a run which is killed in between can still be resumed."""
    folder.write_config(trainer.config)
    folder.rewind(trainer.step)
    frozen = frozen_weights(trainer.model, trainer.config)
    if frozen and not ranks.from_first(folder.base.exists()):
        checkpoint.save(folder.base, frozen)
    if trainer.step == 0 and ranks.is_first():
        trainer.task.describe(folder.path)


def _fit(trainer: Trainer, folder: RunFolder, stop: StopRequest, profile: bool) -> None:
    """Raises, with a report of the steps so far, unless the run reaches its end."""
    try:
        trainer.fit(folder, stop, profile)
    except NotFiniteError as error:
        kept = f"The checkpoint of step {trainer.saved_step} is kept."
        status = f"training diverged at step {trainer.step}: {error}"
        _write_report(trainer, folder, f"This run's {status}")
        raise NotFiniteError(
            f"{status} {kept if trainer.saved_step else 'No checkpoint had been saved.'} "
            "Try a new run with a lower --lr."
        ) from error
    if stop.agreed is not None and trainer.evaluation is None:
        status = f"stopped by {signal.Signals(stop.agreed).name} at step {trainer.step}"
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        count = distributed.get_world_size()
        launcher = ["mpirun", "-n", str(count)] if count > 1 else []
        command = join([*launcher, "zoo", "train", "--resume", "--out", str(folder.path)])
        steps = trainer.schedule.steps
        _write_report(trainer, folder, f"This run was {status} of {steps}. Continue: {command}")
        message = f"{status}, and saved a checkpoint. Continue with:\n  {command}"
        raise StoppedError(message, stop.agreed)


@ranks.on_first
def _write_report(trainer: Trainer, folder: RunFolder, warning: str) -> None:
    sections = trainer.evaluation.sections if trainer.evaluation else {}
    page = render_report(
        trainer.config, trainer.results(), folder.read_metrics(), sections, warning
    )
    write_atomically(folder.report, page.encode())
