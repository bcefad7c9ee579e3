"""A run from start to end: checks its inputs, trains, and leaves a complete folder."""

import logging
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from engine import distributed, nn
from zoo.base.errors import NotFiniteError, SharedError, ZooError
from zoo.config.code import is_code
from zoo.config.schema import Config
from zoo.config.step_schedule import StepSchedule, check_step
from zoo.devices import ranks
from zoo.devices.hardware import TRAINING_DTYPES, choose_dtype, choose_placement, job_placement
from zoo.devices.placement import Placement
from zoo.loading.frozen import note_frozen
from zoo.quantize.models import count_weights
from zoo.report.summary import describe
from zoo.runs import checkpoint
from zoo.runs.folder import RunFolder
from zoo.tasks import make_task
from zoo.tasks.task import DatasetInfo, Task
from zoo.train.groups import OptimizerGroups
from zoo.train.launch import with_train
from zoo.train.loop import Loop, placed_model
from zoo.train.memory import lack_of_room, state_memory
from zoo.train.pretrained import changing_weights, keep_base
from zoo.train.reporter import Reporter
from zoo.train.signals import StopRequest

_NOT_OF_DATA = (
    *("parameters", "steps", "steps_per_epoch", "examples_per_step", "example"),
    *("device", "devices", "strategy", "tensor_parallel", "link", "dtype"),
)

SHARE_FOR_THE_BEST = "To end with the best weights, put the run folder on a shared file system."

log = logging.getLogger(__name__)


