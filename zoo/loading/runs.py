"""Builds the model of a run folder, with its final weights or those of its newest checkpoint."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import engine
from engine import Tensor, nn
from zoo import hub, lora
from zoo.base.errors import ZooError
from zoo.config.schema import Config
from zoo.data.text.rows import field_name
from zoo.devices.placement import Placement
from zoo.files.tensor_file import Stored
from zoo.hub.weights import read_weights
from zoo.models.decoders.interface import LanguageModel
from zoo.models.origin import Origin
from zoo.quantize.layers import Matrix
from zoo.quantize.models import discard, fill, unpack
from zoo.runs import base_model, checkpoint
from zoo.runs.folder import RunFolder
from zoo.tasks import make_task
from zoo.tasks.encoder import TableData
from zoo.tasks.model_builder import ModelBuilder

_TEXT_FIELDS = ("text", "text_pair", "question", "context")

log = logging.getLogger(__name__)


def load_model(folder: RunFolder, config: Config, placement: Placement) -> nn.Module:
    """A family's model needs nothing of its task, so it loads even if that is the user's."""
    if config.model.kind and config.task.definition is None:
        model = ModelBuilder(config, folder.path).build()
    else:
        model = make_task(config, folder.path).build_model()
    model = placement.place(model.float())
    path, weights = run_weights(folder)
    frozen = lora.base_weights(model) if config.finetune.lora_rank else {}
    own = {n: each for n, each in model.state_dict(keep_vars=True).items() if n not in frozen}
    if frozen:
        restore_base(model, folder, placement)
    checkpoint.restore(own, weights, path)
    return model.eval()


def load_adapters(folder: RunFolder, config: Config) -> nn.Module:
    """A LoRA run's model with what it has trained. Its frozen weights are empty."""
    model = ModelBuilder(config, folder.path).build()
    frozen, (path, weights) = lora.base_weights(model), run_weights(folder)
    for each in frozen.values():
        each.data = engine.empty(0)
    own = {n: each for n, each in model.state_dict(keep_vars=True).items() if n not in frozen}
    checkpoint.restore(own, weights, path)
    model.origin = run_origin(folder, config)
    return model.eval()


def run_origin(folder: RunFolder, config: Config) -> Origin:
    """With the run's settings that its predictions depend on."""
    data = config.data
    inputs = _table_inputs(data) if isinstance(data, TableData) else {}
    inputs |= {f"data.{key}": getattr(data, key, None) for key in ("unanswerable", "white_level")}
    inputs = {key: each for key, each in inputs.items() if each}
    if hasattr(config.eval, "overlap"):
        inputs["eval.overlap"] = config.eval.overlap
    return replace(hub.read_origin(folder.path), inputs=inputs)


def _table_inputs(data: TableData) -> dict[str, Any]:
    """A single text's column may have any name. Of several sources, the first one's count."""

    def of_texts(given: Mapping[str, Any]) -> dict[str, str]:
        firsts = {field_name(k): x if isinstance(x, str) else x[0] for k, x in given.items() if x}
        return {name: firsts[name] for name in _TEXT_FIELDS if firsts.get(name)}

    templates = data.template if isinstance(data.template, dict) else {"text": data.template}
    inputs = {"data.context": data.context, "data.template": of_texts(templates)}
    if data.pair_column:
        inputs |= {"data.text_column": data.text_column, "data.pair_column": data.pair_column}
        inputs["data.columns"] = of_texts(data.columns)
    return inputs


def restore_base(model: nn.Module, folder: RunFolder, placement: Placement) -> None:
    """Gives a LoRA run's model its frozen weights."""
    frozen, files = lora.base_weights(model), folder.base_files
    if not files.exists():
        checkpoint.restore(frozen, folder.load_weights(folder.base), folder.base)
        return
    base_model.verify(files)
    take_weights(
        model, frozen, lambda dtype: unpack(hub.read_model(files, placement, dtype), dtype), files
    )


