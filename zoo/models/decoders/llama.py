"""Llama 2 to 3.2 and SmolLM2: rotary positions, grouped queries, RMS norm and a gated SiLU."""

import math
import reprlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.decoders.attention import (
    Cache,
    LayerCache,
    attend,
    read_positions,
    refuse_other_attention,
)
from zoo.models.decoders.cuts import Cuts, by_inputs, by_outputs
from zoo.models.decoders.initialization import initialize
from zoo.models.decoders.interface import LanguageModel, LanguageSettings
from zoo.models.family import Family
from zoo.models.settings import check_settings, read_settings, refuse_variants, write_settings
from zoo.models.weight_names import WeightNames

_HUB_SETTINGS = {
    "vocabulary": "vocab_size",
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "key_value_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "norm_epsilon": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "tied": "tie_word_embeddings",
    "attention_bias": "attention_bias",
    "feed_forward_bias": "mlp_bias",
    "attention_dropout": "attention_dropout",
}
_HUB_SCALING = {
    "factor": "factor",
    "original_context": "original_max_position_embeddings",
    "low_turns": "low_freq_factor",
    "high_turns": "high_freq_factor",
}
_HUB_VARIANTS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
}
_HUB_ROPE_KEYS = (
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    *_HUB_SCALING.values(),
)


@dataclass(frozen=True)
class RopeScaling:
    """Stretches the context by slowing the rotations `factor` times.

    With an `original_context` (Llama 3.1), only those that turn fewer than `low_turns` times in it
    are slowed. Those that turn more than `high_turns` times are kept, and the rest are blended.
    """

    factor: float
    original_context: int | None = None
    low_turns: float = 1.0
    high_turns: float = 4.0

    def __post_init__(self) -> None:
        check_settings(self, _HUB_SCALING)
        if self.low_turns >= self.high_turns:
            raise ValueError("low_freq_factor must be below high_freq_factor")

    @classmethod
    def from_hub(cls, table: Mapping[str, Any]) -> Self | None:
        kind = table.get("rope_type") or table.get("type") or "default"
        refuse_variants({"rope_type": kind}, {"rope_type": ("default", "linear", "llama3")})
        if kind == "default":
            return None
        names = _HUB_SCALING if kind == "llama3" else {"factor": "factor"}
        if missing := [key for key in names.values() if table.get(key) is None]:
            raise ValueError(f"rotary scaling of the kind {kind} needs {', '.join(missing)}")
        return cls(**read_settings(table, names))

    def to_hub(self) -> dict[str, Any]:
        if self.original_context is None:
            return {"rope_type": "linear", "factor": self.factor}
        return {"rope_type": "llama3", **write_settings(self, _HUB_SCALING)}


def _size(layers: int, heads: int, shared: int, width: int, hidden: int) -> dict[str, Any]:
    shape = {"layers": layers, "heads": heads, "key_value_heads": shared}
    return shape | {"width": width, "hidden": hidden, "norm_epsilon": 1e-5}


_SMOL = {"vocabulary": 49152, "context": 8192, "rope_theta": 1e5, "tied": True}
_LLAMA_3 = {"vocabulary": 128256, "context": 131072, "rope_theta": 5e5}
_LLAMA_3_1 = _LLAMA_3 | {"rope_scaling": RopeScaling(8.0, 8192)}
_LLAMA_3_2 = _LLAMA_3 | {"rope_scaling": RopeScaling(32.0, 8192), "tied": True}


