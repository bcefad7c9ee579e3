"""Layers whose weight is `weight + scale * lora_b @ lora_a`. At first that adds zero.

A layer's own weight and bias keep their names in the state dict.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.decoders.experts import ExpertLinear, Routing
from zoo.quantize.layers import CompactLinear, Matrix, dense, device_of, multiply


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    dropout: float = 0.0  # of the adapter's input
    rank_stabilized: bool = False  # (Kalajdzievski, 2023)

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)


class LoraLayer(nn.Module):
    is_enabled = True

    def __init__(self, layer: nn.Module, settings: LoraSettings, experts: int = 1) -> None:
        """The factors of several `experts` lie one below another, as their weights do."""
        super().__init__()
        self.experts = experts
        self.settings, self.scale, rank = settings, settings.scale, settings.rank
        self.weight = layer.weight
        self.register_parameter("bias", layer.bias)
        (outputs, *inputs), device = layer.weight.shape, device_of(layer.weight)
        self.lora_a = nn.Parameter(engine.empty(experts * rank, *inputs, device=device))
        window = [1] * len(inputs[1:])
        self.lora_b = nn.Parameter(engine.zeros(outputs, rank, *window, device=device))
        self.dropout = nn.Dropout(settings.dropout)
        bound = 1 / math.sqrt(math.prod(inputs))
        nn.init.uniform_(self.lora_a, -bound, bound)
        self.train(layer.training)

    def by_expert(self, factor: Tensor) -> Tensor:
        """As [experts, outputs, inputs]."""
        return factor.flatten(1).unflatten(0, (self.experts, -1))

    def total(self, weight: Matrix, lora_a: Tensor, lora_b: Tensor) -> Tensor:
        """A weight with its adapter added, in float32."""
        with engine.no_grad():
            change = self.by_expert(lora_b.float()) @ self.by_expert(lora_a.float())
            return dense(weight).float() + self.scale * change.reshape(weight.shape)

    def join(self, layers: Sequence["LoraLayer"], dropout: float) -> None:
        """Take the sum of their adapters, as one of their ranks' sum."""
        firsts = [x.lora_a.unflatten(0, (self.experts, -1)) for x in layers]
        with engine.no_grad():
            self.lora_a = nn.Parameter(engine.cat(firsts, 1).flatten(0, 1))
            self.lora_b = nn.Parameter(engine.cat([x.scale * x.lora_b for x in layers], 1))
        rank = self.lora_b.shape[1]
        self.settings, self.scale = LoraSettings(rank, rank, dropout), 1.0

    def merged(self) -> nn.Module:
        """The sum is rounded once to the weight's dtype. Packed weights would round the adapter
        away, so over those it stays apart."""
        if not isinstance(self.weight, Tensor):
            return self
        total = self.total(self.weight, self.lora_a, self.lora_b)
        return self._plain(nn.Parameter(total.to(self.weight.dtype))).train(self.training)

    def _plain(self, weight: nn.Parameter) -> nn.Module:
        raise NotImplementedError


class LoraLinear(LoraLayer):
    def __init__(self, layer: nn.Module, settings: LoraSettings) -> None:
        super().__init__(layer, settings)
        self._compact = isinstance(layer, CompactLinear)

    def forward(self, x: Tensor) -> Tensor:
        product: Callable[..., Tensor] = multiply if self._compact else F.linear
        if not self.is_enabled:
            return product(x, self.weight, self.bias)
        change = F.linear(F.linear(self.dropout(x), self.lora_a) * self.scale, self.lora_b)
        return product(x, self.weight, self.bias) + change

    def _plain(self, weight: nn.Parameter) -> nn.Module:
        if self._compact:
            return CompactLinear(weight, self.bias)
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device=weight.device)
        layer.weight, layer.bias = weight, self.bias
        return layer


class LoraConv2d(LoraLayer):
    """`lora_a` is a convolution like the layer's own, and `lora_b` one of 1×1."""

    def __init__(self, layer: nn.Conv2d, settings: LoraSettings) -> None:
        super().__init__(layer, settings)
        self._geometry = layer.stride, layer.padding, layer.dilation

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_enabled:
            return F.conv2d(x, self.weight, self.bias, *self._geometry)
        narrow = F.conv2d(self.dropout(x), self.lora_a, None, *self._geometry)
        change = F.conv2d(narrow * self.scale, self.lora_b)
        return F.conv2d(x, self.weight, self.bias, *self._geometry) + change

    def _plain(self, weight: nn.Parameter) -> nn.Module:
        outputs, inputs, *window = weight.shape
        layer = nn.Conv2d(inputs, outputs, window, *self._geometry, bias=False)
        layer.weight, layer.bias = weight, self.bias
        return layer


class LoraExperts(LoraLayer):
    """Each expert has an adapter of its own, which sees only that expert's rows."""

    def __init__(self, layer: ExpertLinear, settings: LoraSettings) -> None:
        super().__init__(layer, settings, layer.experts)

    def forward(self, rows: Tensor, routing: Routing) -> Tensor:
        result = routing.multiply(rows, self.weight, self.bias)
        if not self.is_enabled:
            return result
        narrow = routing.multiply(self.dropout(rows), self.lora_a)
        return result + routing.multiply(narrow * self.scale, self.lora_b)

    def _plain(self, weight: nn.Parameter) -> nn.Module:
        layer = ExpertLinear(self.experts, 0, 0, bias=False)
        layer.weight, layer.bias = weight, self.bias
        return layer


def is_adaptable(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d):
        return layer.groups == 1 and layer.padding_mode == "zeros"
    return isinstance(layer, nn.Linear | CompactLinear | ExpertLinear)


def with_adapter(layer: nn.Module, settings: LoraSettings) -> LoraLayer:
    if isinstance(layer, nn.Conv2d):
        return LoraConv2d(layer, settings)
    if isinstance(layer, ExpertLinear):
        return LoraExperts(layer, settings)
    return LoraLinear(layer, settings)
