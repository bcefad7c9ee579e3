"""Chooses which of a model's matrices are packed, and puts them in from outside."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import engine
from engine import Tensor, nn
from zoo.devices.placement import Placement
from zoo.models.decoders.experts import ExpertLinear
from zoo.models.decoders.interface import LanguageModel
from zoo.quantize.layers import CompactEmbedding, CompactLinear, Matrix, dense, replace_layer
from zoo.quantize.rounding import FORMATS, SMALLEST_GROUP, choose_format, round_matrix

Model = TypeVar("Model", bound=nn.Module)

_EMBEDDING, _HEAD = "embedding.weight", "head.weight"

log = logging.getLogger(__name__)


def fill(
    model: LanguageModel,
    read: Callable[[str], Matrix],
    dtype: engine.dtype,
    kind: str | None = None,
    keep_narrow: bool = False,
    placement: Placement | None = None,
) -> None:
    """Gives a new model the weights that `read` gives by name, quantized to `kind` one by one.

    What comes packed stays so, as do 16-bit matrices with `keep_narrow`. The rest become `dtype`.
    With a `placement` of several devices, each goes to its shards before the next is read.
    """
    formats, parameters = _choose_formats(model, kind), own_tensors(model)
    if unfit := [name for name, form in formats.items() if form is None]:
        log.warning(
            f"Not quantized, as their rows are no multiple of {SMALLEST_GROUP} long: "
            f"{len(unfit)} matrices, such as {unfit[0]}."
        )
    spread = placement if placement and placement.count > 1 else None
    sharded = own_tensors(spread.place(model)) if spread else {}
    blanks = {name: engine.zeros_like(each) for name, each in sharded.items()}

    def store(name: str, value: Tensor) -> Tensor:
        if spread:
            value = engine.zeros_like(blanks[name], dtype=value.dtype).copy_(value)
        return value.contiguous().realize()

    discard(model)
    for name, parameter in parameters.items():
        layer = model.get_submodule(name.rpartition(".")[0])
        may_be_compact = isinstance(layer, nn.Linear | nn.Embedding | ExpertLinear)
        value = read(name) if may_be_compact else dense(read(name))
        if form := formats.get(name):
            value = round_matrix(dense(value), form)
        if isinstance(value, nn.QuantizedMatrix):
            if spread:  # One whose rows cannot be parted stays whole on each device.
                value.shard(spread.device, spread.strategy if value.tensor_cuts() else "data")
            stored = value.words.realize()
            _install(model, name, value, dtype)
        elif keep_narrow and may_be_compact and value.ndim == 2 and value.element_size() == 2:
            stored = parameter.data = store(name, value)
            _install(model, name, parameter, dtype)
        else:
            stored = parameter.data = store(name, value.to(dtype))
        del value
        engine.empty_cache(stored.device)


def own_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and the buffers that are saved. A tied head is left out."""
    saved = model.state_dict()
    buffers = {name: each for name, each in model.named_buffers() if name in saved}
    return dict(model.named_parameters()) | buffers


def discard(model: nn.Module) -> None:
    """Drops the random weights. Else the next read of any tensor may compute them."""
    for parameter in model.parameters():
        parameter.data = engine.empty(0)


def outline_packed(model: LanguageModel, kind: str) -> None:
    """Gives a new model unfilled matrices of this kind, for a state dict to be loaded into."""
    for name, form in _choose_formats(model, kind).items():
        if form:
            parameter = model.get_parameter(name)
            (rows, inputs), parameter.data = parameter.shape, engine.empty(0)
            _install(model, name, nn.QuantizedMatrix(form, (rows, inputs)), model.dtype)


def unpack(model: Model, dtype: engine.dtype) -> Model:
    """Turns each packed matrix into a parameter with the same values, in place."""
    users: dict[nn.QuantizedMatrix, list[nn.Module]] = {}
    for layer in model.modules():
        if isinstance(matrix := getattr(layer, "weight", None), nn.QuantizedMatrix):
            users.setdefault(matrix, []).append(layer)
    while users:
        matrix, layers = users.popitem()
        weight = nn.Parameter(matrix.dequantize(dtype).realize())
        for layer in layers:
            layer.weight = weight
    return model


def packed_matrices(model: nn.Module) -> list[nn.QuantizedMatrix]:
    return [each for each in model.modules() if isinstance(each, nn.QuantizedMatrix)]


def count_weights(model: nn.Module) -> int:
    """The parameters and the packed weights. Tied ones count once."""
    packed = sum(math.prod(matrix.shape) for matrix in packed_matrices(model))
    return packed + sum(parameter.numel() for parameter in model.parameters())


class Planned(NamedTuple):
    """A parameter of a model that is yet to be filled."""

    shape: tuple[int, ...]
    formats: Mapping[str | None, nn.BlockFormat | None]  # by the kind of quantization

    def nbytes(self, dtype: engine.dtype, kind: str | None) -> int:
        if form := self.formats.get(kind):
            return form.nbytes((self.shape[0], self.shape[1]))
        return math.prod(self.shape) * engine.finfo(dtype).bits // 8


def plan_weights(model: nn.Module) -> list[Planned]:
    formats: dict[str | None, dict[str, nn.BlockFormat | None]] = {}
    parameters = dict(model.named_parameters())
    if isinstance(model, LanguageModel):
        formats = {kind: _choose_formats(model, kind) for kind in FORMATS}
        formats[None] = {name: model.published_format(name) for name in parameters}
    return [
        Planned(tuple(each.shape), {kind: forms.get(name) for kind, forms in formats.items()})
        for name, each in parameters.items()
    ]


def _choose_formats(model: LanguageModel, kind: str | None) -> dict[str, nn.BlockFormat | None]:
    """The head keeps 8 bits, because its errors go straight into the logits."""
    head = _EMBEDDING if model.config.tied else _HEAD
    return {
        name: choose_format("int8" if name == head else kind, parameter.shape[1])
        for name, parameter in model.named_parameters()
        if kind and parameter.ndim == 2 and not model.keeps_whole(name)
    }


def _install(model: LanguageModel, name: str, matrix: Matrix, dtype: engine.dtype) -> None:
    for each in (name, _HEAD) if name == _EMBEDDING and model.config.tied else (name,):
        path = each.removesuffix(".weight")
        old = model.get_submodule(path)
        if isinstance(old, nn.Embedding):
            replace_layer(model, path, CompactEmbedding(matrix, dtype))
        elif isinstance(old, ExpertLinear):
            del old.weight
            old.weight = matrix
        else:
            replace_layer(model, path, CompactLinear(matrix, old.bias))
