"""The record of a family of models: all that the commands, tasks and file formats know of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zoo.models.base import Model, Settings
from zoo.models.decoders.gguf.form import GGUFForm
from zoo.models.weight_names import WeightNames


@dataclass(frozen=True)
class Family:
    """Caches, cuts, heads and preprocessing depend on the settings, so `config` and `model` have
    them, by the interface of the family's kind."""

    name: str  # a recipe's model.name
    model_types: tuple[str, ...]  # in config.json
    config: type[Settings]  # No other family has this very class.
    model: type[Model]
    weights: WeightNames | Callable[[Any], WeightNames]  # or a function of the settings
    timm: str = ""  # a pattern of the `architecture` in timm's config.json
    lora_targets: tuple[str, ...] = ("blocks.*",)  # patterns of the linear layers to adapt
    gguf: GGUFForm | None = None  # if llama.cpp knows the family

    @property
    def kind(self) -> str:
        return self.model.kind

    def weight_names(self, config: Settings) -> WeightNames:
        return self.weights if isinstance(self.weights, WeightNames) else self.weights(config)
