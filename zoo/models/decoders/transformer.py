"""The decoder that most families share: rotary positions, grouped queries, RMS norm and a gated
feed-forward layer. Each block follows its `Layout`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.decoders.attention import Positions, attend
from zoo.models.decoders.caches import Cache, LayerCache
from zoo.models.decoders.cuts import Cuts, by_inputs, by_outputs
from zoo.models.decoders.experts import SparseFeedForward, balance_loss
from zoo.models.decoders.initialization import initialize
from zoo.models.decoders.interface import Hidden, LanguageModel
from zoo.models.decoders.transformer_config import Layout, TransformerConfig

MakeNorm = Callable[[int], nn.Module]  # for features of this width


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return (cap * (logits.float() / cap).tanh()).to(logits.dtype) if cap else logits


class OffsetRMSNorm(nn.Module):
    """Its gain is 1 + weight, so that weight decay draws the gain to 1."""

    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(engine.zeros(width)), epsilon

    def forward(self, x: Tensor) -> Tensor:
        gain = 1 + self.weight.float()
        return F.rms_norm(x.float(), gain.shape, gain, self.epsilon).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig, layout: Layout, norm: MakeNorm) -> None:
        super().__init__()
        self.layout, self.dropout = layout, config.attention_dropout
        queries, keys = (n * layout.head_size for n in (config.heads, layout.key_value_heads))
        self.unit = queries // layout.key_value_heads  # the features that share a key-value head
        self.add_projections(config.width, queries, keys)
        self.output = nn.Linear(queries, config.width, layout.output_bias)
        if layout.query_key_norm:
            is_joint = layout.query_key_norm == "all heads"
            self.query_norm = norm(queries if is_joint else layout.head_size)
            self.key_norm = norm(keys if is_joint else layout.head_size)
        self.sinks = nn.Parameter(engine.zeros(config.heads)) if layout.sinks else None

    def add_projections(self, width: int, queries: int, keys: int) -> None:
        self.query = nn.Linear(width, queries, self.layout.input_bias)
        self.key = nn.Linear(width, keys, self.layout.input_bias)
        self.value = nn.Linear(width, keys, self.layout.input_bias)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.query(x), self.key(x), self.value(x)

    def tensor_cuts(self) -> Cuts:
        size = self.layout.head_size
        shared = by_outputs(self.key, size) + by_outputs(self.value, size)
        return by_outputs(self.query, self.unit) + shared + by_inputs(self.output, self.unit)

    def forward(self, x: Tensor, positions: Positions, cache: LayerCache | None) -> Tensor:
        return self.output(self.mix(*self.project(x), positions, cache))

    def mix(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        positions: Positions,
        cache: LayerCache | None,
    ) -> Tensor:
        layout = self.layout
        if layout.query_key_norm == "all heads":
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys, values = map(self.split_heads, (queries, keys, values))
        if layout.query_key_norm == "each head":
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if layout.rope:
            rotate = positions.rotations[layout.rope]
            queries, keys = rotate(queries), rotate(keys)
        return attend(queries, keys.to(values.dtype), values, positions, cache, **self.scoring())

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self.layout.head_size))

    def scoring(self) -> dict[str, Any]:
        layout, dropout = self.layout, self.dropout if self.training else 0.0
        scores = {"scale": layout.scale, "softcap": layout.score_cap, "sinks": self.sinks}
        return {**scores, "window": layout.window, "dropout": dropout}


class FeedForward(nn.Module):
    def __init__(self, width: int, layout: Layout) -> None:
        super().__init__()
        self.activation = layout.activation
        self.gate = nn.Linear(width, layout.hidden, layout.feed_forward_bias)
        self.up = nn.Linear(width, layout.hidden, layout.feed_forward_bias)
        self.down = nn.Linear(layout.hidden, width, layout.feed_forward_bias)

    def tensor_cuts(self) -> Cuts:
        return by_outputs(self.gate) + by_outputs(self.up) + by_inputs(self.down)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x), self.up(x)))


class DecoderLayer(nn.Module):
    def __init__(
        self,
        width: int,
        layout: Layout,
        norm: MakeNorm,
        attention: nn.Module,
        feed_forward: nn.Module,
    ) -> None:
        super().__init__()

        def norm_if(wanted: bool) -> nn.Module:
            return norm(width) if wanted else nn.Identity()

        self.layout = layout
        self.attention_norm = norm_if(layout.norm_before)
        self.attention = attention
        self.post_attention_norm = norm_if(layout.norm_after)
        self.feed_forward_norm = norm_if(layout.norm_before)
        self.feed_forward = feed_forward
        self.post_feed_forward_norm = norm_if(layout.norm_after)
        self.dropout = nn.Dropout(layout.dropout)

    def forward(
        self, x: Tensor, positions: Positions, cache: LayerCache | None
    ) -> tuple[Tensor, Tensor | None]:
        """Also gives the router's logits, if there are experts."""
        mixed = self.attention(self.attention_norm(x), positions, cache)
        x = x + self._weighted(self.post_attention_norm(mixed))
        result = self.feed_forward(self.feed_forward_norm(x))
        change, router_logits = result if self.layout.mixture else (result, None)
        return x + self._weighted(self.post_feed_forward_norm(change)), router_logits

    def _weighted(self, branch: Tensor) -> Tensor:
        scale = self.layout.branch_scale
        return self.dropout(branch if scale == 1 else scale * branch)


class Transformer(LanguageModel):
    """A family with parts of its own overrides the methods that make them."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocabulary, config.width, config.padding_token)
        self.blocks = nn.ModuleList(map(self.make_block, range(config.layers)))
        self.norm = self.make_norm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        if config.tied:
            self.head.weight = self.embedding.weight
        self.initialize()

    def initialize(self) -> None:
        initialize(self, self.config.layers)

    def make_norm(self, width: int) -> nn.Module:
        return nn.RMSNorm(width, self.config.norm_epsilon)

    def make_attention(self, number: int) -> nn.Module:
        return Attention(self.config, self.config.layouts[number], self.make_norm)

    def make_feed_forward(self, layout: Layout) -> nn.Module:
        if layout.mixture:
            return SparseFeedForward(self.config.width, layout.mixture, layout.activation)
        return FeedForward(self.config.width, layout)

    def make_block(self, number: int) -> nn.Module:
        layout = self.config.layouts[number]
        branches = self.make_attention(number), self.make_feed_forward(layout)
        return DecoderLayer(self.config.width, layout, self.make_norm, *branches)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens)

    def with_rotations(self, positions: Positions, cache: Cache | None) -> Positions:
        numbers = positions.numbers
        lengths = cache.lengths if cache else numbers.amax((0, 1), keepdim=True) + 1
        rotations = {rope: rope.rotation(numbers, lengths) for rope in self.config.ropes}
        return replace(positions, rotations=rotations)

    def run_blocks(self, tokens: Tensor, positions: Positions, cache: Cache | None) -> Hidden:
        x, positions, routed = self.embed(tokens), self.with_rotations(positions, cache), []
        for number, block in enumerate(self.blocks):
            x, router_logits = block(x, positions, cache.layers[number] if cache else None)
            routed.append(router_logits)
        return Hidden(self.norm(x), tuple(each for each in routed if each is not None))

    def penalty(self, hidden: Hidden, real: Tensor) -> Tensor | None:
        if not (hidden.router_logits and self.config.router_loss):
            return None
        loss = balance_loss(hidden.router_logits, self.config.chosen_experts, real)
        return loss * float(self.config.router_loss)

    def keeps_whole(self, name: str) -> bool:
        return name.endswith(".router.weight")
