"""Matrices that are rounded to 16 bits once, where autocast would round them at each use."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import engine
from engine import Tensor, nn
from zoo.lora.layers import LoraExperts, LoraLinear
from zoo.models.decoders.experts import ExpertLinear
from zoo.models.decoders.interface import LanguageModel

_PRODUCTS = nn.Linear, ExpertLinear, LoraLinear, LoraExperts


def rounded_layers(model: LanguageModel, dtype: engine.dtype) -> dict[str, nn.Module]:
    """Those whose float32 `weight` autocast would round."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, _PRODUCTS)
        and isinstance(layer.weight, Tensor)
        and layer.weight.dtype.itemsize > dtype.itemsize
        and not model.keeps_whole(f"{name}.weight")
    }


class Rounded:
    """Its `model` shares all other tensors with the original. Its own matrices take memory only
    within `current`, as the rounded ones of a training step do only within that step."""

    def __init__(self, original: LanguageModel, dtype: engine.dtype) -> None:
        shared = {id(each): each for each in (*original.parameters(), *original.buffers())}
        self.model, self._dtype = copy.deepcopy(original, shared), dtype
        self._nothing = engine.zeros(0, 0, dtype=dtype, device=original.device)
        self._pairs: list[tuple[Tensor, Tensor]] = []
        for layer in rounded_layers(self.model, dtype).values():
            self._pairs.append((layer.weight, own := nn.Parameter(self._nothing, False)))
            layer.weight = own

    @contextmanager
    def current(self) -> Iterator[None]:
        try:
            for original, own in self._pairs:
                own.data = original.detach().to(self._dtype)
            engine.realize(*(own for _, own in self._pairs))
            yield
        finally:
            for _, own in self._pairs:
                own.data = self._nothing
