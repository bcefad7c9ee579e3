"""Builds the model that an adapter's folder stands for, out of its base's layers."""

from typing import Any, cast

import engine
from engine import Tensor, nn
from zoo import hub, lora
from zoo.devices.placement import Placement
from zoo.hub.adapters import Adapter
from zoo.lora.layers import with_adapter
from zoo.models import family_of
from zoo.models.base import Model
from zoo.quantize.layers import replace_layer
from zoo.quantize.models import discard, fill, unpack
from zoo.runs import checkpoint


def apply_adapter(adapter: Adapter, base: Model, placement: Placement) -> Model:
    """The adapters stay apart. What peft would train requires gradients, and nothing else."""
    model, dtype = hub.outline(adapter.config), base.dtype
    discard(model)
    if lora.adapted_layers(base):
        lora.merge(unpack(base, dtype))
    replaced = {name.removesuffix(".weight") for name in adapter.whole if name.endswith(".weight")}
    follows = getattr(model.config, "tied", False) and "embedding" in replaced
    _take_layers(model, base, replaced | ({"head"} if follows else set()))
    model.requires_grad_(False)
    if getattr(base.config, "tied", False) and not model.config.tied:
        _untie(model)
    names = family_of(model.config).weight_names(model.config)
    for name, entry in adapter.whole.items():
        value = entry.read(placement.staging).to(placement.device)
        value = value.t() if names.tensor(name).endswith(names.transposed) else value
        _put(model, name, value.to(dtype) if value.dtype.is_floating_point else value)
    if follows:
        model.head.weight = model.embedding.weight
    with hub.keeping_random_state():
        for name, settings in adapter.layers.items():
            replace_layer(model, name, with_adapter(model.get_submodule(name), settings).to(dtype))
    factors = {n: p for n, p in model.named_parameters() if n in adapter.factors}
    stored = {name: read(placement.staging) for name, read in adapter.factors.items()}
    checkpoint.restore(factors, stored, adapter.base)
    return model.eval()


def pack_merged(model: Any, kind: str, dtype: engine.dtype, placement: Placement) -> Model:
    """A new model, of the sums of this one's weights and adapters, quantized."""
    weights, packed = dict(lora.merge(unpack(model, dtype)).state_dict()), hub.outline(model.config)
    fill(packed, lambda name: weights.pop(name).detach(), dtype, kind, placement=placement)
    return cast(Model, packed)


def _take_layers(model: nn.Module, base: Any, replaced: set[str], path: str = "") -> None:
    """Whole, as the base has them, packed or not. Those around a `replaced` one stay our own."""
    own = (*model.named_parameters(recurse=False), *model.named_buffers(recurse=False))
    for name, _ in own:
        if isinstance(tensor := getattr(base, name, None), Tensor):
            setattr(model, name, tensor)
    for name, layer in list(model.named_children()):
        old, inner = getattr(base, name, None), path + name
        if any(lora.lies_in(each, [inner]) for each in replaced):
            _take_layers(layer, old, replaced, f"{inner}.")
        elif old is not None and not isinstance(layer, nn.Dropout):  # A head has its own rate.
            setattr(model, name, old)


def _untie(model: Model) -> None:
    """A packed matrix never changes, so it can stay shared."""
    head, embedding = model.head, model.embedding
    if head.weight is embedding.weight and isinstance(head.weight, Tensor):
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)


def _put(model: nn.Module, name: str, value: Tensor) -> None:
    path, _, part = name.rpartition(".")
    layer, value = model.get_submodule(path), value.contiguous().realize()
    is_parameter = isinstance(getattr(layer, part), nn.Parameter)
    setattr(layer, part, nn.Parameter(value) if is_parameter else value)