@dataclass(frozen=True)
class LlamaConfig(LanguageSettings):
    vocabulary: int = 32000
    context: int = 2048
    layers: int = 32
    heads: int = 32
    key_value_heads: int | None = None  # None is one for each query head
    head_size: int | None = None  # None is width / heads
    width: int = 4096
    hidden: int = 11008  # the feed-forward layer's width
    norm_epsilon: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    tied: bool = False
    attention_bias: bool = False
    feed_forward_bias: bool = False
    attention_dropout: float = 0.0  # of the attention weights, which must then be stored

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": _size(4, 4, 2, 128, 384) | {"context": 256, "tied": True},
        "mini": _size(6, 6, 2, 384, 1024) | {"context": 256, "tied": True},
        "135m": _size(30, 9, 3, 576, 1536) | _SMOL,
        "360m": _size(32, 15, 5, 960, 2560) | _SMOL,
        "1b": _size(16, 32, 8, 2048, 8192) | _LLAMA_3_2,
        "3b": _size(28, 24, 8, 3072, 8192) | _LLAMA_3_2,
        "7b": _size(32, 32, 32, 4096, 11008) | {"context": 4096},
        "8b": _size(32, 32, 8, 4096, 14336) | _LLAMA_3_1,
        "70b": _size(80, 64, 8, 8192, 28672) | _LLAMA_3_1,
    }

    def __post_init__(self) -> None:
        check_settings(self, _HUB_SETTINGS)
        shared, size = self.key_shape
        if self.head_size is None and self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.heads % shared:
            raise ValueError(
                f"heads ({self.heads}) must be a multiple of key_value_heads ({shared})"
            )
        if size % 2:
            raise ValueError(f"a head's features turn in pairs, so its size cannot be {size}")

    @property
    def key_shape(self) -> tuple[int, int]:
        """The heads and the head size of one token's keys."""
        return self.key_value_heads or self.heads, self.head_size or self.width // self.heads

    @classmethod
    def from_hub(cls, table: Mapping[str, Any]) -> Self:
        """From transformers' config.json, whose newer form has theta in `rope_parameters`."""
        rope = table.get("rope_scaling") or table.get("rope_parameters") or {}
        if not isinstance(rope, Mapping):
            raise ValueError(f"the rotary settings must be an object, not {reprlib.repr(rope)}")
        refuse_variants({**table, **rope}, _HUB_VARIANTS)
        if unknown := [key for key in rope if key not in _HUB_ROPE_KEYS and rope[key] is not None]:
            RopeScaling.from_hub(rope)  # Another kind of scaling is the better message.
            raise ValueError(f"the rotary setting {reprlib.repr(unknown[0])} is not supported")
        settings = read_settings(table, _HUB_SETTINGS)
        settings |= read_settings(rope, {"rope_theta": "rope_theta"})
        original = _HUB_SCALING["original_context"]  # The file's own comes before the rotary one.
        scaling = RopeScaling.from_hub({**rope, **read_settings(table, {original: original})})
        config = cls(**settings, rope_scaling=scaling)
        refuse_other_attention(table, config.context)
        return config

    def to_hub(self) -> dict[str, Any]:
        """The rotary settings take the older form, which every version of transformers reads."""
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            **write_settings(self, _HUB_SETTINGS),
            "num_key_value_heads": self.key_shape[0],
            "head_dim": self.key_shape[1],
            "rope_scaling": self.rope_scaling.to_hub() if self.rope_scaling else None,
            "hidden_act": "silu",
        }


def rotary_frequencies(config: LlamaConfig) -> tuple[float, ...]:
    """Radians a position, for each pair of a head's features.

    Each step is rounded to float32, as it was when the published weights were trained: at position
    100,000, the last bit of a fast frequency is a hundredth of a radian.
    """

    def single(value: float) -> float:
        return float(struct.unpack("f", struct.pack("f", value))[0])

    size, scaling = config.key_shape[1], config.rope_scaling
    frequencies = []
    for feature in range(0, size, 2):
        frequency = single(1 / single(single(config.rope_theta) ** single(feature / size)))
        if scaling:
            kept = 0.0
            if scaling.original_context:
                turns = scaling.original_context * frequency / math.tau
                kept = (turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns)
                kept = min(max(kept, 0), 1)
            frequency *= kept + (1 - kept) / scaling.factor
        frequencies.append(frequency)
    return tuple(frequencies)


