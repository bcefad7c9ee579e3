"""Gemma 4's text model. To Gemma 3 it adds wider heads in the blocks without a window, last blocks
that reuse earlier keys and values, an embedding for each block, and experts beside the feed-forward
layer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.decoders.attention import Positions, attend
from zoo.models.decoders.caches import Cache, CacheShape, LayerCache
from zoo.models.decoders.cuts import Cuts, by_inputs, by_outputs
from zoo.models.decoders.expert_files import Stacked
from zoo.models.decoders.experts import Experts, Mixture, Router
from zoo.models.decoders.gemma import Gemma, TwoRopesConfig, scaled_by_root
from zoo.models.decoders.gguf.gemma4 import FORM
from zoo.models.decoders.initialization import initialize
from zoo.models.decoders.interface import Hidden
from zoo.models.decoders.rotary import (
    Proportional,
    Rope,
    Scaling,
)
from zoo.models.decoders.transformer import (
    Attention,
    FeedForward,
    MakeNorm,
)
from zoo.models.decoders.transformer_config import (
    FULL,
    Layout,
    small_sizes,
)
from zoo.models.decoders.transformer_names import NORMS_AFTER, hub_names
from zoo.models.family import Family
from zoo.models.settings import as_table
from zoo.models.weight_names import WeightNames

KeysAndValues = tuple[Tensor, Tensor]

_QUARTER_TURNS = Proportional(0.25)


@dataclass(frozen=True)
class Gemma4Config(TwoRopesConfig):
    vocabulary: int = 262144
    layers: int = 30
    rope_scaling: Scaling | None = _QUARTER_TURNS
    window: int | None = 512
    global_head_size: int | None = 512  # in the blocks without a window; None is as in the others
    global_key_value_heads: int | None = None
    keys_as_values: bool = False  # whether those blocks have one matrix for both
    reusing_layers: int = 0  # The last so many have no keys and values of their own,
    double_hidden: bool = False  # and may have a feed-forward layer twice as wide instead.
    block_input_width: int = 256  # of a token's embedding for each block
    block_vocabulary: int | None = None  # of those embeddings; None is the model's
    experts: int | None = None
    chosen_experts: int | None = None
    expert_hidden: int | None = None
    router_loss: float = 0.0  # the weight of the loss that evens out the experts' shares

    MODEL_TYPE, ARCHITECTURE = "gemma4_text", "Gemma4ForCausalLM"
    PRESETS = small_sizes(
        window=128, period=2, global_head_size=64, reusing_layers=2, block_input_width=32
    )
    HUB = TwoRopesConfig.HUB | {
        "global_head_size": "global_head_dim",
        "global_key_value_heads": "num_global_key_value_heads",
        "keys_as_values": "attention_k_eq_v",
        "reusing_layers": "num_kv_shared_layers",
        "double_hidden": "use_double_wide_mlp",
        "block_input_width": "hidden_size_per_layer_input",
        "block_vocabulary": "vocab_size_per_layer_input",
        "experts": "num_experts",
        "chosen_experts": "top_k_experts",
        "expert_hidden": "moe_intermediate_size",
    }
    VARIANTS = TwoRopesConfig.VARIANTS | {"use_bidirectional_attention": (None, "vision")}
    MAY_BE_ZERO = (*TwoRopesConfig.MAY_BE_ZERO, "reusing_layers", "block_input_width")

    def check(self) -> None:
        super().check()
        kinds = [self.slides(number) for number in range(self.layers)]
        if set(kinds[: max(self.layers - self.reusing_layers, 0)]) != set(kinds):
            raise ValueError(
                "reusing_layers (num_kv_shared_layers) leaves a kind of block with no keys to reuse"
            )
        if self.experts and not (self.chosen_experts and self.expert_hidden):
            raise ValueError("experts need top_k_experts and moe_intermediate_size")
        if self.block_input_width and (self.block_vocabulary or self.vocabulary) < self.vocabulary:
            raise ValueError("vocab_size_per_layer_input must be at least the vocabulary's size")

    def slides(self, number: int) -> bool:
        return number < self.layers - 1 and super().slides(number)

    def source(self, number: int) -> int:
        """The block whose keys and values this one attends to."""
        own = range(min(number + 1, self.layers - self.reusing_layers))
        return next(each for each in reversed(own) if self.slides(each) == self.slides(number))

    def layout(self, number: int) -> Layout:
        layout = replace(super().layout(number), scale=1.0)
        if self.double_hidden and self.source(number) != number:
            layout = replace(layout, hidden=2 * self.hidden)
        if self.experts and self.chosen_experts and self.expert_hidden:
            mixture = Mixture(self.experts, self.chosen_experts, self.expert_hidden)
            layout = replace(layout, mixture=mixture)
        if self.slides(number):
            return layout
        size = self.global_head_size or layout.head_size
        shared = self.global_key_value_heads or layout.key_value_heads
        rope = Rope(size, self.rope_theta, self.rope_scaling)
        return replace(layout, head_size=size, key_value_heads=shared, rope=rope)

    def caches(self) -> tuple[CacheShape | None, ...]:
        own = self.layers - self.reusing_layers
        return *super().caches()[:own], *[None] * self.reusing_layers

    @classmethod
    def usual_form(cls, table: Mapping[str, Any]) -> Mapping[str, Any]:
        """Newer files say for each block how it differs. They may only say what older ones can."""
        table = {"vocab_size_per_layer_input": 262144, **table, "sliding_window_pattern": None}
        if not table.get("enable_moe_block"):
            table["num_experts"] = None
        if isinstance(kinds := table.get("layer_types"), list) and kinds:
            table["layer_types"] = [*kinds[:-1], FULL]
        if "per_layer_config" in table:
            changes = next(iter(as_table(table, "per_layer_config").values()), None)
            changes = as_table({"per_layer_config": changes}, "per_layer_config")
            table["global_head_dim"] = changes.get("head_dim")
            table["num_global_key_value_heads"] = changes.get("num_key_value_heads")
        elif not table.get("attention_k_eq_v"):
            table["num_global_key_value_heads"] = None
        return table

    def refuse_other_attention(self, table: Mapping[str, Any]) -> None:
        if given := as_table(table, "per_layer_config"):
            full = {number for number in range(self.layers) if not self.slides(number)}
            numbers = {int(key) if key.isdecimal() else -1 for key in given}
            first = next(iter(given.values()))
            is_alike = all(each == first for each in given.values())
            if numbers != full or not is_alike or {*first} - {"head_dim", "num_key_value_heads"}:
                raise ValueError(
                    "per_layer_config may only give one head_dim and num_key_value_heads to all "
                    "the layers with full attention"
                )
        super().refuse_other_attention({**table, "per_layer_config": None})

    def to_hub(self) -> dict[str, Any]:
        last = self.layouts[-1]
        changes = {"head_dim": last.head_size, "num_key_value_heads": last.key_value_heads}
        full = (str(number) for number in range(self.layers) if not self.slides(number))
        table = super().to_hub()
        del table["sliding_window_pattern"]
        return table | {
            "global_head_dim": last.head_size,
            "num_global_key_value_heads": last.key_value_heads,
            "per_layer_config": dict.fromkeys(full, changes),
            "vocab_size_per_layer_input": self.block_vocabulary or self.vocabulary,
            "enable_moe_block": bool(self.experts),
        }


def _without_gain(x: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=epsilon)


class SharingAttention(Attention):
    """It returns its keys and values too, for later blocks."""

    def __init__(self, config: Gemma4Config, number: int, norm: MakeNorm) -> None:
        super().__init__(config, config.layouts[number], norm)
        self.epsilon, self.reuses = config.norm_epsilon, config.source(number) != number
        self.keys_as_values = config.keys_as_values and not config.slides(number)
        if self.reuses:
            del self.key, self.key_norm
        if self.reuses or self.keys_as_values:
            del self.value

    def tensor_cuts(self) -> Cuts:
        cuts = by_outputs(self.query, self.unit) + by_inputs(self.output, self.unit)
        shared = (layer for name, layer in self.named_children() if name in ("key", "value"))
        return cuts + [cut for layer in shared for cut in by_outputs(layer, self.layout.head_size)]

    def forward(  # type: ignore[override]
        self, x: Tensor, positions: Positions, cache: LayerCache | None, given: KeysAndValues | None
    ) -> tuple[Tensor, KeysAndValues]:
        assert self.layout.rope
        rotate = positions.rotations[self.layout.rope]
        queries = rotate(self.query_norm(self.split_heads(self.query(x))))
        if given is None:
            keys = self.split_heads(self.key(x))
            values = keys if self.keys_as_values else self.split_heads(self.value(x))
            given = rotate(self.key_norm(keys)), _without_gain(values, self.epsilon)
        new = (None, None) if cache and self.reuses else given
        return self.output(
            attend(queries, new[0], new[1], positions, cache, **self.scoring())
        ), given


class ScaledRouter(Router):
    def __init__(self, width: int, mixture: Mixture, epsilon: float) -> None:
        super().__init__(width, mixture)
        self.epsilon = epsilon
        self.input_scale = nn.Parameter(engine.ones(width))
        self.expert_scale = nn.Parameter(engine.ones(mixture.experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = _without_gain(x, self.epsilon) * self.input_scale * x.shape[-1] ** -0.5
        logits, chosen, weights = super().forward(x)
        return logits, chosen, weights * self.expert_scale[chosen]


class Gemma4Layer(nn.Module):
    def __init__(self, config: Gemma4Config, number: int, norm: MakeNorm) -> None:
        super().__init__()
        self.layout = layout = config.layouts[number]
        width = config.width
        self.attention_norm, self.post_attention_norm = norm(width), norm(width)
        self.attention = SharingAttention(config, number, norm)
        self.feed_forward_norm, self.post_feed_forward_norm = norm(width), norm(width)
        self.feed_forward = FeedForward(width, layout)
        if layout.mixture:
            self.router = ScaledRouter(width, layout.mixture, config.norm_epsilon)
            self.experts = Experts(width, layout.mixture, layout.activation)
            self.experts_norm, self.post_experts_norm = norm(width), norm(width)
            self.post_dense_norm = norm(width)
        if config.block_input_width:
            self.input_gate = nn.Linear(width, config.block_input_width, bias=False)
            self.input_projection = nn.Linear(config.block_input_width, width, bias=False)
            self.post_input_norm = norm(width)
        self.register_buffer("output_scale", engine.ones(1))

    def forward(
        self,
        x: Tensor,
        own_input: Tensor | None,
        positions: Positions,
        cache: LayerCache | None,
        given: KeysAndValues | None,
    ) -> tuple[Tensor, KeysAndValues, Tensor | None]:
        mixed, given = self.attention(self.attention_norm(x), positions, cache, given)
        x = x + self.post_attention_norm(mixed)
        change, router_logits = self.feed_forward(self.feed_forward_norm(x)), None
        if self.layout.mixture:
            router_logits, chosen, weights = self.router(x)
            sparse = self.experts(self.experts_norm(x), chosen, weights)
            change = self.post_dense_norm(change) + self.post_experts_norm(sparse)
        x = x + self.post_feed_forward_norm(change)
        if own_input is not None:
            gated = self.layout.activation(self.input_gate(x), own_input)
            x = x + self.post_input_norm(self.input_projection(gated))
        return x * self.output_scale.to(x.dtype), given, router_logits


class BlockInputs(nn.Module):
    """What each block gets of a token: an embedding of its own, and a view of the usual one."""

    def __init__(self, config: Gemma4Config) -> None:
        super().__init__()
        self.width, total = config.block_input_width, config.layers * config.block_input_width
        rows = config.block_vocabulary or config.vocabulary
        self.embedding = nn.Embedding(rows, total, config.padding_token)
        self.projection = nn.Linear(config.width, total, bias=False)
        self.norm = nn.RMSNorm(self.width, config.norm_epsilon)
        initialize(self, config.layers)

    def tensor_cuts(self) -> Cuts:
        return by_outputs(self.embedding)

    def forward(self, tokens: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        own = scaled_by_root(self.embedding(tokens), self.width).unflatten(2, (-1, self.width))
        projected = (self.projection(x) * x.shape[-1] ** -0.5).unflatten(2, (-1, self.width))
        return ((own + self.norm(projected)) * 2**-0.5).unbind(2)


class Gemma4(Gemma):
    def __init__(self, config: Gemma4Config) -> None:
        super().__init__(config)
        self.block_inputs = BlockInputs(config) if config.block_input_width else None

    def make_norm(self, width: int) -> nn.Module:
        return nn.RMSNorm(width, self.config.norm_epsilon)

    def make_block(self, number: int) -> nn.Module:
        return Gemma4Layer(self.config, number, self.make_norm)

    def run_blocks(self, tokens: Tensor, positions: Positions, cache: Cache | None) -> Hidden:
        x, positions, routed = self.embed(tokens), self.with_rotations(positions, cache), []
        inputs = self.block_inputs(tokens, x) if self.block_inputs else [None] * len(self.blocks)
        shared: dict[int, KeysAndValues] = {}
        for number, block in enumerate(self.blocks):
            source = self.config.source(number)
            pages = cache.layers[source] if cache else None
            x, shared[number], logits = block(
                x, inputs[number], positions, pages, shared.get(source)
            )
            routed.append(logits)
        return Hidden(self.norm(x), tuple(each for each in routed if each is not None))


_BLOCK_NAMES = NORMS_AFTER | {
    "router": "router.proj",
    "router.input_scale": "router.scale",
    "router.expert_scale": "router.per_expert_scale",
    "experts": "experts",
    "experts_norm": "pre_feedforward_layernorm_2",
    "post_experts_norm": "post_feedforward_layernorm_2",
    "post_dense_norm": "post_feedforward_layernorm_1",
    "input_gate": "per_layer_input_gate",
    "input_projection": "per_layer_projection",
    "post_input_norm": "post_per_layer_input_norm",
    "output_scale": "layer_scalar",
}
_INPUT_NAMES = {
    "block_inputs.embedding": "model.embed_tokens_per_layer",
    "block_inputs.projection": "model.per_layer_model_projection",
    "block_inputs.norm": "model.per_layer_projection_norm",
}


def _weight_names(config: Gemma4Config) -> WeightNames:
    """The published files have keys and values for the blocks that reuse others' too."""
    names = hub_names(_BLOCK_NAMES, _INPUT_NAMES, groups={"experts": (Stacked(),)})
    unused = (
        f".layers.{number}.self_attn.{layer}.weight"
        for number in range(config.layers - config.reusing_layers, config.layers)
        for layer in ("k_proj", "v_proj", "k_norm")
    )
    return replace(names, ignored=(*names.ignored, *unused))


GEMMA_4 = Family(
    "Gemma4", ("gemma4_text", "gemma4"), Gemma4Config, Gemma4, _weight_names, gguf=FORM
)
