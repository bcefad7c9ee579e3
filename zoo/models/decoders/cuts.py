"""How the "tensor" strategy splits a language model's layers (Shoeybi et al., 2019).

A layer that is split by its outputs feeds one that is split by its inputs, so only the second's
result is exchanged. A packed matrix says by itself how it is split.
"""

from engine import Tensor, nn

Cuts = list[tuple[Tensor, nn.Cut]]


def by_outputs(layer: nn.Module, unit: int = 1, runs: int = 1) -> Cuts:
    tensors = layer.weight, getattr(layer, "bias", None)
    return [(each, nn.Cut(0, unit, runs)) for each in tensors if isinstance(each, Tensor)]


def by_inputs(layer: nn.Module, unit: int = 1) -> Cuts:
    return [(layer.weight, nn.Cut(1, unit))] if isinstance(layer.weight, Tensor) else []
