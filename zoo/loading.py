"""Loads a model by any of its names (alias, hub id, folder or GGUF file), and saves one."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import engine
from engine import Tensor, nn
from zoo import hub, lora
from zoo.aliases import ALIASES
from zoo.config.recipes import built_in_recipes
from zoo.config.schema import Config
from zoo.config.values import choose
from zoo.devices.hardware import DTYPES, choose_placement
from zoo.devices.placement import STRATEGIES, Placement
from zoo.errors import ZooError
from zoo.files.tensor_file import Stored
from zoo.models import Architecture, BertConfig, HubModel, LanguageModel
from zoo.quantize.layers import Matrix
from zoo.quantize.models import discard, fill
from zoo.quantize.rounding import FORMATS
from zoo.runs import checkpoint
from zoo.runs.folder import RunFolder
from zoo.tasks import make_task
from zoo.tasks.blueprint import Blueprint
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.pairs import PairTokenizer

log = logging.getLogger(__name__)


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
            return _quantize_run(run, config, self.placement, dtype, self.quantize)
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


def load_model(folder: RunFolder, config: Config, placement: Placement) -> nn.Module:
    model = placement.place(make_task(config, folder.path).build_model().float())
    path, weights = _run_weights(folder, config)
    checkpoint.restore(model.state_dict(keep_vars=True), weights, path)
    return model.eval()


def _run_weights(folder: RunFolder, config: Config) -> tuple[Path, dict[str, Stored]]:
    if folder.model.exists():
        path, (weights, _) = folder.model, checkpoint.load(folder.model)
    else:
        path, weights = _unfinished_weights(folder)
    if config.finetune.lora_rank:
        weights |= checkpoint.load(folder.base)[0]
    return path, weights


def _unfinished_weights(folder: RunFolder) -> tuple[Path, dict[str, Stored]]:
    if not (newest := folder.load_checkpoint()):
        raise ZooError(f"{folder.path} has no weights yet. Resume the run with `zoo train`.")
    path, saved, _ = newest
    log.warning("The run has not finished. Using %s.", path)
    prefix = "model."
    return path, {n.removeprefix(prefix): t for n, t in saved.items() if n.startswith(prefix)}


def _quantize_run(
    folder: RunFolder, config: Config, placement: Placement, dtype: engine.dtype, kind: str
) -> LanguageModel:
    """Reads a matrix, adds its adapter and quantizes the sum, and only then reads the next."""
    if not config.data.is_text:
        raise ZooError(f"{folder.path} holds no language model, so leave out --quantize.")
    device = placement.staging
    trained = Blueprint(config, folder.path).build()
    tensors = (*trained.named_parameters(), *trained.named_buffers())
    kept = set(trained.state_dict())
    shapes = {name: tuple(each.shape) for name, each in tensors if name in kept}
    discard(trained)
    hub.check_room(trained.config, placement, dtype, kind)
    saved = _run_weights(folder, config)[1]
    if trained.config.tied:
        saved.pop("head.weight", None)
    checkpoint.check_shapes(shapes, saved, folder.path)

    def take(name: str) -> Tensor:
        return saved.pop(name).read(device)

    def read(name: str) -> Matrix:
        path, _, part = name.rpartition(".")
        layer = trained.get_submodule(path)
        weight: Matrix
        if isinstance(packed := getattr(layer, part), nn.QuantizedMatrix):
            weight = nn.QuantizedMatrix(packed.format, packed.shape, device)
            weight.load_state_dict({"words": take(f"{name}.words")})
        else:
            weight = take(name)
        if part != "weight" or not isinstance(layer, lora.LoraLinear):
            return weight
        return lora.add_adapter(weight, take(f"{path}.lora_a"), take(f"{path}.lora_b"), layer.scale)

    model = hub.outline(trained.config)
    fill(model, read, dtype, kind, placement=placement)
    return model.eval()
