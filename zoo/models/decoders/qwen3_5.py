"""Qwen 3.5's text model. Most blocks are Gated DeltaNets, whose memory has a fixed size. The others
are Qwen 3's attention with a gate on its output."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.decoders import delta_rule
from zoo.models.decoders.attention import Positions
from zoo.models.decoders.caches import CacheShape, LayerCache, State
from zoo.models.decoders.cuts import Cuts, by_inputs, by_outputs
from zoo.models.decoders.gguf.qwen3_5 import FORM
from zoo.models.decoders.transformer import (
    Attention,
    OffsetRMSNorm,
    Transformer,
)
from zoo.models.decoders.transformer_config import (
    FULL,
    Layout,
    TransformerConfig,
    check_layer_types,
    small_sizes,
)
from zoo.models.decoders.transformer_names import hub_names
from zoo.models.family import Family
from zoo.models.settings import as_table
from zoo.models.weight_names import WeightNames

LINEAR = "linear_attention"
_UNIT_EPSILON = 1e-6  # under the root, where queries and keys are made unit vectors


@dataclass(frozen=True)
class Qwen35Config(TransformerConfig):
    vocabulary: int = 248320
    context: int = 32768
    heads: int = 16
    key_value_heads: int | None = 4
    head_size: int | None = 256
    hidden: int = 12288
    attention_bias: bool = False
    rotary_share: float = 0.25  # of a head's features
    period: int = 4  # The last of every so many blocks has full attention,
    layer_types: tuple[str, ...] = ()  # unless this says full_attention or linear_attention.
    linear_key_heads: int = 16
    linear_value_heads: int = 32
    linear_key_size: int = 128
    linear_value_size: int = 128
    taps: int = 4  # how many tokens the convolution before linear attention sees

    MODEL_TYPE, ARCHITECTURE = "qwen3_5_text", "Qwen3_5ForCausalLM"
    PRESETS = small_sizes(
        linear_key_heads=2, linear_value_heads=4, linear_key_size=32, linear_value_size=32
    ) | {"9b": {"context": 262144, "rope_theta": 1e7}}
    HUB = TransformerConfig.HUB | {
        "period": "full_attention_interval",
        "linear_key_heads": "linear_num_key_heads",
        "linear_value_heads": "linear_num_value_heads",
        "linear_key_size": "linear_key_head_dim",
        "linear_value_size": "linear_value_head_dim",
        "taps": "linear_conv_kernel_dim",
    }
    VARIANTS = TransformerConfig.VARIANTS | {"attn_output_gate": (True,)}

    def check(self) -> None:
        check_layer_types(self.layer_types, self.layers, (FULL, LINEAR))
        if self.linear_value_heads % self.linear_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if self.taps < 2:
            raise ValueError("taps (linear_conv_kernel_dim) must be at least 2")

    def layer_kinds(self) -> list[str]:
        usual = (LINEAR if (number + 1) % self.period else FULL for number in range(self.layers))
        return list(self.layer_types or usual)

    def layout(self, number: int) -> Layout:
        bias, layout = self.attention_bias, super().layout(number).turning(self.rotary_share)
        return replace(layout, query_key_norm="each head", input_bias=bias, output_bias=bias)

    @property
    def linear_widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        keys = self.linear_key_heads * self.linear_key_size
        return keys, keys, self.linear_value_heads * self.linear_value_size

    @property
    def state(self) -> State:
        """The convolution's latest inputs, and each head's matrix."""
        memory = self.linear_value_heads, self.linear_key_size, self.linear_value_size
        return State(((self.taps - 1, sum(self.linear_widths)), memory))

    def caches(self) -> tuple[CacheShape | None, ...]:
        pairs = zip(self.layer_kinds(), super().caches(), strict=True)
        return tuple(self.state if kind == LINEAR else keys for kind, keys in pairs)

    @classmethod
    def usual_form(cls, table: Mapping[str, Any]) -> Mapping[str, Any]:
        """A picture's tokens have three positions each. In text they are equal, so it is all one
        which pairs take which."""
        key = "rope_scaling" if table.get("rope_scaling") else "rope_parameters"
        rope = as_table(table, key).items()
        return {**table, key: {k: v for k, v in rope if not k.startswith("mrope_")}}


class GatedAttention(Attention):
    def add_projections(self, width: int, queries: int, keys: int) -> None:
        super().add_projections(width, 2 * queries, keys)  # Each head's query, then its gate.

    def tensor_cuts(self) -> Cuts:
        return super().tensor_cuts() + by_outputs(self.query, 2 * self.unit)

    def forward(self, x: Tensor, positions: Positions, cache: LayerCache | None) -> Tensor:
        both, keys, values = self.project(x)
        queries, gates = both.unflatten(2, (-1, 2, self.layout.head_size)).unbind(3)
        mixed = self.mix(queries.flatten(2), keys, values, positions, cache)
        return self.output(mixed * gates.flatten(2).sigmoid())


class GatedDeltaNet(nn.Module):
    def __init__(self, config: Qwen35Config) -> None:
        super().__init__()
        self.config, widths, heads = config, config.linear_widths, config.linear_value_heads
        self.query_key_value = nn.Linear(config.width, sum(widths), bias=False)
        self.gate = nn.Linear(config.width, widths[2], bias=False)
        self.strength = nn.Linear(config.width, heads, bias=False)
        self.step = nn.Linear(config.width, heads, bias=False)
        self.step_offset = nn.Parameter(engine.ones(heads))
        self.log_rate = nn.Parameter(engine.empty(heads).uniform_(0.01, 16).log())
        self.convolution = nn.Parameter(engine.randn(sum(widths), 1, config.taps) / config.taps)
        self.norm = nn.RMSNorm(config.linear_value_size, config.norm_epsilon)
        self.output = nn.Linear(widths[2], config.width, bias=False)

    def tensor_cuts(self) -> Cuts:
        """The products are split. The recurrence between them is whole on each device."""
        return by_outputs(self.query_key_value) + by_outputs(self.gate) + by_inputs(self.output)

    def forward(self, x: Tensor, positions: Positions, cache: LayerCache | None) -> Tensor:
        documents, real = _count_documents(positions, x), (positions.numbers >= 0)[..., None]
        steps = F.softplus(self.step(x).float() + self.step_offset)
        log_decay = -self.log_rate.float().exp() * steps * real  # Padding changes no state.
        strength = self.strength(x).float().sigmoid() * real
        if cache:
            earlier, state = cache.memory.read(cache.table, positions.numbers)
        else:
            earlier, state = (steps.new_zeros(len(x), *each) for each in self.config.state.shapes)
        inputs = engine.cat([earlier, self.query_key_value(x).float()], dim=1)
        operands = *self._heads(self._convolve(inputs, documents)), log_decay.mT, strength.mT
        with engine.autocast(x.device.type, enabled=False):
            if x.shape[1] == 1:
                mixed, state = delta_rule.one_token(*operands, state)
            else:
                mixed, state = delta_rule.in_chunks(*operands, state, documents)
        if cache:
            latest = real.sum(1) + engine.arange(earlier.shape[1], device=x.device)
            earlier = inputs.take_along_dim(latest[..., None], 1)
            cache.memory.write(cache.table, positions.numbers, [earlier, state])
        mixed = self.norm(mixed.transpose(1, 2).to(self.norm.weight.dtype)).flatten(2)
        return self.output(mixed * F.silu(self.gate(x)))

    def _convolve(self, inputs: Tensor, documents: Tensor) -> Tensor:
        """Each feature over the latest tokens of its own document."""
        time, taps = documents.shape[1], self.config.taps
        sources, total = F.pad(documents, (taps - 1, 0)), inputs.new_zeros(())
        for tap in range(taps):
            is_own = sources[:, tap : tap + time, None] == documents[..., None]
            total = total + inputs[:, tap : tap + time] * is_own * self.convolution[:, 0, tap]
        return F.silu(total)

    def _heads(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        config = self.config
        group, size = config.linear_value_heads // config.linear_key_heads, config.linear_key_size

        def unit(x: Tensor) -> Tensor:
            x = x.unflatten(2, (-1, size))
            x = x * (x.square().sum(-1, keepdim=True) + _UNIT_EPSILON).rsqrt()
            return x.repeat_interleave(group, dim=2).transpose(1, 2)

        queries, keys, values = mixed.split(config.linear_widths, dim=-1)
        values = values.unflatten(2, (-1, config.linear_value_size)).transpose(1, 2)
        return unit(queries) * size**-0.5, unit(keys), values


def _count_documents(positions: Positions, x: Tensor) -> Tensor:
    """[batch, time], from 0. A new one starts at each token that may not see the one before it."""
    starts = engine.zeros(len(x), x.shape[1] - 1, dtype=engine.bool, device=x.device)
    if (given := positions.documents) is not None:
        starts = starts | (given[:, 1:] != given[:, :-1])
    if (mask := positions.mask) is not None:
        seen = mask.expand(len(x), 1, x.shape[1], x.shape[1])[:, 0].diagonal(-1, 1, 2)
        starts = starts | (~seen if seen.dtype == engine.bool else seen < 0)
    return F.pad(starts.long(), (1, 0)).cumsum(1)


class Qwen35(Transformer):
    def make_norm(self, width: int) -> nn.Module:
        return OffsetRMSNorm(width, self.config.norm_epsilon)

    def make_attention(self, number: int) -> nn.Module:
        if self.config.layer_kinds()[number] == LINEAR:
            return GatedDeltaNet(self.config)
        return GatedAttention(self.config, self.config.layouts[number], self.make_norm)

    def keeps_whole(self, name: str) -> bool:
        return name.endswith((".strength.weight", ".step.weight"))


_LINEAR_NAMES = {
    "query_key_value": "in_proj_qkv",
    "gate": "in_proj_z",
    "strength": "in_proj_b",
    "step": "in_proj_a",
    "step_offset": "dt_bias",
    "log_rate": "A_log",
    "convolution": "conv1d.weight",
    "norm": "norm",
    "output": "out_proj",
}


def _weight_names(config: Qwen35Config) -> WeightNames:
    linear = {
        f"blocks.{number}.attention.{ours}": f"model.layers.{number}.linear_attn.{theirs}"
        for number, kind in enumerate(config.layer_kinds())
        for ours, theirs in _LINEAR_NAMES.items()
        if kind == LINEAR
    }
    # As a causal language model, transformers too loads only the text model.
    return replace(hub_names(outer=linear), whole_modules={})


QWEN_3_5 = Family(
    "Qwen3.5", ("qwen3_5_text", "qwen3_5"), Qwen35Config, Qwen35, _weight_names, gguf=FORM
)
