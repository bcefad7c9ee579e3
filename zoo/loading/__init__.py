"""Loads a model by any of its names (alias, hub id, folder or GGUF file), and saves one."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import engine
from engine import nn
from zoo import hub, lora
from zoo.aliases import ALIASES
from zoo.config.recipes import built_in_recipes
from zoo.config.values import choose
from zoo.devices.hardware import DTYPES, choose_placement
from zoo.devices.placement import STRATEGIES, Placement
from zoo.errors import ZooError
from zoo.loading.runs import load_model, load_quantized
from zoo.models import Architecture, BertConfig, HubModel, LanguageModel
from zoo.quantize.rounding import FORMATS
from zoo.runs.folder import RunFolder
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.pairs import PairTokenizer


def load(
    name: str | os.PathLike[str],
    device: Any = None,
    dtype: Any = None,
    quantize: str | None = None,
    strategy: str = "data",
) -> nn.Module:
    """The model of an alias, a hub id, a hub-format folder, a run folder or a GGUF file, in eval
    mode.

    `dtype` is one of the engine's, or "fp32" (the default), "bf16" or "fp16". With no `device`,
    the model goes where new tensors go. `quantize` is "int8", "int4" or "nf4", for the matrices of
    a language model. With a list of devices, the model goes straight into its shards by `strategy`.
    """
    request = _Request.of(device, dtype, quantize, strategy)
    return request.load(RunFolder(find_folder(name, request.vet)))


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of any model that `load` takes. No weights are downloaded."""
    folder = find_folder(name, weights=False)
    is_bert = (folder / "config.json").exists() and isinstance(hub.read_config(folder), BertConfig)
    return hub.read_tokenizer(folder, PairTokenizer if is_bert else Tokenizer)


def save(model: HubModel, path: str | os.PathLike[str], tokenizer: Tokenizer | None = None) -> None:
    """Writes a new folder that `load` and transformers or timm take, or a file named NAME.gguf."""
    hub.write_model(model, tokenizer, path)


def load_merged(name: str | os.PathLike[str], device: Any = None, dtype: Any = None) -> nn.Module:
    """As `load`, with any adapters merged where that is exact."""
    request = _Request.of(device, dtype, None)
    return request.load(RunFolder(find_folder(name, request.vet)), merge=True)


def load_language(
    name: str | os.PathLike[str], device: Any = None, dtype: Any = None, quantize: str | None = None
) -> tuple[LanguageModel, Tokenizer]:
    """As `load`, with the model's tokenizer, and with any adapters merged where that is exact."""
    request = _Request.of(device, dtype, quantize)
    run = RunFolder(find_folder(name, request.vet))
    # This comes first, since its errors say more than a missing tokenizer's.
    if run.config.exists():
        config = run.read_config()
        kind, fits = config.model.name, config.data.is_text
    else:
        architecture = hub.read_config(run.path)
        kind, fits = (
            hub.model_name(architecture),
            isinstance(architecture, hub.LanguageConfig),
        )
    if not fits:
        raise ZooError(
            f"{name} holds a {kind}, which is not a language model. "
            "Use it with `zoo predict` or `zoo eval`."
        )
    tokenizer = hub.read_tokenizer(run.path)
    return cast(LanguageModel, request.load(run, merge=True)), tokenizer


@dataclass(frozen=True)
class _Request:
    """How a model is wanted. None is the default of each."""

    placement: Placement
    dtype: engine.dtype | None
    quantize: str | None

    @classmethod
    def of(cls, device: Any, dtype: Any, quantize: str | None, strategy: str = "data") -> Self:
        if dtype and not (isinstance(dtype, engine.dtype) and dtype.is_floating_point):
            dtype = DTYPES[choose(dtype, DTYPES, "dtype")]
        kind = None if quantize is None else choose(quantize, FORMATS, "quantize")
        if device and not isinstance(device, Placement):
            names = ",".join(map(str, device)) if isinstance(device, list | tuple) else str(device)
            strategy = choose(strategy, STRATEGIES, "strategy")
            # `distributed.world_devices` has checked those of other ranks.
            device = (
                Placement(names, strategy)
                if "@" in names
                else choose_placement(names, None, strategy)
            )
        return cls(Placement.of(device), dtype or None, kind)

    def vet(self, config: Architecture) -> None:
        hub.check_room(config, self.placement, self.dtype or engine.float32, self.quantize)

    def load(self, run: RunFolder, merge: bool = False) -> nn.Module:
        if not run.config.exists():
            return hub.read_model(run.path, self.placement, self.dtype, self.quantize)
        config, dtype = run.read_config(), self.dtype or engine.float32
        if self.quantize and self.quantize != config.finetune.packing:
            return load_quantized(run, config, self.placement, dtype, self.quantize)
        model = load_model(run, config, self.placement)
        return (lora.merge(model) if merge else model).to(dtype)


def find_folder(
    name: str | os.PathLike[str], vet: hub.Vet = lambda config: None, weights: bool = True
) -> Path:
    """A run folder, a GGUF file or a hub-format folder, downloaded if need be."""
    if name in built_in_recipes() and name not in ALIASES and not os.path.isdir(name):
        raise ZooError(
            f"{name} is not a run folder. It is a recipe: `zoo train {name}` writes runs/{name}."
        )
    return hub.resolve(name, vet, weights)
