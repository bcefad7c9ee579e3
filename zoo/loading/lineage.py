"""Finds what a model began from and how it was trained, for its card and its adapter."""

import json
import os
from pathlib import Path
from typing import Any

from zoo.base.aliases import ALIASES
from zoo.config.schema import Config
from zoo.data.on_hub import PREFIX, HubDataSet
from zoo.hub.adapters import base_name, holds_adapter
from zoo.hub.cards import Lineage
from zoo.runs.folder import RunFolder

_NOT_RESULTS = ("step", "epoch", "train_loss", "grad_norm", "lr")


def lineage_of(run: RunFolder) -> Lineage:
    if run.config.exists():
        config = run.read_config()
        return begun_from(config.finetune.source, **_training(run, config))
    return begun_from(base_name(run.path)) if holds_adapter(run.path) else Lineage()


def begun_from(name: str, **facts: Any) -> Lineage:
    """`name` is a model's, as a command takes it."""
    path = os.path.expanduser(name)
    if not name or os.path.isabs(path) or os.path.exists(path):
        return Lineage(name and os.path.abspath(path), **facts)
    model, _, revision = name.partition("@")
    return Lineage(ALIASES.get(model.lower(), model), revision, True, **facts)


def _training(run: RunFolder, config: Config) -> dict[str, Any]:
    """Data is named without its folders, since a card gets published."""
    finetune, train = config.finetune, config.train
    step, records = run.model_step(), run.read_metrics()
    record = next((each for each in records if each["step"] == step), {})
    of_training = {*_NOT_RESULTS, *(key for x in records if "val_loss" not in x for key in x)}
    rates = [
        f"{x.name} at {x.arguments.get('lr', 'its usual rate')}" for x in config.optimizer.values()
    ]
    on_hub = {each: found for each in config.data.paths if (found := HubDataSet.named(each))}
    names = (
        str(on_hub[x]).removeprefix(PREFIX) if x in on_hub else Path(x).name
        for x in config.data.paths
    )
    template = getattr(config.data, "template", "")
    settings = {
        "data": ", ".join(names),
        "template": template and json.dumps(template, ensure_ascii=False),
        "steps": step,
        "examples a step": train.examples_per_step,
        "optimizer": ", ".join(rates),
        "precision": train.dtype,
        "LoRA rank": finetune.lora_rank,
        "quantized base": finetune.packing,
    }
    results = {key: x for key, x in record.items() if key not in of_training}
    return {
        "training": {key: x for key, x in settings.items() if x},
        "results": results,
        "data_sets": tuple(each.repository for each in on_hub.values()),
    }
