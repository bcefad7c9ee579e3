"""What a checkpoint notes beside its tensors, and whether a run may continue from it."""

import logging
import math
from pathlib import Path

from zoo.base.errors import ZooError
from zoo.config.sections import DataConfig
from zoo.runs.folder import Record
from zoo.tasks.task import DatasetInfo, Task

log = logging.getLogger(__name__)


def data_note(dataset: DatasetInfo, settings: DataConfig) -> Record:
    """The validation data goes with its paths, since a run may be given others on purpose."""
    paths = "\n".join(settings.validation_paths)
    return {"data": dataset.digest, "validation": [paths, dataset.validation_digest]}


def not_ours(path: Path) -> ZooError:
    return ZooError(f"{path} is not a checkpoint that `zoo train` wrote. Remove it.")


def check(note: Record, path: Path, dataset: DatasetInfo, task: Task, steps: int) -> None:
    """Whether a run of so many `steps` may continue from the checkpoint at `path`."""
    if not _is_ours(note):
        raise not_ours(path)
    if note["step"] > steps:
        raise ZooError(
            f"the run is at step {note['step']} already, and cannot end at step {steps}. "
            "Raise --steps or --epochs."
        )
    _check_data(note, path, dataset, task)


def _is_ours(note: Record) -> bool:
    step, initial = note.get("step"), note.get("initial", {})
    if not (type(step) is int and step > 0 and isinstance(initial, dict)):
        return False
    totals = note.get("totals", {})
    if not (isinstance(totals, dict) and all(type(each) is int for each in totals.values())):
        return False
    match note.get("patience", [None, 0]):
        case [float() | None, int()]:
            numbers = note.get("seconds", 0.0), note.get("train_loss"), *initial.values()
            return all(isinstance(each, float) and math.isfinite(each) for each in numbers)
    return False


def _check_data(note: Record, path: Path, dataset: DatasetInfo, task: Task) -> None:
    if note.get("data", "") not in (dataset.digest, dataset.former_digest):
        is_old = "seconds" in note  # Only zoo 0.1.0 kept them there.
        if not (is_old and dataset.last_changed and dataset.last_changed <= path.stat().st_mtime):
            start = f", with --from {path.parents[1]}" if task.kinds else ""
            raise ZooError(
                "the data is not what this run began with. Pass --data with the same data, or "
                f"train on the new one in a new run{start}."
            )
        log.warning(
            "zoo 0.1.0 made other tokens or masks of these files. The run goes on with the right "
            "ones, so its later losses do not compare with its earlier."
        )
    before, now = note.get("validation"), data_note(dataset, task.config.data)["validation"]
    if isinstance(before, list) and before[:1] == now[:1] and before != now:
        raise ZooError(
            "the data to validate on is not what this run began with, so its scores would not "
            "compare. Put it back, or name other data with --validation."
        )
