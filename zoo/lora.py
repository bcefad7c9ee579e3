"""Low-rank adaptation (Hu et al., 2021), applied from outside to a model's linear layers."""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.errors import ZooError
from zoo.quantize.layers import CompactLinear, Matrix, dense, device_of, multiply, replace_layer

__all__ = ["adapt", "merge"]

Model = TypeVar("Model", bound=nn.Module)


class LoraLinear(nn.Module):
    """A linear layer whose weight is `weight + scale * lora_b @ lora_a`. At first that adds zero.

    The layer's own weight and bias keep their names in the state dict.
    """

    def __init__(self, layer: nn.Linear | CompactLinear, rank: int, scale: float) -> None:
        super().__init__()
        self.weight, self.scale = layer.weight, scale
        self._compact = isinstance(layer, CompactLinear)
        self.register_parameter("bias", layer.bias)
        (outputs, inputs), device = layer.weight.shape, device_of(layer.weight)
        self.lora_a = nn.Parameter(engine.empty(rank, inputs, device=device))
        self.lora_b = nn.Parameter(engine.zeros(outputs, rank, device=device))
        bound = 1 / math.sqrt(inputs)
        nn.init.uniform_(self.lora_a, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        change = F.linear(F.linear(x, self.lora_a) * self.scale, self.lora_b)
        product: Callable[..., Tensor] = multiply if self._compact else F.linear
        return product(x, self.weight, self.bias) + change

    def merged(self) -> nn.Module:
        """The sum is rounded once to the weight's dtype. Packed weights would round the adapter
        away, so over those it stays apart."""
        if isinstance(self.weight, nn.QuantizedMatrix):
            return self
        outputs, inputs = self.weight.shape
        layer = nn.Linear(inputs, outputs, bias=False, device=self.weight.device)
        total = add_adapter(self.weight, self.lora_a, self.lora_b, self.scale)
        layer.weight, layer.bias = nn.Parameter(total.to(self.weight.dtype)), self.bias
        return CompactLinear(layer.weight, layer.bias) if self._compact else layer


def add_adapter(weight: Matrix, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
    """In float32."""
    with engine.no_grad():
        return dense(weight).float() + scale * (lora_b.float() @ lora_a.float())


def adapt(model: Model, rank: int, alpha: float, patterns: Sequence[str]) -> Model:
    """Freezes the model, and gives an adapter to each linear layer that a pattern names."""
    layers = dict(model.named_modules())
    linear = {n: each for n, each in layers.items() if isinstance(each, nn.Linear | CompactLinear)}
    chosen = [name for name in linear if any(fnmatchcase(name, each) for each in patterns)]
    if not chosen:
        raise ZooError(
            f"finetune.lora_layers matches no linear layer. They have names such as "
            f"{', '.join(list(linear)[:4])}."
        )
    uses = [id(getattr(layer, "weight", None)) for layer in layers.values()]
    if tied := [name for name in chosen if uses.count(id(linear[name].weight)) > 1]:
        raise ZooError(
            f"{tied[0]} shares its weight with another layer, so an adapter there could not be "
            "merged. Leave it out of finetune.lora_layers."
        )
    if rank > (widest := max(min(linear[name].weight.shape) for name in chosen)):
        raise ZooError(f"a rank of {rank:,} is above the layers' own, {widest:,}. Lower --lora.")
    model.requires_grad_(False)
    for name in chosen:
        replace_layer(model, name, LoraLinear(linear[name], rank, alpha / rank))
    return model


def merge(model: Model) -> Model:
    """Folds the adapters into their layers, in place. A model with none stays as it is."""
    adapted = {name: each for name, each in model.named_modules() if isinstance(each, LoraLinear)}
    for name, layer in adapted.items():
        replace_layer(model, name, layer.merged().train(layer.training))
    return model.requires_grad_() if adapted else model


def plain_weights(model: nn.Module, dtype: engine.dtype) -> dict[str, Tensor]:
    """The weights that the model would have with its adapters merged and nothing packed, in
    `dtype`. A tied weight has its first name alone."""
    weights, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not is_adapter(name) and id(tensor) not in seen:
            seen.add(id(tensor))
            path, _, part = (name := name.removesuffix(".words")).rpartition(".")
            weights[name] = _plain_weight(model.get_submodule(path), part, dtype)
    return weights


def _plain_weight(layer: nn.Module, part: str, dtype: engine.dtype) -> Tensor:
    weight = getattr(layer, part)
    if part == "weight" and isinstance(layer, LoraLinear):
        weight = add_adapter(weight, layer.lora_a, layer.lora_b, layer.scale)
    whole = dense(weight).detach()
    return whole.to(dtype) if whole.dtype.is_floating_point else whole


def is_adapter(name: str) -> bool:
    """Whether a state dict's entry of this name belongs to an adapter."""
    return name.endswith((".lora_a", ".lora_b"))
