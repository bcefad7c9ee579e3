"""A run from start to end: checks its inputs, trains, and leaves a complete folder."""

import logging
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

from zoo import checkpoint
from zoo.atomic import write_atomically
from zoo.config.schema import Config
from zoo.errors import NotFiniteError, ZooError
from zoo.quantize.models import count_weights
from zoo.report.page import render_report
from zoo.run_folder import RunFolder
from zoo.tasks import make_task
from zoo.tasks.task import Survey
from zoo.train.pretrained import changing_weights, frozen_weights
from zoo.train.signals import StopRequest
from zoo.train.timetable import Timetable
from zoo.train.trainer import Trainer

log = logging.getLogger(__name__)


class StoppedError(ZooError):
    """The run was asked to stop, and has saved a checkpoint."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + number


def prepare(
    config: Config, download: bool = True, home: Path | None = None
) -> tuple[Trainer, dict[str, Any]]:
    """A trainer and the facts of its run. It meets any fault of the recipe or the data here."""
    task = make_task(config, home)
    if config.data.is_missing and not (download or config.data.is_text):
        survey = Survey("none yet: pass --data", 0, 0, config.train.examples_per_step)
    else:
        survey = task.survey(download)
    timetable = Timetable.of(config.train, survey.epoch_size or survey.train_examples)
    trainer = Trainer(config, task, timetable, survey.digest)
    return trainer, {
        "source": survey.source,
        "train_examples": survey.train_examples,
        "test_examples": survey.test_examples,
        "parameters": count_weights(trainer.model),
        "steps": timetable.steps,
        "steps_per_epoch": timetable.steps_per_epoch,
        "examples_per_step": config.train.examples_per_step,
        "device": config.train.device,
        "dtype": config.train.dtype,
        **survey.details,
    }


def run(
    config: Config, folder: RunFolder, resume: bool = False, profile: bool = False
) -> dict[str, Any]:
    """Trains into the folder, and returns the results. Bad input leaves the folder untouched."""
    began = time.perf_counter()
    if not resume:
        folder.check_free()
    trainer, facts = prepare(config, home=folder.path if resume else None)
    with folder.locked(), StopRequest() as stop:
        if not resume:
            folder.check_free()  # Another run may have come and gone while the data loaded.
        trainer.start(folder)
        _write_beginning(trainer, folder)
        log.info(
            f"Training {config.model.name} ({facts['parameters']:,} parameters) on "
            f"{config.train.device} in {config.train.dtype} for {facts['steps']:,} steps, "
            f"into {folder.path}"
        )
        try:
            _fit(trainer, folder, stop, profile)
        except MemoryError:
            if not resume and trainer.step == 0:  # Free the folder for a try with a smaller batch.
                for file in folder.files:
                    file.unlink(missing_ok=True)
            raise
        checkpoint.save(folder.model, changing_weights(trainer.model, config), step=trainer.step)
        _write_report(trainer, folder, "")
    total = time.perf_counter() - began
    results = {**trainer.results(), "total_seconds": total, "out": str(folder.path)}
    sample = trainer.evaluation.sample if trainer.evaluation else ""
    return {**results, "sample": sample} if sample else results


def _write_beginning(trainer: Trainer, folder: RunFolder) -> None:
    """In this order, so that a run which is killed in between can still be resumed."""
    folder.write_config(trainer.config)
    folder.rewind(trainer.step)
    frozen = frozen_weights(trainer.model, trainer.config)
    if frozen and not folder.base.exists():
        checkpoint.save(folder.base, frozen)
    if trainer.step == 0:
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
    if stop.signal is not None and trainer.evaluation is None:
        status = f"stopped by {signal.Signals(stop.signal).name} at step {trainer.step}"
        _write_report(trainer, folder, f"This run was {status} of {trainer.timetable.steps}.")
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        command = join(["zoo", "train", "--resume", "--out", str(folder.path)])
        message = f"{status}, and saved a checkpoint. Continue with:\n  {command}"
        raise StoppedError(message, stop.signal)


def _write_report(trainer: Trainer, folder: RunFolder, warning: str) -> None:
    sections = trainer.evaluation.sections if trainer.evaluation else {}
    page = render_report(
        trainer.config, trainer.results(), folder.read_metrics(), sections, warning
    )
    write_atomically(folder.report, page.encode())
