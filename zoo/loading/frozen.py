"""Loads the models that a task learns from, and sees that a run keeps to the same ones."""

import hashlib
from pathlib import Path

from engine import nn
from zoo import hub
from zoo.base.errors import ZooError, check_format
from zoo.devices.hardware import DTYPES
from zoo.files.json_file import read_object, write_object
from zoo.hub.weights import PICKLE_SUFFIXES, has_weights, read_packing
from zoo.loading import find_run, load
from zoo.models.decoders.experts import sort_in_parts
from zoo.tasks.task import NamedModel, Task

CHECKSUMS = "frozen_models.json"


def place_frozen(task: Task) -> dict[str, str]:
    """Sets `task.frozen`, and returns the checksum of each model that was loaded by name."""
    placement, checksums = task.placement, {}
    for role, given in task.frozen_models().items():
        model: nn.Module
        if isinstance(given, NamedModel) and placement.is_dry and (shell := _outline(given)):
            model = placement.place(shell)
        elif isinstance(given, NamedModel):
            checksums[role] = _checksum(given.name)
            if _noted(task.home).get(role, checksums[role]) != checksums[role]:
                raise ZooError(
                    f"this run's {role}, {given.name}, has other weights than when the run began. "
                    "Put those back, or start a new run."
                )
            with hub.keeping_random_state():
                model = load(given.name, placement, given.dtype)
        else:
            model = placement.place(given)
        sort_in_parts(model, placement.batch_parts)
        task.frozen[role] = model.eval().requires_grad_(False)
    return checksums


def _outline(given: NamedModel) -> nn.Module | None:
    """For a dry run, which reads no weights. None if only those tell how large the model is."""
    folder = find_run(given.name).path
    if folder.is_file() or (folder / "config.toml").exists():
        return None
    if has_weights(folder) and read_packing(folder):
        return None
    model: nn.Module = hub.outline(hub.read_config(folder))
    return model.to(DTYPES[given.dtype])


def note_frozen(checksums: dict[str, str], folder: Path) -> None:
    if checksums:
        write_object(folder / CHECKSUMS, {"format": 1, "sha256": checksums})


def _noted(home: Path | None) -> dict[str, str]:
    if not (home and (stored := read_object(home / CHECKSUMS, optional=True))):
        return {}
    check_format(stored.get("format"), 1, home / CHECKSUMS)
    if not isinstance(checksums := stored.get("sha256"), dict):
        raise ZooError(f"{home / CHECKSUMS} has no checksums. Remove it to go on without them.")
    return checksums


def _checksum(name: str) -> str:
    run, total = find_run(name), hashlib.sha256()
    if (source := run.chosen or run.path).is_file():
        files = [source]
    else:
        files = [x for x in source.iterdir() if x.suffix in (".safetensors", *PICKLE_SUFFIXES)]
    for path in sorted(filter(Path.is_file, files)):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
