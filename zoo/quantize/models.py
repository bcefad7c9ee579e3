"""Chooses which of a model's matrices are packed, and puts them in from outside."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import engine
from engine import Tensor, nn
from zoo.devices.placement import Placement
from zoo.models.decoders.experts import ExpertLinear
from zoo.models.decoders.interface import LanguageModel
from zoo.quantize import float8
from zoo.quantize.kinds import INT8, KINDS, SMALLEST_GROUP, Role, Rounding
from zoo.quantize.layers import (
    CompactEmbedding,
    CompactLinear,
    Matrix,
    Packed,
    Reordered,
    dense,
    device_of,
    replace_layer,
)
from zoo.quantize.probing import probe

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
    roundings, parameters = _choose_roundings(model, kind), own_tensors(model)
    if unfit := [x for x, shape in _matrices(model).items() if kind and shape[1] % SMALLEST_GROUP]:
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

    def put(name: str, value: Matrix, importance: Tensor | None = None) -> str:
        """Returns the device that it is on."""
        layer, parameter = model.get_submodule(name.rpartition(".")[0]), parameters[name]
        may_be_compact = isinstance(layer, nn.Linear | nn.Embedding | ExpertLinear)
        if rounding := roundings.get(name):
            value = rounding.apply(dense(value), importance)
        if isinstance(value, float8.Float8Matrix):
            is_plain = isinstance(layer, nn.Linear) and dtype != engine.float32 and not spread
            if not (is_plain and float8.has_units(device_of(value))):
                value = float8.as_blocks(value)
        if isinstance(value, Packed) and may_be_compact:
            if spread and isinstance(value, nn.QuantizedMatrix):
                spread.place(value)
            stored = value.words.realize()
            _install(model, name, value, dtype)
        elif keep_narrow and may_be_compact and _is_narrow(weight := dense(value)):
            stored = parameter.data = store(name, weight)
            _install(model, name, parameter, dtype)
        else:
            stored = parameter.data = store(name, dense(value).to(dtype))
        return str(stored.device)

    def take(name: str, importance: Tensor | None = None) -> str:
        engine.empty_cache(device := put(name, read(name), importance))
        return device

    discard(model)
    head = _EMBEDDING if model.config.tied else _HEAD
    layers = {name: model.get_submodule(name.rpartition(".")[0]) for name in roundings}
    probed = [x for x in roundings if roundings[x].is_probed and isinstance(layers[x], nn.Linear)]
    waits = [*probed, head] if head in roundings and roundings[head].is_probed else probed
    devices = [take(name) for name in parameters if name not in waits]
    if not waits:
        return
    # The probe begins with a tied embedding, and ends by telling how to round it.
    if is_tied := _EMBEDDING in waits:
        parameters[head].data = store(head, dense(read(head)).to(dtype))
    paths = [name.removesuffix(".weight") for name in probed if name != head]
    device = devices[0] if devices else device_of(parameters[head])
    importance = probe(model, paths, lambda path, x: take(f"{path}.weight", x), device)
    if is_tied:
        weight, parameters[head].data = parameters[head].detach(), engine.empty(0)
        put(head, weight.to("cpu" if spread else device), importance)
    elif head in waits:
        take(head, importance)


def _is_narrow(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.element_size() == 2


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """One below another. Packed ones stay as they are if they can, and else are rounded finely."""
    if all(isinstance(each, Tensor) for each in matrices):
        return engine.cat(list(map(dense, matrices)))
    packed = [float8.as_blocks(x) if isinstance(x, float8.Float8Matrix) else x for x in matrices]
    plain = [
        x for x in packed if isinstance(x, nn.QuantizedMatrix) and not isinstance(x, Reordered)
    ]
    forms = {each.format for each in plain}
    if len(plain) < len(packed) or len(forms) > 1 or not plain[0].tensor_cuts():
        return INT8.apply(engine.cat(list(map(dense, packed))))
    (rows, inputs), words = plain[0].shape, engine.cat([each.words for each in plain])
    whole = nn.QuantizedMatrix(forms.pop(), (rows * len(plain), inputs), words.device)
    whole.words = words
    return whole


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
    for name, rounding in _choose_roundings(model, kind).items():
        parameter = model.get_parameter(name)
        (rows, inputs), parameter.data = parameter.shape, engine.empty(0)
        _install(model, name, nn.QuantizedMatrix(rounding.form, (rows, inputs)), model.dtype)


def unpack(model: Model, dtype: engine.dtype) -> Model:
    """Turns each packed matrix into a parameter with the same values, in place."""
    users: dict[Packed, list[nn.Module]] = {}
    for layer in model.modules():
        if isinstance(matrix := getattr(layer, "weight", None), Packed):
            users.setdefault(matrix, []).append(layer)
    while users:
        matrix, layers = users.popitem()
        weight = nn.Parameter(matrix.dequantize(dtype).realize())
        for layer in layers:
            layer.weight = weight
    return model


def packed_matrices(model: nn.Module) -> list[Packed]:
    return [each for each in model.modules() if isinstance(each, Packed)]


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
        for kind in KINDS:
            formats[kind] = {name: x.form for name, x in _choose_roundings(model, kind).items()}
        formats[None] = {name: model.published_format(name) for name in parameters}
    return [
        Planned(tuple(each.shape), {kind: forms.get(name) for kind, forms in formats.items()})
        for name, each in parameters.items()
    ]


def _matrices(model: LanguageModel) -> dict[str, tuple[int, ...]]:
    """The shapes of those that may be quantized."""
    shapes = {name: tuple(each.shape) for name, each in model.named_parameters()}
    return {name: x for name, x in shapes.items() if len(x) == 2 and not model.keeps_whole(name)}


def _choose_roundings(model: LanguageModel, kind: str | None) -> dict[str, Rounding]:
    chosen = {
        name: KINDS[kind](_role(model, name), inputs)
        for name, (_, inputs) in _matrices(model).items()
        if kind and not inputs % SMALLEST_GROUP
    }
    return {name: rounding for name, rounding in chosen.items() if rounding}


def _role(model: LanguageModel, name: str) -> Role:
    if name == (_EMBEDDING if model.config.tied else _HEAD):
        return "head"
    if isinstance(model.get_submodule(path := name.removesuffix(".weight")), nn.Embedding):
        return "embedding"
    return "values" if path.endswith(".value") else "other"


def _install(model: LanguageModel, name: str, matrix: Matrix, dtype: engine.dtype) -> None:
    for each in (name, _HEAD) if name == _EMBEDDING and model.config.tied else (name,):
        path = each.removesuffix(".weight")
        old = model.get_submodule(path)
        if isinstance(old, nn.Embedding):
            assert not isinstance(matrix, float8.Float8Matrix)
            replace_layer(model, path, CompactEmbedding(matrix, dtype))
        elif isinstance(old, ExpertLinear):
            assert not isinstance(matrix, float8.Float8Matrix)
            del old.weight
            old.weight = matrix
        else:
            replace_layer(model, path, CompactLinear(matrix, old.bias))