def take_weights(
    model: nn.Module,
    names: Collection[str],
    load: Callable[[engine.dtype], nn.Module],
    title: Path | str,
) -> nn.Module:
    """Gives the model the tensors of these names of another, which is loaded now and returned.

    The random weights that they replace are never computed, and never take room beside them.
    """
    names = dict.fromkeys(names)
    replaced = [each for name, each in model.named_parameters() if name in names]
    blanks = [engine.zeros_like(each) for each in replaced]
    for parameter in replaced:
        parameter.data = engine.empty(0)
    is_narrow = any(each.dtype == engine.bfloat16 for each in blanks)
    with hub.keeping_random_state():
        source = load(engine.bfloat16 if is_narrow else engine.float32)
    for parameter in replaced:
        parameter.data = blanks.pop(0)
    targets, found = model.state_dict(), source.state_dict()
    taken = {name: found[name] for name in names if name in found}
    checkpoint.restore({name: targets[name] for name in names}, taken, title)
    return source


def run_weights(folder: RunFolder) -> tuple[Path, dict[str, Stored]]:
    """Those that the run has trained."""
    if folder.chosen:
        return folder.chosen, _of_the_model(checkpoint.load(folder.chosen)[0])
    if folder.is_finished():
        return folder.model, folder.load_weights(folder.model)
    return _unfinished_weights(folder)


def _unfinished_weights(folder: RunFolder) -> tuple[Path, dict[str, Stored]]:
    if not (newest := folder.load_checkpoint()):
        raise ZooError(f"{folder.path} has no weights yet. Resume the run with `zoo train`.")
    path, saved, _ = newest
    log.warning("The run has not finished. Using %s.", path)
    return path, _of_the_model(saved)


def _of_the_model(saved: dict[str, Stored]) -> dict[str, Stored]:
    """A checkpoint has more than the weights, and is told by the generator's state."""
    if "random" not in saved:
        return saved
    return {n.removeprefix("model."): t for n, t in saved.items() if n.startswith("model.")}


def load_language_run(
    folder: RunFolder, config: Config, placement: Placement, dtype: engine.dtype, kind: str | None
) -> LanguageModel:
    """Reads a matrix, adds its adapter and casts or quantizes the sum, and only then reads the
    next. So it takes no more memory than the model that it gives."""
    if config.model.kind != "decoder":
        raise ZooError(f"{folder.path} holds no language model, so leave out --quantize.")
    device = placement.staging
    trained = ModelBuilder(config, folder.path).build()
    tensors = (*trained.named_parameters(), *trained.named_buffers())
    kept = set(trained.state_dict())
    shapes = {name: tuple(each.shape) for name, each in tensors if name in kept}
    discard(trained)
    hub.check_room(trained.config, placement, dtype, kind)
    saved, has_files = run_weights(folder)[1], folder.base_files.exists()
    if config.finetune.lora_rank and has_files:
        base_model.verify(folder.base_files)
        shapes = {name: shape for name, shape in shapes.items() if lora.is_adapter(name)}
    elif config.finetune.lora_rank:
        saved |= folder.load_weights(folder.base)
    if trained.config.tied:
        saved.pop("head.weight", None)
    checkpoint.check_shapes(shapes, saved, folder.path)

    def take(name: str) -> Tensor:
        return saved.pop(name).read(device)

    def read(name: str) -> Matrix:
        path, _, part = name.rpartition(".")
        if not isinstance(packed := getattr(trained.get_submodule(path), part), nn.QuantizedMatrix):
            return take(name)
        weight = nn.QuantizedMatrix(packed.format, packed.shape, device)
        weight.load_state_dict({"words": take(f"{name}.words")})
        return weight

    def adapted(name: str, weight: Matrix) -> Matrix:
        if not (layer := layers.get(path := name.removesuffix(".weight"))):
            return weight
        return layer.total(weight, take(f"{path}.lora_a"), take(f"{path}.lora_b"))

    model, layers = hub.outline(trained.config), lora.adapted_layers(trained)
    if config.finetune.lora_rank and has_files:
        read_weights(model, folder.base_files, placement, dtype, kind, change=adapted)
    else:
        fill(model, lambda name: adapted(name, read(name)), dtype, kind, placement=placement)
    return model.eval()