class StoppedError(SharedError):
    """The run was asked to stop, and has saved a checkpoint."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + number


def prepare(
    config: Config, home: Path | None = None, task: Task | None = None
) -> tuple[Loop, dict[str, Any]]:
    """A loop and the facts of its run. It meets any fault of the recipe or the data here."""
    train = config.train
    if distributed.get_world_size() > 1:
        placement = job_placement(train.device, train.strategy)
    else:
        placement = choose_placement(train.device, train.devices, train.strategy)
    return _prepare(config, home, placement, download=True, task=task)


def outline(config: Config, home: Path | None = None) -> dict[str, Any]:
    """The facts of a run, and what its plan needs. It takes no device, and downloads no data."""
    train = config.train
    device = distributed.dry_devices(train.device.partition(",")[0])[0]
    is_own = is_code(config.task.name) and not config.finetune.model
    if is_own and train.devices == 1 and Placement(device).title == "cpu:0":
        device = "cpu"  # The task's own tensors are there, and planning computes nothing.
    placement = choose_placement(device, train.devices, train.strategy)
    loop, facts = _prepare(with_train(config, device=device), home, placement, download=False)
    model, needs = loop.model, loop.needs()
    memory = state_memory(model, loop.groups, loop.task.frozen)
    memory |= {"gradients": needs.gradients} if needs.gradients else {}
    memory["activations"] = needs.activations
    if problem := lack_of_room(memory, loop.config, loop.placement):
        log.warning("It would not fit: %s", problem)
    return {
        **facts,
        "trained_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
        **{f"memory_{use}": size for use, size in memory.items()},
        "memory_total": sum(memory.values()),
        "recomputes": needs.recomputes,
        **({"sent_bytes_per_step": needs.sent} if train.devices > 1 else {}),
    }


def _least_memory(task: Task) -> dict[str, int]:
    """It gives no model, which an error would keep alive for the next plan to initialize."""
    model, train = placed_model(task), task.config.train
    schedule = StepSchedule.of(train, train.examples_per_step)
    return state_memory(model, OptimizerGroups(model, task.config, schedule))


def _prepare(
    config: Config,
    home: Path | None,
    placement: Placement,
    download: bool,
    task: Task | None = None,
) -> tuple[Loop, dict[str, Any]]:
    placement = placement.in_rows(config.train.tensor_parallel)
    config = with_train(
        config, dtype=choose_dtype(config.train.dtype, placement.device, TRAINING_DTYPES)
    )
    task = task.attach(config, home, placement) if task else make_task(config, home, placement)
    is_vetted = download and config.model.kind == "decoder"  # Before the data is read.
    if is_vetted and (problem := lack_of_room(_least_memory(task), config, placement)):
        raise ZooError(problem)
    if config.data.is_missing and not download:
        dataset_info = DatasetInfo("none yet: pass --data", 0, 0, config.train.examples_per_step)
    else:
        with ranks.first_ahead():
            dataset_info = task.dataset_info(download)
    counts = dataset_info.train_examples, dataset_info.test_examples, dataset_info.digest
    ranks.check_alike(counts, "data", "Give every host the same files, at the same path.")
    if config.train.keeps_best and download and not dataset_info.test_examples:
        raise ZooError(
            "--keep-best and --patience go by the validation, and no data is held out. "
            "Pass --validation with some."
        )
    check_step(config.train, dataset_info.train_examples or dataset_info.epoch_size)
    schedule = StepSchedule.of(config.train, dataset_info.epoch_size or dataset_info.train_examples)
    loop = Loop(config, task, schedule, placement, dataset_info)
    return loop, {
        "source": dataset_info.source,
        "train_examples": dataset_info.train_examples,
        "test_examples": dataset_info.test_examples,
        "parameters": count_weights(loop.model),
        "steps": schedule.steps,
        "steps_per_epoch": schedule.steps_per_epoch,
        "examples_per_step": config.train.examples_per_step,
        "device": config.train.device,
        **config.train.spread,
        **loop.link,
        "dtype": config.train.dtype,
        **dataset_info.details,
    }


def run(
    config: Config,
    out: RunFolder | str,
    resume: bool = False,
    profile: bool = False,
    task: Task | None = None,
) -> tuple[nn.Module, dict[str, Any]]:
    """Trains into a folder, or a new one of that name in runs/. Returns the model and the results.

    Bad input leaves no trace there. With no `task`, it makes the config's.
    """
    began = time.perf_counter()
    home = out.path if resume and isinstance(out, RunFolder) else None
    loop, facts = prepare(config, home, task)
    with Reporter(loop, facts) as reporter:
        folder = RunFolder.create(out) if isinstance(out, str) else out
        with folder.locked(), StopRequest() as stop:
            _begin(loop, facts, folder, resume)
            try:
                _fit(loop, folder, stop, reporter, profile)
            except MemoryError:
                if not resume and loop.step == 0:  # Free the folder for a try with a smaller batch.
                    folder.remove_files()
                raise
    total = time.perf_counter() - began
    results = {**loop.results(), "total_seconds": total, "out": str(folder.path)}
    sample = loop.validation.latest.sample if loop.validation.latest else ""
    return loop.model.eval(), {**results, "sample": sample} if sample else results


def _begin(loop: Loop, facts: dict[str, Any], folder: RunFolder, resume: bool) -> None:
    config = loop.config
    if not resume:
        folder.check_free()  # Another run may have come and gone while the data loaded.
    loop.start(folder if resume else None)
    folder.check_replaceable()
    _write_beginning(loop, folder)
    if config.train.keeps_best:  # At the end, every rank reads the best weights.
        distributed.barrier()
        ranks.check_alike(folder.config.exists(), f"run in {folder.path}", SHARE_FOR_THE_BEST)
    log.info(
        f"Training {config.title} ({facts['parameters']:,} parameters) on "
        f"{loop.placement.title} in {config.train.dtype} for {facts['steps']:,} steps, "
        f"into {folder.path}" + (f". Link: {loop.link['link']}" if loop.link else "")
    )
    _say_what_was_taken(facts)


def _say_what_was_taken(facts: dict[str, Any]) -> None:
    """So that a wrong column, class or split shows before the time is spent."""
    rows = describe({name: fact for name, fact in facts.items() if name not in _NOT_OF_DATA})
    width = max(map(len, rows))
    log.info("\n".join(f"  {label:<{width}}  {text}" for label, text in rows.items()))


def _write_beginning(loop: Loop, folder: RunFolder) -> None:
    """In this order, so that a run which is killed in between can still be resumed."""
    folder.write_config(loop.config)
    folder.rewind(loop.step)
    if loop.config.finetune.lora_rank and not ranks.from_first(folder.has_base()):
        keep_base(loop.model, loop.config, folder)
    if loop.step == 0 and ranks.is_first():
        note_frozen(loop.frozen_checksums, folder.path)
        loop.task.describe(folder.path)


def _fit(
    loop: Loop, folder: RunFolder, stop: StopRequest, reporter: Reporter, profile: bool
) -> None:
    """Raises unless the run reaches its end. The reporter learns how it has ended."""
    reporter.report(folder, "running")
    try:
        loop.fit(folder, stop, partial(reporter.report, folder, "running", ""), profile)
        if loop.is_over:
            chosen = loop.validation.finish(loop.step, folder)
            weights = changing_weights(loop.model, loop.config)
            checkpoint.save(folder.model, weights, step=loop.step, chosen_step=chosen)
    except NotFiniteError as error:
        status = f"training diverged at step {loop.step}: {error}"
        reporter.report(folder, "diverged", f"This run's {status}")
        kept = _what_is_kept(loop, folder)
        raise NotFiniteError(f"{status} {kept} Try a new run with a lower --lr.") from error
    except Exception as error:
        with suppress(Exception):  # The disk may be full, and the first error is the one to give.
            reporter.report(folder, "failed", f"This run failed after step {loop.step}: {error}")
        if loop.step == 0 and isinstance(error, ZooError):
            command = _resuming_command(loop.config, folder)
            log.info(f"No step was taken. Begin again with: {command}")
        raise
    if stop.agreed is None or loop.is_over:
        reporter.report(folder, "finished")
        return
    status = f"stopped by {signal.Signals(stop.agreed).name} at step {loop.step}"
    command, steps = _resuming_command(loop.config, folder), loop.schedule.steps
    reporter.report(folder, "stopped", f"This run was {status} of {steps}. Continue: {command}")
    message = f"{status}, and saved a checkpoint. Continue with:\n  {command}"
    raise StoppedError(message, stop.agreed)


def _what_is_kept(loop: Loop, folder: RunFolder) -> str:
    kept = f"The checkpoint of step {loop.saved_step} is kept."
    kept = kept if loop.saved_step else "No checkpoint had been saved."
    if best := loop.validation.best:
        return f"{kept} The weights that validated best, of step {best.step}, are in {folder.best}."
    return kept


def _resuming_command(config: Config, folder: RunFolder) -> str:
    if config.code.given:
        return "the same program, with fit(resume=True)"
    return folder.resuming_command(distributed.get_world_size(), config.code.files)
