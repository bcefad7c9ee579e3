"""Finds what a model began from and how it was trained, for its card and its adapter."""

import json
import os
from itertools import takewhile
from pathlib import Path
from typing import Any

from zoo.base.aliases import ALIASES
from zoo.config.schema import Config
from zoo.data.on_hub import PREFIX, HubDataSet
from zoo.hub.adapters import base_name, base_packing, holds_adapter
from zoo.hub.cards import Lineage
from zoo.runs.folder import RunFolder

_NOT_RESULTS = ("step", "epoch", "train_loss", "grad_norm", "lr")


def lineage_of(run: RunFolder) -> Lineage:
    if run.config.exists():
        config = run.read_config()
        finetune = config.finetune
        return begun_from(finetune.source, packing=finetune.packing, **_training(run, config))
    if holds_adapter(run.path):
        return begun_from(base_name(run.path), packing=base_packing(run.path))
    return Lineage()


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
    step = run.model_step()
    record = next((each for each in run.read_metrics() if each["step"] == step), {})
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
    # A record has what its step logged, which ends with the rate, and then any validation's scores.
    scores = list(takewhile(lambda key: key not in _NOT_RESULTS, reversed(record)))
    return {
        "training": {key: x for key, x in settings.items() if x},
        "results": {key: record[key] for key in reversed(scores)},
        "data_sets": tuple(each.repository for each in on_hub.values()),
    }
