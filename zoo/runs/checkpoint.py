"""Saves and loads weights and checkpoints: safetensors files with a versioned note inside."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import engine
from engine import Tensor
from zoo.base.errors import ZooError, check_format
from zoo.devices import ranks
from zoo.devices.placement import is_sharded
from zoo.files.atomic import replacing, write_error
from zoo.files.tensor_file import (
    DamagedFileError,
    Shapes,
    Stored,
    list_misfits,
    read_header,
    summarize,
)
from zoo.runs import checksum, parts

FORMAT = 1
_NOTE_KEY = "zoo"

Tensors = dict[str, Tensor]


def save(path: Path, tensors: Mapping[str, Tensor], **note: Any) -> None:
    """Whole tensors, gathered one at a time. Every rank calls it, and the first writes."""
    metadata = {_NOTE_KEY: json.dumps({"format": FORMAT, **note}), checksum.KEY: checksum.BLANK}
    engine.realize(*tensors.values())  # So that what fails below is the writing.
    if not ranks.is_first():
        engine.save(dict(tensors), None)
        return
    with replacing(path) as scratch:
        try:
            engine.save(dict(tensors), scratch, metadata=metadata)
        except engine.DeviceError:
            raise
        except engine.EngineError as error:
            raise write_error(path, error) from error
        checksum.fill_in(scratch)


def save_in_parts(path: Path, tensors: Mapping[str, Tensor], **note: Any) -> None:
    """As `save`, but each rank writes what it holds of the split tensors, beside that file."""
    engine.realize(*tensors.values())
    if split := parts.split_ones(tensors):
        note["parts"], written = parts.write(path, split), set(map(id, split.values()))
        tensors = {name: each for name, each in tensors.items() if id(each) not in written}
    save(path, tensors, **note)


def load(path: Path, checked: slice = slice(None)) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The tensors, to read one at a time, and the note, which other tools' weights lack.

    A tied tensor has only its first name. The whole file is checked against its checksum first,
    and so are the `checked` ones of any parts.
    """
    stored, metadata = read_header(path)
    note = read_note(path, metadata)
    checksum.verify(path, stored, metadata)
    return stored | (parts.read(path, note["parts"], checked) if "parts" in note else {}), note


def read_note(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        note = dict(json.loads(metadata.get(_NOTE_KEY, "{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged: its note is not a JSON object.") from error
    check_format(note.get("format", FORMAT), FORMAT, path)
    return note


def restore(
    targets: Mapping[str, Tensor], saved: Mapping[str, Tensor | Stored], path: Path | str
) -> None:
    """Copies the saved tensors into the targets, which must have the very same names and shapes.

    A target with several names needs only one. A sharded one is filled before the next is read.
    """
    given = {id(target) for name, target in targets.items() if name in saved}
    targets = {n: target for n, target in targets.items() if n in saved or id(target) not in given}
    check_shapes({n: tuple(t.shape) for n, t in targets.items()}, saved, path)
    with engine.no_grad():
        from_files = [name for name in targets if isinstance(saved[name], Stored)]
        staged = {name: targets[name] for name in from_files if is_sharded(targets[name])}
        for target in staged.values():
            target.zero_()  # Or filling the first would draw the random weights of all the rest.
        for name, target in targets.items():
            if isinstance(value := saved[name], Stored):
                value = (
                    value.read_like(target) if name in staged else value.read(str(target.device))
                )
            target.copy_(value.to(target.dtype))
            if name in staged:
                target.realize()


def check_shapes(wanted: Shapes, saved: Mapping[str, Tensor | Stored], path: Path | str) -> None:
    if problems := list_misfits(wanted, {name: tuple(each.shape) for name, each in saved.items()}):
        raise ZooError(
            f"{path} does not fit the run's config.toml: {summarize(problems)}. "
            "Put back the files that the run wrote."
        )


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