Rotation = tuple[Tensor, Tensor]  # cosines and sines [batch or 1, time, 1, head size / 2], float32


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turns feature i of each head with feature i + size / 2."""
    (first, second), (cos, sin) = x.chunk(2, dim=-1), rotation
    return engine.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        shared, self.head_size = config.key_shape
        bias = config.attention_bias
        self.query = nn.Linear(config.width, config.heads * self.head_size, bias)
        self.key = nn.Linear(config.width, shared * self.head_size, bias)
        self.value = nn.Linear(config.width, shared * self.head_size, bias)
        self.output = nn.Linear(config.heads * self.head_size, config.width, bias)
        self.group = config.heads // shared  # the query heads that share a key-value head
        self.dropout = config.attention_dropout

    def tensor_cuts(self) -> Cuts:
        size, unit = self.head_size, self.group * self.head_size
        shared = by_outputs(self.key, size) + by_outputs(self.value, size)
        return by_outputs(self.query, unit) + shared + by_inputs(self.output, unit)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        rotation: Rotation,
        mask: Tensor | None,
        cache: LayerCache | None,
    ) -> Tensor:
        heads = (-1, self.head_size)
        queries = rotate(self.query(x).unflatten(2, heads), rotation)
        keys = rotate(self.key(x).unflatten(2, heads), rotation)
        values = self.value(x).unflatten(2, heads)
        dropout = self.dropout if self.training else 0.0
        return self.output(attend(queries, keys, values, positions, mask, cache, dropout))


class FeedForward(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(config.width, config.hidden, config.feed_forward_bias)
        self.up = nn.Linear(config.width, config.hidden, config.feed_forward_bias)
        self.down = nn.Linear(config.hidden, config.width, config.feed_forward_bias)

    def tensor_cuts(self) -> Cuts:
        return by_outputs(self.gate) + by_outputs(self.up) + by_inputs(self.down)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class LlamaDecoderLayer(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.width, config.norm_epsilon)
        self.attention = Attention(config)
        self.feed_forward_norm = nn.RMSNorm(config.width, config.norm_epsilon)
        self.feed_forward = FeedForward(config)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        rotation: Rotation,
        mask: Tensor | None,
        cache: LayerCache | None,
    ) -> Tensor:
        x = x + self.attention(self.attention_norm(x), positions, rotation, mask, cache)
        return x + self.feed_forward(self.feed_forward_norm(x))


class Llama(LanguageModel):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.frequencies = rotary_frequencies(config)  # A buffer would be cast with the weights.
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.blocks = nn.ModuleList(LlamaDecoderLayer(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, config.norm_epsilon)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        if config.tied:
            self.head.weight = self.embedding.weight
        initialize(self, config.layers)

    def features(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        positions = read_positions(tokens, positions, mask, cache, self.config.context)
        frequencies = positions.new_tensor(self.frequencies, dtype=engine.float32)
        angles = positions[:, :, None, None] * frequencies
        rotation = angles.cos(), angles.sin()
        x = self.embedding(tokens)
        for number, block in enumerate(self.blocks):
            x = block(x, positions, rotation, mask, cache[number] if cache else None)
        return self.norm(x)


_WEIGHTS = WeightNames(
    {
        "embedding": "model.embed_tokens",
        "blocks.{}.attention_norm": "model.layers.{}.input_layernorm",
        "blocks.{}.attention.query": "model.layers.{}.self_attn.q_proj",
        "blocks.{}.attention.key": "model.layers.{}.self_attn.k_proj",
        "blocks.{}.attention.value": "model.layers.{}.self_attn.v_proj",
        "blocks.{}.attention.output": "model.layers.{}.self_attn.o_proj",
        "blocks.{}.feed_forward_norm": "model.layers.{}.post_attention_layernorm",
        "blocks.{}.feed_forward.gate": "model.layers.{}.mlp.gate_proj",
        "blocks.{}.feed_forward.up": "model.layers.{}.mlp.up_proj",
        "blocks.{}.feed_forward.down": "model.layers.{}.mlp.down_proj",
        "norm": "model.norm",
        "head": "lm_head",
    },
    renamed={r"^(?!model\.|lm_head\.)": "model."},
    ignored=(".rotary_emb.inv_freq",),  # follows from the settings
)
FAMILY = Family("Llama", ("llama",), LlamaConfig, Llama, _WEIGHTS)
