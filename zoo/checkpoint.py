"""Saves and loads weights and checkpoints: safetensors files with a versioned note inside."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

import engine
from engine import Tensor
from zoo.atomic import replacing, write_error
from zoo.errors import ZooError
from zoo.tensor_file import Shapes, Stored, list_misfits, list_stored, summarize

FORMAT = 1
_NOTE_KEY = "zoo"

Tensors = dict[str, Tensor]


class DamagedFileError(ZooError):
    """The file cannot be read at all, so an older one may be tried."""


def save(path: Path, tensors: Mapping[str, Tensor], **note: Any) -> None:
    metadata = {_NOTE_KEY: json.dumps({"format": FORMAT, **note})}
    engine.realize(*tensors.values())  # So that what fails below is the writing.
    with replacing(path) as scratch:
        try:
            engine.save(dict(tensors), scratch, metadata=metadata)
        except (SafetensorError, engine.EngineError) as error:
            raise write_error(path, error) from error


def load(path: Path, device: str) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the note. Weights saved by other tools have no note, and load as well."""
    note = _read_note(path)
    return engine.load(path, device=device), note


def list_tensors(path: Path) -> dict[str, Stored]:
    """To read one at a time. A tied tensor has only its first name."""
    _read_note(path)
    return {entry.key: entry for entry in list_stored(path)}


def _read_note(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            note = dict(json.loads((file.metadata() or {}).get(_NOTE_KEY, "{}")))
    except (OSError, SafetensorError, ValueError, TypeError) as error:
        raise DamagedFileError(
            f"{path} is truncated, damaged or not a safetensors file ({error})."
        ) from error
    if note.get("format", FORMAT) != FORMAT:
        raise ZooError(
            f"{path} has format {note['format']}, and this zoo reads format {FORMAT}. Upgrade zoo."
        )
    return note


def restore(targets: Mapping[str, Tensor], saved: Mapping[str, Tensor], path: Path | str) -> None:
    """Copies the saved tensors into the targets, which must have the very same names and shapes."""
    check_shapes({n: tuple(t.shape) for n, t in targets.items()}, saved, path)
    with engine.no_grad():
        for name, target in targets.items():
            target.copy_(saved[name].to(target.device))


def check_shapes(wanted: Shapes, saved: Mapping[str, Tensor | Stored], path: Path | str) -> None:
    if problems := list_misfits(wanted, {name: tuple(each.shape) for name, each in saved.items()}):
        raise ZooError(
            f"{path} does not fit the run's config.toml: {summarize(problems)}. "
            "Put back the files that the run wrote."
        )


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
