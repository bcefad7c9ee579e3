"""`zoo eval` and `zoo predict`: run a trained model, in the precision that it trained in."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from engine import nn
from zoo.cli.console import print_json, print_results
from zoo.cli.scoring import score_command
from zoo.config.overrides import Overrides, override
from zoo.config.schema import Config
from zoo.errors import ZooError
from zoo.hardware import choose_device
from zoo.loading import find_folder, find_run, load_model
from zoo.run_folder import RunFolder
from zoo.tasks import make_task


def eval_command(
    name: str, device: str | None, quantize: str | None, flags: Mapping[str, Any], as_json: bool
) -> None:
    folder = RunFolder(find_folder(name))
    if not folder.config.exists() or folder.read_config().data.is_text:
        score_command(folder, device, quantize, flags, as_json)
        return
    if quantize:
        raise ZooError(f"{name} holds no language model, so leave out --quantize.")
    config, model = _open_run(name, device, flags)
    began = time.perf_counter()
    evaluation = make_task(config).evaluate(model, final=True)
    seconds = time.perf_counter() - began
    results = {
        **evaluation.metrics,
        "examples": evaluation.examples,
        "seconds": seconds,
        "items_per_second": evaluation.examples / seconds,
        "device": config.train.device,
        "dtype": config.train.dtype,
    }
    print_results(results, as_json)


def predict_command(
    name: str,
    inputs: Sequence[str],
    top: int,
    device: str | None,
    flags: Mapping[str, Any],
    as_json: bool,
) -> None:
    config, model = _open_run(name, device, flags)
    rankings = [
        sorted(classes.items(), key=lambda item: -item[1])[:top]
        for classes in make_task(config).predict(model, inputs)
    ]
    if as_json:
        predictions = [
            {"input": given, "top": [{"class": label, "probability": p} for label, p in ranking]}
            for given, ranking in zip(inputs, rankings, strict=True)
        ]
        print_json({"predictions": predictions})
        return
    for given, ranking in zip(inputs, rankings, strict=True):
        shown = given if given.isprintable() else ascii(given)
        print(f"{shown}: {', '.join(f'{label} {share:.1%}' for label, share in ranking)}")


def _open_run(name: str, device: str | None, flags: Mapping[str, Any]) -> tuple[Config, nn.Module]:
    folder = find_run(name)
    flags = {**flags, "train.device": choose_device(device or "auto")}
    config = override(folder.read_config(), Overrides(flags=flags))
    return config, load_model(folder, config, config.train.device)
