"""`zoo eval` and `zoo predict`: run a trained model."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine import nn
from zoo import hub
from zoo.cli.console import print_json, print_results
from zoo.cli.inputs import Input, read_inputs, read_passage
from zoo.cli.scoring import on_device, score_command
from zoo.config.overrides import Overrides, override, resolve
from zoo.config.recipes import find_recipe
from zoo.config.schema import Config
from zoo.data.images.standard import DATA_SETS
from zoo.devices.placement import Placement
from zoo.errors import ZooError
from zoo.files.text import printable
from zoo.loading import find_folder
from zoo.loading.runs import load_model
from zoo.models import family_of
from zoo.models.encoders.interface import EncoderSettings
from zoo.runs.folder import RunFolder
from zoo.tasks import make_task
from zoo.tasks.task import Prediction, Query

# A published model is scored by the settings of the recipe that would fine-tune it.
_RECIPES = {"decoder": "gpt2", "encoder": "bert", "image": "resnet18", "volume": "unet3d"}
_BERT_DATA = {"tokens": "masked_text", "classes": "labelled_text", "spans": "questions"}


def eval_command(
    name: str, device: str | None, quantize: str | None, flags: Mapping[str, Any], as_json: bool
) -> None:
    folder = RunFolder(find_folder(name))
    if (saved := _settings(folder)).data.is_text:
        score_command(folder, device, quantize, flags, as_json)
        return
    if quantize:
        raise ZooError(f"{name} holds no language model, so leave out --quantize.")
    if saved.data.name not in DATA_SETS:
        flags = _with_validation_data(saved, flags, is_run=folder.config.exists())
    config, model = _open(folder, saved, device, flags)
    began = time.perf_counter()
    evaluation = make_task(config, folder.path).evaluate(model, final=True)
    if not evaluation.examples:
        raise ZooError("the run held no data out. Pass --data with other data to score it on.")
    seconds = time.perf_counter() - began
    results = {
        **evaluation.metrics,
        "examples": evaluation.examples,
        **evaluation.details,
        "seconds": seconds,
        "items_per_second": evaluation.examples / seconds,
        "device": config.train.device,
        "dtype": config.train.dtype,
    }
    print_results(results, as_json)


def predict_command(
    name: str,
    arguments: Sequence[str],
    passage: str | None,
    out: Path | None,
    top: int,
    device: str | None,
    flags: Mapping[str, Any],
    as_json: bool,
) -> None:
    folder = RunFolder(find_folder(name))
    if (saved := _settings(folder)).data.is_text:
        raise ZooError("a language model has no classes to predict. Use `zoo generate`.")
    for flag, given, kind in (("--passage", passage, "questions"), ("--out", out, "volumes")):
        if given is not None and saved.data.name != kind:
            raise ZooError(f"{flag} is for models of {kind}, and {name} is not one. Leave it out.")
    passage = read_passage(passage)
    with tempfile.TemporaryDirectory() as scratch:
        data = on_device(saved, device, flags).data
        inputs = read_inputs(arguments, data, passage, Path(scratch))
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


def _settings(folder: RunFolder) -> Config:
    if folder.config.exists():
        return folder.read_config()
    architecture = hub.read_config(folder.path)
    flags: dict[str, Any] = {"finetune.model": str(folder.path)}
    if isinstance(architecture, EncoderSettings):
        if architecture.head not in _BERT_DATA:
            raise ZooError(
                "this BERT has no head. Train one: `zoo train bert --from MODEL --data FILE`."
            )
        flags |= {"data.name": _BERT_DATA[architecture.head]}
        if architecture.head == "classes":  # Nothing says what length it was trained at.
            flags["data.context"] = architecture.context
    return resolve(find_recipe(_RECIPES[family_of(architecture).kind]), Overrides(flags=flags))


def _with_validation_data(
    saved: Config, flags: Mapping[str, Any], is_run: bool
) -> Mapping[str, Any]:
    """Of a run's own data, what it held out is scored. Of other data, its held-out part or all."""
    if (path := flags["data.path"]) is None:
        if not is_run:
            raise ZooError("pass --data with the examples to score the model on.")
        return flags
    if override(saved, Overrides(flags={"data.path": path})).data.paths == saved.data.paths:
        return flags
    return {**flags, "data.validation_path": path, "data.test_limit": 0}


def _open(
    folder: RunFolder, saved: Config, device: str | None, flags: Mapping[str, Any]
) -> tuple[Config, nn.Module]:
    config = on_device(saved, device, flags)
    if not folder.config.exists():
        return config, hub.read_model(folder.path, config.train.device)
    return config, load_model(folder, config, Placement(config.train.device))
