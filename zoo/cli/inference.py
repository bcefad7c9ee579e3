"""`zoo predict`: runs a trained model."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine import nn
from zoo.cli.console import print_json
from zoo.cli.inputs import Input, read_inputs, read_passage
from zoo.cli.scoring import on_device, stored_config
from zoo.config.schema import Config
from zoo.devices.placement import Placement
from zoo.errors import ZooError
from zoo.files.text import printable
from zoo.loading import find_run, load
from zoo.loading.runs import load_model
from zoo.runs.folder import RunFolder
from zoo.tasks import make_task
from zoo.tasks.task import Prediction, Query


def predict_command(
    name: str,
    code: Sequence[str],
    arguments: Sequence[str],
    passage: str | None,
    out: Path | None,
    top: int,
    device: str | None,
    flags: Mapping[str, Any],
    as_json: bool,
) -> None:
    folder = find_run(name, code=code)
    if (saved := stored_config(folder)).task.name == "language":
        raise ZooError("a language model has no classes to predict. Use `zoo generate`.")
    for flag, given, kind in (("--passage", passage, "questions"), ("--out", out, "volumes")):
        if given is not None and saved.task.name != kind:
            raise ZooError(f"{flag} is for models of {kind}, and {name} is not one. Leave it out.")
    passage = read_passage(passage)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = read_inputs(arguments, on_device(saved, device, flags), passage, Path(scratch))
        config, model = _open(folder, saved, device, flags)
        sound = [each for each in inputs if not each.fault]
        seconds = [each.second for each in sound if each.second is not None]
        query = Query([each.value for each in sound], seconds, out)
        answers = iter(make_task(config, folder.path).predict(model, query) if sound else ())
    predictions = [each.fault or next(answers) for each in inputs]
    faults = [each for each in predictions if isinstance(each, ZooError)]
    if len(faults) == len(inputs):
        raise faults[0]
    entries = [_entry(*each, top, passage) for each in zip(inputs, predictions, strict=True)]
    if as_json:
        print_json({"predictions": entries})
    else:
        print("\n".join(map(_line, entries)))
    if faults:
        raise ZooError(f"{len(faults):,} of {len(inputs):,} inputs have no result: {faults[0]}")


def _entry(given: Input, prediction: Prediction, top: int, passage: str | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"input": given.shown}
    if given.second is not None and passage is None:
        entry["pair"] = given.second
    if given.line:
        entry |= {"file": given.file, "line": given.line}
    if isinstance(prediction, ZooError):
        return entry | {"error": str(prediction)}
    ranking = sorted(prediction.items(), key=lambda item: -item[1])[:top]
    return entry | {"top": [{"class": label, "probability": p} for label, p in ranking]}


def _line(entry: Mapping[str, Any]) -> str:
    shown = " | ".join(entry[key] for key in ("input", "pair") if key in entry)
    if "error" in entry:
        result = f"error: {entry['error']}"
    else:
        result = ", ".join(f"{each['class']} {each['probability']:.1%}" for each in entry["top"])
    return f"{shown if shown.isprintable() else ascii(shown)}: {printable(result)}"


def _open(
    folder: RunFolder, saved: Config, device: str | None, flags: Mapping[str, Any]
) -> tuple[Config, nn.Module]:
    config = on_device(saved, device, flags)
    if not folder.config.exists():
        return config, load(folder.path, config.train.device)
    return config, load_model(folder, config, Placement(config.train.device))
