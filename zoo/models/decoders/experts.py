"""A mixture of experts (Shazeer et al., 2017): each token goes through a few feed-forward layers.

No token is dropped and no expert is padded. Every shape is fixed, and only the products' extents
follow the routing, so one plan serves them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.models.decoders.cuts import Cuts, by_inputs, by_outputs

Matrix = Tensor | nn.QuantizedMatrix
Activation = Callable[[Tensor, Tensor], Tensor]  # of the gate's outputs and the up projection's


@dataclass(frozen=True)
class Mixture:
    experts: int
    chosen: int  # for each token
    hidden: int  # each expert's width
    normalized: bool = True  # whether the weights of the chosen experts sum to 1
    bias: bool = False
    jitter: float = 0.0  # In training, inputs are scaled at random by up to this share.

    def __post_init__(self) -> None:
        if self.chosen > self.experts:
            raise ValueError(
                f"chosen_experts (num_experts_per_tok) is {self.chosen}, of only {self.experts}"
            )


class Routing(NamedTuple):
    """Which token each row is of. The rows [parts, rows, width] are sorted by expert."""

    ends: Tensor  # [parts, experts], of each one's rows
    sources: Tensor  # [parts, rows], among the part's tokens
    tokens: tuple[int, int]  # the batch's rows, and their length
    sets: int = 1  # So many parts in a row have the same tokens, and each a share of the experts.

    def rows_of(self, values: Tensor) -> Tensor:
        """Of values [batch, time, width], or of such as broadcast to that."""
        shape = len(self.ends) // self.sets, -1, values.shape[2]
        by_part = _for_each(values.expand(*self.tokens, -1).reshape(shape), self.sets)
        return by_part.take_along_dim(self.sources[..., None], 1)

    def multiply(self, rows: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """As `F.linear` with each row's own expert's part of the matrix and the bias."""
        by_expert = self.sets * self.ends.shape[1], -1
        bias = None if bias is None else bias.unflatten(0, by_expert)
        if isinstance(matrix, nn.QuantizedMatrix):
            return matrix.grouped(rows, self.ends, bias)
        matrices = matrix.to(rows.dtype).unflatten(0, by_expert).transpose(1, 2)
        if self.sets > 1:
            matrices, bias = self._in_turn(matrices), None if bias is None else self._in_turn(bias)
        return F.grouped_mm(rows, matrices, offs=self.ends, bias=bias)

    def _in_turn(self, by_expert: Tensor) -> Tensor:
        """For each part, those of its own set."""
        sets = by_expert.unflatten(0, (self.sets, -1))
        return sets.expand(len(self.ends) // self.sets, *sets.shape).flatten(0, 1)


def _for_each(parts: Tensor, sets: int) -> Tensor:
    return parts if sets == 1 else parts[:, None].expand(-1, sets, -1, -1).flatten(0, 1)


class ExpertLinear(nn.Module):
    """A linear layer for each expert. Their matrices lie one below another, so that they are
    stored, packed and sharded as one matrix is."""

    def __init__(self, experts: int, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.experts = experts
        self.weight: Matrix = nn.Parameter(engine.empty(experts * outputs, inputs))
        self.bias = nn.Parameter(engine.empty(experts * outputs)) if bias else None

    def forward(self, rows: Tensor, routing: Routing) -> Tensor:
        return routing.multiply(rows, self.weight, self.bias)


class Experts(nn.Module):
    def __init__(self, width: int, mixture: Mixture, activation: Activation) -> None:
        super().__init__()
        self.count, self.activation = mixture.experts, activation
        self.parts = 1  # of a batch, each of which is sorted by itself
        self.sets = 1  # of experts, each of which takes its own tokens from every part
        self.gate = ExpertLinear(self.count, width, mixture.hidden, mixture.bias)
        self.up = ExpertLinear(self.count, width, mixture.hidden, mixture.bias)
        self.down = ExpertLinear(self.count, mixture.hidden, width, mixture.bias)

    def tensor_cuts(self) -> Cuts:
        """Unless each device has a set of whole experts, it has a part of every one, so that they
        share the work under any routing."""
        if self.sets > 1:
            layers = self.gate, self.up, self.down
            return [
                x for layer in layers for x in by_outputs(layer, layer.weight.shape[0] // self.sets)
            ]
        widening = by_outputs(self.gate, runs=self.count) + by_outputs(self.up, runs=self.count)
        return widening + by_inputs(self.down)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are [batch, time, chosen experts]."""
        parts = 1 if len(x) % self.parts else self.parts
        chosen, weights = (each.reshape(parts, -1, each.shape[2]) for each in (chosen, weights))
        own = self.count // self.sets
        if self.sets > 1:  # Another set's choice becomes `own`, which sorts last and gives zeros.
            chosen, weights = _for_each(chosen, self.sets), _for_each(weights, self.sets)
            firsts = engine.arange(len(chosen), device=x.device) % self.sets * own
            chosen = chosen - firsts[:, None, None]
            chosen = chosen.masked_fill((chosen < 0) | (chosen >= own), own)
        places, ends = _sort_by_expert(chosen, own + (self.sets > 1))
        choices = engine.arange(places.shape[1], device=x.device).expand_as(places)
        sources = engine.zeros_like(places).scatter(1, places, choices // chosen.shape[2])
        routing = Routing(ends[:, :own], sources, (x.shape[0], x.shape[1]), self.sets)
        rows = routing.rows_of(x)
        rows = self.down(self.activation(self.gate(rows, routing), self.up(rows, routing)), routing)
        rows = rows.take_along_dim(places[..., None], 1).unflatten(1, chosen.shape[1:])
        mixed = (rows * weights[..., None]).sum(2).to(rows.dtype)
        return (mixed.unflatten(0, (parts, -1)).sum(1) if self.sets > 1 else mixed).reshape(x.shape)


def sort_in_parts(model: nn.Module, parts: int) -> None:
    """For a batch whose rows lie on several devices, so that each keeps its own tokens."""
    for layer in model.modules():
        if isinstance(layer, Experts):
            layer.parts = parts


def keep_experts_whole(model: nn.Module, devices: int) -> None:
    """Before it is sharded. Packed experts are split by whole ones anyway."""
    if not (layers := [each for each in model.modules() if isinstance(each, Experts)]):
        raise ZooError("this model has no experts to share out. Leave out --expert-parallel.")
    for layer in layers:
        if layer.count % devices:
            raise ZooError(
                f"{layer.count} experts cannot be shared equally by {devices} devices. Choose "
                "another --tensor-parallel, or leave out --expert-parallel."
            )
        layer.sets = devices if isinstance(layer.gate.weight, Tensor) else 1


def _sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """A counting sort of each part. Gives each choice's row, and where each expert's rows end."""
    so_far = _times_chosen(chosen, experts).cumsum(1)
    counts = so_far[:, -1:]
    ends = counts.cumsum(2)
    return (ends - counts + so_far - 1).gather(2, chosen).flatten(1), ends[:, 0]


def _times_chosen(chosen: Tensor, experts: int) -> Tensor:
    return (chosen[..., None] == engine.arange(experts, device=chosen.device)).sum(-2)


class Router(nn.Module):
    """It works in float32, since a rounded score would choose another expert."""

    def __init__(self, width: int, mixture: Mixture) -> None:
        super().__init__()
        self.mixture = mixture
        self.weight = nn.Parameter(engine.empty(mixture.experts, width))
        self.bias = nn.Parameter(engine.empty(mixture.experts)) if mixture.bias else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the chosen experts and their weights."""
        with engine.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), self.weight.float())
        logits = logits if self.bias is None else logits + self.bias
        best, chosen = logits.topk(self.mixture.chosen)
        if self.mixture.normalized:
            return logits, chosen, best.softmax(-1)
        return logits, chosen, logits.softmax(-1).gather(-1, chosen)


class SparseFeedForward(nn.Module):
    def __init__(self, width: int, mixture: Mixture, activation: Activation) -> None:
        super().__init__()
        self.jitter = mixture.jitter
        self.router = Router(width, mixture)
        self.experts = Experts(width, mixture, activation)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives the router's logits."""
        if self.jitter and self.training:
            x = x * (1 + self.jitter * (2 * engine.rand_like(x) - 1))
        logits, chosen, weights = self.router(x)
        return self.experts(x, chosen, weights), logits


def balance_loss(router_logits: Sequence[Tensor], chosen: int, real: Tensor) -> Tensor:
    """Of Fedus et al. (2021), with all blocks' tokens pooled as in transformers. It equals `chosen`
    when the experts have equal shares of the `real` tokens, and grows as they part."""
    experts, counted = router_logits[0].shape[-1], real[..., None]
    times = sum(_times_chosen(each.topk(chosen)[1], experts) for each in router_logits)
    probabilities = sum(each.softmax(-1) for each in router_logits)
    count = (len(router_logits) * real.sum()).clamp(min=1)
    shares, means = ((counted * each).sum((0, 1)) / count for each in (times, probabilities))
    return experts * (shares * means).sum()
