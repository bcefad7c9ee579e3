"""Builds the model of a run folder, with its final weights or those of its newest checkpoint."""

import logging
from pathlib import Path

import engine
from engine import Tensor, nn
from zoo import hub, lora
from zoo.config.schema import Config
from zoo.devices.placement import Placement
from zoo.errors import ZooError
from zoo.files.tensor_file import Stored
from zoo.models.decoders.interface import LanguageModel
from zoo.quantize.layers import Matrix
from zoo.quantize.models import discard, fill
from zoo.runs import checkpoint
from zoo.runs.folder import RunFolder
from zoo.tasks import make_task
from zoo.tasks.model_builder import ModelBuilder

log = logging.getLogger(__name__)


def load_model(folder: RunFolder, config: Config, placement: Placement) -> nn.Module:
    """A family's model needs nothing of its task, so it loads even if that is the user's."""
    if config.model.kind and config.task.definition is None:
        model = ModelBuilder(config, folder.path).build()
    else:
        model = make_task(config, folder.path).build_model()
    model = placement.place(model.float())
    path, weights = _run_weights(folder, config)
    checkpoint.restore(model.state_dict(keep_vars=True), weights, path)
    return model.eval()


def _run_weights(folder: RunFolder, config: Config) -> tuple[Path, dict[str, Stored]]:
    if folder.chosen:
        path, weights = folder.chosen, _of_the_model(checkpoint.load(folder.chosen)[0])
    elif folder.is_finished():
        path, weights = folder.model, folder.load_weights(folder.model)
    else:
        path, weights = _unfinished_weights(folder)
    if config.finetune.lora_rank:
        weights |= folder.load_weights(folder.base)
    return path, weights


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
