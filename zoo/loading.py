"""Loads a model by any of its names: an alias, a hub id, a hub-format folder or a run folder."""

import logging
import os
from pathlib import Path
from typing import Any

import engine
from engine import nn
from zoo import checkpoint, hub, lora
from zoo.aliases import ALIASES
from zoo.config.recipes import built_in_recipes
from zoo.config.schema import Config
from zoo.config.values import choose
from zoo.errors import ZooError
from zoo.hardware import DTYPES, choose_device
from zoo.models import LanguageModel
from zoo.run_folder import RunFolder
from zoo.tasks import make_task
from zoo.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def load(name: str | os.PathLike[str], device: Any = None, dtype: Any = None) -> nn.Module:
    """The model of an alias, a hub id, a hub-format folder or a run folder, in eval mode.

    `dtype` is one of the engine's, or "fp32" (the default), "bf16" or "fp16". With no `device`,
    the model goes where new tensors go.
    """
    device, dtype = device and choose_device(str(device)), _choose_dtype(dtype)
    run = RunFolder(find_folder(name, lambda config: hub.check_room(config, device, dtype)))
    if not run.config.exists():
        return hub.read_model(run.path, device, dtype)
    return load_model(run, run.read_config(), device).to(dtype)


def load_language(
    name: str | os.PathLike[str], device: Any = None, dtype: Any = None
) -> tuple[LanguageModel, Tokenizer]:
    """As `load`, with the model's tokenizer, and with any adapters merged into the weights."""
    device, dtype = device and choose_device(str(device)), _choose_dtype(dtype)
    run = RunFolder(find_folder(name, lambda config: hub.check_room(config, device, dtype)))
    if not run.config.exists():
        hub.read_config(run.path)  # Its errors say more than a missing tokenizer's.
        tokenizer = Tokenizer.from_folder(run.path)
        return hub.read_model(run.path, device, dtype), tokenizer
    model = load_model(run, run.read_config(), device)
    if not isinstance(model, LanguageModel):
        raise ZooError(
            f"{name} holds a {type(model).__name__}, which is not a language model. "
            "Use it with `zoo predict` or `zoo eval`."
        )
    return lora.merge(model).to(dtype), Tokenizer.from_folder(run.path)


def find_folder(name: str | os.PathLike[str], vet: hub.Vet = lambda config: None) -> Path:
    """A run folder or a hub-format one, downloaded if need be."""
    if name in built_in_recipes() and name not in ALIASES:
        return find_run(name).path
    return hub.resolve(name, vet)


def _choose_dtype(dtype: Any) -> engine.dtype:
    if isinstance(dtype, engine.dtype) and dtype.is_floating_point:
        return dtype
    return DTYPES[choose(dtype or "fp32", DTYPES, "dtype")]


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
    model = make_task(config, folder.path).build_model().float()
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
    if config.finetune.lora_rank:
        weights |= checkpoint.load(folder.base, device)[0]
    checkpoint.restore(targets, weights, path)
    return model.eval()
