"""Several adapters over one base, of which each row of a batch takes its own.

A layer's adapters stand side by side, as one adapter of their ranks' sum. A row keeps only its own
part of the narrow product. So a batch is still two plain products, which read each adapter once.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.base import Model
from zoo.models.decoders.experts import ExpertLinear, Routing
from zoo.quantize.layers import replace_layer

BASE = 0  # the number of no adapter

_RANK_STEP = 16  # The ranks' sum is padded to whole matrix instructions.


class Factors(NamedTuple):
    """They add `b @ a` to a layer's weight. Those of experts lie one below another."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], with the adapter's scale in it


class SwitchedLinear(nn.Module):
    numbers: Tensor | None = None  # inside `choosing`

    def __init__(
        self, layer: nn.Module, adapters: Mapping[int, Factors], dtype: engine.dtype, device: str
    ) -> None:
        super().__init__()
        self.layer = layer
        owners = [number for number, each in adapters.items() for _ in range(each.b.shape[1])]
        spare = -len(owners) % _RANK_STEP
        by_expert = [each.a.unflatten(0, (-1, each.b.shape[1])) for each in adapters.values()]
        a = F.pad(engine.cat(by_expert, dim=1), (0, 0, 0, spare)).flatten(0, 1)
        b = F.pad(engine.cat([each.b for each in adapters.values()], dim=1), (0, spare))
        numbers = engine.tensor(owners + [-1] * spare, dtype=engine.int32, device=a.device)
        for name, value in (("a", a.to(dtype)), ("b", b.to(dtype)), ("owners", numbers)):
            self.register_buffer(name, value.to(device).contiguous().realize(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if (numbers := self.numbers) is None:
            return self.layer(x)
        is_own = numbers.reshape(*numbers.shape, *[1] * (x.ndim - numbers.ndim)) == self.owners
        return self.layer(x) + F.linear(engine.where(is_own, F.linear(x, self.a), 0.0), self.b)


class SwitchedExperts(SwitchedLinear):
    def forward(self, rows: Tensor, routing: Routing) -> Tensor:  # type: ignore[override]
        if (numbers := self.numbers) is None:
            return self.layer(rows, routing)
        is_own = routing.rows_of(numbers.reshape(len(numbers), -1, 1)) == self.owners
        narrow = engine.where(is_own, routing.multiply(rows, self.a), 0.0)
        return self.layer(rows, routing) + routing.multiply(narrow, self.b)


def install(model: Model, adapters: Sequence[Mapping[str, Factors]]) -> None:
    """Each adapter has its factors by the layers' names. The first gets the number 1."""
    dtype, device = model.dtype, str(model.device)
    for name in dict.fromkeys(name for adapter in adapters for name in adapter):
        own = {number: each[name] for number, each in enumerate(adapters, 1) if name in each}
        layer = model.get_submodule(name)
        kind = SwitchedExperts if isinstance(layer, ExpertLinear) else SwitchedLinear
        replace_layer(model, name, kind(layer, own, dtype, device))


@contextmanager
def choosing(model: nn.Module, numbers: Tensor) -> Iterator[None]:
    """Inside, each row takes the adapter of its number. `numbers` is [batch] or [batch, time]."""
    layers = [each for each in model.modules() if isinstance(each, SwitchedLinear)]
    for layer in layers:  # Not by assignment, which `jit` would take for a change to the model.
        vars(layer)["numbers"] = numbers
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["numbers"]
