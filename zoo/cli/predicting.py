"""`zoo predict`: runs a trained model."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import nn
from zoo.base.errors import ZooError
from zoo.base.logs import printable
from zoo.cli.console import print_json
from zoo.cli.inputs import Input, Reading, read_inputs, read_passage
from zoo.cli.outputs import Destination, raise_for_faults
from zoo.cli.scoring import on_device, stored_config
from zoo.config.overrides import task_class
from zoo.config.schema import Config
from zoo.devices.hardware import placement_for_use
from zoo.devices.placement import Placement
from zoo.loading import find_run, load
from zoo.loading.runs import load_model
from zoo.runs.folder import RunFolder
from zoo.tasks import make_task
from zoo.tasks.predictions import Prediction, Ranking, Result
from zoo.tasks.task import Query, Task


@dataclass(frozen=True)
class OutputFlags:
    """The flags that say what becomes of the results."""

    out: Path | None
    form: str | None
    top: int
    as_json: bool


def predict_command(
    name: str,
    code: Sequence[str],
    arguments: Sequence[str],
    passage: str | None,
    device: str | None,
    devices: int | None,
    flags: Mapping[str, Any],
    output: OutputFlags,
) -> None:
    folder = find_run(name, code=code)
    if (task := (saved := stored_config(folder, name)).task.name) == "language":
        raise ZooError("a language model has no classes to predict. Use `zoo generate`.")
    if getattr(kind := task_class(saved), "predict", None) is Task.predict:
        raise ZooError(
            f"{kind.__name__} has no method predict. Add `predict(self, model, query)`, which "
            "gives a dict of the classes' probabilities for each of query.inputs. For other "
            "outputs, load the model with zoo.load."
        )
    if passage is not None and task != "questions":
        raise ZooError(
            f"--passage is for models of questions, and {name} is not one. Leave it out."
        )
    scans, out = (output.out, None) if task == "volumes" else (None, output.out)
    destination = Destination.of(out, output.form, output.as_json)
    placement = placement_for_use(device, devices, saved.model.kind)
    config = on_device(saved, placement, flags)
    with tempfile.TemporaryDirectory() as scratch:
        reading = Reading.of(config, flags, read_passage(passage))
        inputs = read_inputs(arguments, reading, Path(scratch))
        sound = [each for each in inputs if not each.fault]
        seconds = [each.second for each in sound if each.second is not None]
        query = Query(
            [each.value for each in sound], seconds, scans, [each.words for each in sound]
        )
        model = _open(folder, config, placement)
        answers = iter(
            make_task(config, folder.path, placement).predict(model, query) if sound else ()
        )
    results = [each.fault or _result(next(answers)) for each in inputs]
    if all(isinstance(each, ZooError) for each in results):
        raise_for_faults(results[:1])
    _show(inputs, results, output, destination)
    raise_for_faults(results)


def _open(folder: RunFolder, config: Config, placement: Placement) -> nn.Module:
    if not folder.config.exists():
        return load(folder.path, placement)
    return load_model(folder, config, placement)


def _result(prediction: Prediction) -> Result | ZooError:
    return Ranking(prediction) if isinstance(prediction, Mapping) else prediction


def _show(
    inputs: Sequence[Input],
    results: Sequence[Result | ZooError],
    output: OutputFlags,
    destination: Destination | None,
) -> None:
    def shown(form: Any) -> list[Any]:
        return [{"error": str(x)} if isinstance(x, ZooError) else form(x) for x in results]

    fields = shown(lambda result: result.fields(output.top))
    entries = [given.entry | each for given, each in zip(inputs, fields, strict=True)]
    if destination:
        destination.write(inputs, entries, shown(lambda result: result.cells(output.top)))
    if output.as_json:
        print_json({"predictions": entries})
    elif not destination:
        for given, result in zip(inputs, results, strict=True):
            text = " | ".join(given.named.values())
            said = f"error: {result}" if isinstance(result, ZooError) else result.line(output.top)
            print(f"{text if text.isprintable() else ascii(text)}: {printable(said)}")
