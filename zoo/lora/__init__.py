"""Low-rank adaptation (Hu et al., 2021), applied from outside to a model's layers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import TypeVar

import engine
from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.lora.layers import LoraLayer, LoraSettings, is_adaptable, with_adapter
from zoo.models import family_of
from zoo.models.base import Model
from zoo.models.decoders.experts import ExpertLinear
from zoo.models.images.interface import ImageModel
from zoo.models.weight_names import WeightNames
from zoo.quantize.layers import dense, replace_layer

__all__ = ["adapt", "merge"]

Module = TypeVar("Module", bound=nn.Module)


def adapt(
    model: Module,
    rank: int,
    alpha: float,
    patterns: Sequence[str] = (),
    *,
    dropout: float = 0.0,
    rank_stabilized: bool = False,
) -> Module:
    """Freezes the model, and gives an adapter to each linear layer that a pattern names.

    Of zoo's own models, a pattern may also be peft's name, such as "q_proj"; with none, the
    family's usual layers are taken. Their classifiers and batch norms go on training.
    """
    chosen, layers = choose_layers(model, patterns), dict(model.named_modules())
    uses = [id(getattr(layer, "weight", None)) for layer in layers.values()]
    if tied := [name for name in chosen if uses.count(id(layers[name].weight)) > 1]:
        raise ZooError(
            f"{tied[0]} shares its weight with another layer, so an adapter there could not be "
            "merged. Leave it out of finetune.lora_layers."
        )
    if rank > (widest := max(min(layers[name].weight.shape[:2]) for name in chosen)):
        raise ZooError(f"a rank of {rank:,} is above the layers' own, {widest:,}. Lower --lora.")
    model.requires_grad_(False)
    for name in whole_layers(model):
        layers[name].requires_grad_()
    settings = LoraSettings(rank, alpha, dropout, rank_stabilized)
    for name in chosen:
        replace_layer(model, name, with_adapter(layers[name], settings))
    return model


def choose_layers(
    model: nn.Module, patterns: Sequence[str], each_must_match: bool = False
) -> list[str]:
    """peft matches the end of a name, and we the whole."""
    whole, is_visual = whole_layers(model), isinstance(model, ImageModel)
    spellings = {
        name: [name]
        for name, layer in model.named_modules()
        if is_adaptable(layer) and (is_visual or not isinstance(layer, nn.Conv2d))
        if not lies_in(name, whole)
    }
    usual: Sequence[str] = ()
    if isinstance(model, Model) and not patterns:
        usual = family_of(model.config).lora_targets
    elif isinstance(model, Model):
        names = family_of(model.config).weight_names(model.config)
        for name, each in spellings.items():
            parts = _peft_name(model, name, names).split(".")
            each += [".".join(parts[start:]) for start in range(len(parts))]

    def matches(pattern: str) -> list[str]:
        return [n for n, each in spellings.items() if any(fnmatchcase(s, pattern) for s in each)]

    chosen = {name for pattern in patterns or usual for name in matches(pattern)}
    idle = [each for each in patterns if not matches(each)]
    if not chosen or (idle and each_must_match):
        raise ZooError(
            f"finetune.lora_layers matches no linear layer with {', '.join(idle) or 'nothing'}. "
            f"They have names such as {', '.join(list(spellings)[:4])}."
        )
    return [name for name in spellings if name in chosen]


def _peft_name(model: nn.Module, name: str, names: WeightNames) -> str:
    """Experts go by the names of a dense block's layers."""
    if isinstance(model.get_submodule(name), ExpertLinear):
        block, _, part = name.rpartition(".")
        return f"{names.module(block)}.{part}_proj"
    return names.module(name)


def whole_layers(model: nn.Module) -> list[str]:
    """Those that train beside the adapters: a head, which is usually new, and batch norms, whose
    statistics follow the data even when they are frozen."""
    if not isinstance(model, Model):
        return []
    norms = (name for name, each in model.named_modules() if isinstance(each, nn.BatchNorm2d))
    return [*getattr(model, "head_layers", ()), *norms]


def lies_in(name: str, layers: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{layer}.") for layer in layers)


def base_weights(model: nn.Module) -> dict[str, Tensor]:
    """Those of an adapted model that training leaves as they are."""
    whole, weights = whole_layers(model), model.state_dict(keep_vars=True)
    return {n: each for n, each in weights.items() if not (is_adapter(n) or lies_in(n, whole))}


def adapted_layers(model: nn.Module) -> dict[str, LoraLayer]:
    return {name: each for name, each in model.named_modules() if isinstance(each, LoraLayer)}


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """Inside, the adapters add nothing."""
    layers = [each for each in adapted_layers(model).values() if each.is_enabled]
    for layer in layers:  # Not by assignment, which `jit` would take for a change to the model.
        vars(layer)["is_enabled"] = False
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["is_enabled"]


def stack(model: nn.Module, earlier: nn.Module) -> bool:
    """Adds the adapters of an `earlier` model, whose merged weights are this one's frozen ones.

    Returns False, with nothing changed, if that has trained some other weight than this one does.
    """
    trained = (name for name, each in earlier.named_parameters() if each.requires_grad)
    if not all(is_adapter(name) or lies_in(name, whole_layers(model)) for name in trained):
        return False
    own, whole = adapted_layers(model), whole_layers(model)
    others = {name: x for name, x in adapted_layers(earlier).items() if not lies_in(name, whole)}
    dropout = next(iter(own.values())).settings.dropout
    for name, layer in (others | own).items():
        layer.join([each[name] for each in (others, own) if name in each], dropout)
        replace_layer(model, name, layer)
    return True


def merge(model: Module) -> Module:
    """Folds the adapters into their layers, in place. A model with none stays as it is."""
    for name, layer in (adapted := adapted_layers(model)).items():
        replace_layer(model, name, layer.merged())
    return model.requires_grad_() if adapted else model


def plain_weights(model: nn.Module, dtype: engine.dtype) -> dict[str, Tensor]:
    """The weights that the model would have with its adapters merged and nothing packed, in
    `dtype`. A tied weight has its first name alone."""
    weights, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not is_adapter(name) and id(tensor) not in seen:
            seen.add(id(tensor))
            name = re.sub(r"(?<=\.weight)\.\w+$", "", name)  # A packed one has parts.
            path, _, part = name.rpartition(".")
            weights[name] = _plain_weight(model.get_submodule(path), part, dtype)
    return weights


def _plain_weight(layer: nn.Module, part: str, dtype: engine.dtype) -> Tensor:
    weight = getattr(layer, part)
    if part == "weight" and isinstance(layer, LoraLayer):
        weight = layer.total(weight, layer.lora_a, layer.lora_b)
    whole = dense(weight).detach()
    return whole.to(dtype) if whole.dtype.is_floating_point else whole


def is_adapter(name: str) -> bool:
    """Whether a state dict's entry of this name belongs to an adapter."""
    return name.endswith((".lora_a", ".lora_b"))
