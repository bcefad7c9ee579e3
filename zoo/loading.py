"""Loads a trained model from its run folder."""

import logging
import os
from pathlib import Path
from typing import Any

from engine import nn
from zoo import checkpoint
from zoo.config.recipes import built_in_recipes
from zoo.config.schema import Config
from zoo.config.values import choose
from zoo.errors import ZooError
from zoo.hardware import DTYPES, choose_device
from zoo.run_folder import RunFolder
from zoo.tasks import make_task

log = logging.getLogger(__name__)


def load(name: str | os.PathLike[str], device: Any = None, dtype: Any = None) -> nn.Module:
    """The model of a run folder, in eval mode, and in float32 unless `dtype` says otherwise.

    `dtype` is one of the engine's, or "fp32", "bf16" or "fp16". With no `device`, the model goes
    where new tensors go.
    """
    folder = find_run(name)
    model = load_model(folder, folder.read_config(), device and choose_device(str(device)))
    if isinstance(dtype, str):
        dtype = DTYPES[choose(dtype, DTYPES, "dtype")]
    return model if dtype is None else model.to(dtype)


def find_run(name: str | os.PathLike[str]) -> RunFolder:
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return RunFolder(path)
    if os.path.isfile(path) and path == RunFolder(path.parent).model:
        return RunFolder(path.parent)
    remedy = "Give the folder that `zoo train` wrote."
    if str(name) in built_in_recipes():
        remedy = f"It is a recipe: `zoo train {name}` writes runs/{name}."
    raise ZooError(f"{name} is not a run folder. {remedy}")


def load_model(folder: RunFolder, config: Config, device: str | None) -> nn.Module:
    model = make_task(config).build_model()
    if device:
        model.to(device)
    targets = dict(model.state_dict())
    device = str(next(iter(targets.values())).device)
    if folder.model.exists():
        path, (weights, _) = folder.model, checkpoint.load(folder.model, device)
    elif newest := folder.load_checkpoint(device):
        path, saved, _ = newest
        log.warning("The run has not finished. Using %s.", path)
        weights = {
            name.removeprefix("model."): tensor
            for name, tensor in saved.items()
            if name.startswith("model.")
        }
    else:
        raise ZooError(f"{folder.path} has no weights yet. Resume the run with `zoo train`.")
    checkpoint.restore(targets, weights, path)
    return model.eval()
