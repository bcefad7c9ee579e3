"""Low-rank adaptation (Hu et al., 2021), applied from outside to a model's linear layers."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.errors import ZooError

Model = TypeVar("Model", bound=nn.Module)


class LoraLinear(nn.Module):
    """A linear layer whose weight is `weight + scale * lora_b @ lora_a`. At first that adds zero.

    The layer's own weight and bias keep their names in the state dict.
    """

    def __init__(self, layer: nn.Linear, rank: int, scale: float) -> None:
        super().__init__()
        self.weight, self.scale = layer.weight, scale
        self.register_parameter("bias", layer.bias)
        device, bound = layer.weight.device, 1 / math.sqrt(layer.in_features)
        self.lora_a = nn.Parameter(engine.empty(rank, layer.in_features, device=device))
        self.lora_b = nn.Parameter(engine.zeros(layer.out_features, rank, device=device))
        nn.init.uniform_(self.lora_a, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        change = F.linear(F.linear(x, self.lora_a) * self.scale, self.lora_b)
        return F.linear(x, self.weight, self.bias) + change

    def merged(self) -> nn.Linear:
        """The sum is taken in float32, and rounded once to the weight's dtype."""
        outputs, inputs = self.weight.shape
        layer = nn.Linear(inputs, outputs, bias=False, device=self.weight.device)
        with engine.no_grad():
            total = self.weight.float() + self.scale * (self.lora_b.float() @ self.lora_a.float())
        layer.weight, layer.bias = nn.Parameter(total.to(self.weight.dtype)), self.bias
        return layer


def adapt(model: Model, rank: int, alpha: float, patterns: Sequence[str]) -> Model:
    """Freezes the model, and gives an adapter to each linear layer that a pattern names."""
    linear = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    chosen = [name for name in linear if any(fnmatchcase(name, each) for each in patterns)]
    if not chosen:
        raise ZooError(
            f"finetune.lora_layers matches no linear layer. They have names such as "
            f"{', '.join(list(linear)[:4])}."
        )
    uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    if tied := [name for name in chosen if uses.count(id(linear[name].weight)) > 1]:
        raise ZooError(
            f"{tied[0]} shares its weight with another layer, so an adapter there could not be "
            "merged. Leave it out of finetune.lora_layers."
        )
    if rank > (widest := max(min(linear[name].weight.shape) for name in chosen)):
        raise ZooError(f"a rank of {rank:,} is above the layers' own, {widest:,}. Lower --lora.")
    model.requires_grad_(False)
    for name in chosen:
        _replace(model, name, LoraLinear(linear[name], rank, alpha / rank))
    return model


def merge(model: Model) -> Model:
    """Folds every adapter into its layer, in place. A model with none stays as it is."""
    adapted = {name: each for name, each in model.named_modules() if isinstance(each, LoraLinear)}
    for name, layer in adapted.items():
        _replace(model, name, layer.merged().train(layer.training))
    return model.requires_grad_() if adapted else model


def is_adapter(name: str) -> bool:
    """Whether a state dict's entry of this name belongs to an adapter."""
    return name.endswith((".lora_a", ".lora_b"))


def _replace(model: nn.Module, name: str, layer: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    setattr(model.get_submodule(parent), child, layer)
