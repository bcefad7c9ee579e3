"""ModernBERT (Warner et al., 2024): norm before each branch, rotary positions, a gated
feed-forward, and most layers attending only nearby."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.activations import ACTIVATIONS, check_activation
from zoo.models.encoders.interface import (
    HEADS,
    Encoder,
    EncoderSettings,
    TiedScores,
    Transform,
)
from zoo.models.family import Family
from zoo.models.settings import as_table, refuse_variants
from zoo.models.weight_names import WeightNames, with_backbone

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_THETAS = {_GLOBAL: "global_rope_theta", _LOCAL: "local_rope_theta"}


@dataclass(frozen=True)
class ModernBertConfig(EncoderSettings):
    vocabulary: int = 50368
    context: int = 8192
    layers: int = 22
    hidden: int = 1152
    norm_epsilon: float = 1e-5
    dropout: float = 0.0  # inside the feed-forward
    classifier_dropout: float = 0.0
    embedding_dropout: float = 0.0
    window: int = 128  # A local layer sees half of this to either side.
    global_every: int = 3
    global_layers: tuple[bool, ...] = ()  # for each layer, in place of `global_every`
    global_rope_theta: float = 160000.0
    local_rope_theta: float = 10000.0
    attention_bias: bool = False
    feed_forward_bias: bool = False
    norm_bias: bool = False
    neck_bias: bool = False
    neck_activation: str = "gelu"
    vocabulary_bias: bool = True
    classifier_pooling: str = "cls"  # or "mean"

    PRESETS: ClassVar = {
        "tiny": {"layers": 2, "heads": 2, "width": 128, "hidden": 192},
        "base": {},
        "large": {"layers": 28, "heads": 16, "width": 1024, "hidden": 2624},
    }
    MODEL_TYPE: ClassVar = "modernbert"
    CLASS_NAME: ClassVar = "ModernBert"
    KEYS: ClassVar = {
        "vocabulary": "vocab_size",
        "context": "max_position_embeddings",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "width": "hidden_size",
        "hidden": "intermediate_size",
        "norm_epsilon": "norm_eps",
        "activation": "hidden_activation",
        "dropout": "mlp_dropout",
        "window": "local_attention",
        "global_every": "global_attn_every_n_layers",
        "feed_forward_bias": "mlp_bias",
        "neck_bias": "classifier_bias",
        "neck_activation": "classifier_activation",
        "vocabulary_bias": "decoder_bias",
        **{key: key for key in ("attention_dropout", "classifier_dropout", "embedding_dropout")},
        **{key: key for key in ("attention_bias", "norm_bias", "classifier_pooling")},
        **{key: key for key in _THETAS.values()},
    }
    HUB_DEFAULTS: ClassVar = {}
    # Published files have a position_embedding_type, which means nothing for this family.
    VARIANTS: ClassVar = {
        key: values
        for key, values in EncoderSettings.VARIANTS.items()
        if key != "position_embedding_type"
    } | {"rope_scaling": ({},)}
    MASKED_WORDS_LAYER: ClassVar = "head.dense."

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.neck_activation, "classifier_activation")
        refuse_variants(vars(self), {"classifier_pooling": ("cls", "mean")})
        if len(self.global_layers) not in (0, self.layers):
            raise ValueError(f"layer_types must list each of the {self.layers} layers")
        if self.width // self.heads % 2:
            raise ValueError("rotary positions need heads of an even width")

    @classmethod
    def _read_backbone(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        settings, rotary = super()._read_backbone(table), as_table(table, "rope_parameters")
        for kind, key in _THETAS.items():
            refuse_variants(part := as_table(rotary, kind), {"rope_type": ("default",)})
            settings |= {key: part["rope_theta"]} if "rope_theta" in part else {}
        if type(half := table.get("sliding_window")) is int:
            settings["window"] = 2 * half
        kinds = table.get("layer_types") or []
        if not isinstance(kinds, list) or any(kind not in (_GLOBAL, _LOCAL) for kind in kinds):
            raise ValueError(f"layer_types is {reprlib.repr(kinds)}, not {_GLOBAL} and {_LOCAL}")
        return settings | {"global_layers": [kind == _GLOBAL for kind in kinds]}

    def to_hub(self) -> dict[str, Any]:
        kinds = [_GLOBAL if self.is_global(layer) else _LOCAL for layer in range(self.layers)]
        marks = (f"{role}_token_id" for role in ("pad", "bos", "eos", "cls", "sep"))
        # transformers' own ids may lie beyond this vocabulary.
        return super().to_hub() | {"layer_types": kinds} | dict.fromkeys(marks)

    def is_global(self, layer: int) -> bool:
        return self.global_layers[layer] if self.global_layers else layer % self.global_every == 0

    @property
    def neck(self) -> str:
        return "transform" if self.has_head else ""

    @property
    def head_dropout(self) -> float:
        return self.classifier_dropout


def _norm(config: ModernBertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.width, config.norm_epsilon, bias=config.norm_bias)


def _rotate(x: Tensor, theta: float) -> Tensor:
    """Turns channel i with channel i + half of [batch, heads, time, size] (Su et al., 2021)."""
    half = x.shape[3] // 2
    rates = theta ** (-engine.arange(half, device=x.device).float() / half)
    angles = engine.arange(x.shape[2], device=x.device).float()[:, None] * rates
    cos, sin, (first, second) = angles.cos(), angles.sin(), x.float().chunk(2, dim=3)
    return engine.cat([first * cos - second * sin, second * cos + first * sin], dim=3).to(x.dtype)


class RotaryAttention(nn.Module):
    def __init__(self, config: ModernBertConfig, is_global: bool) -> None:
        super().__init__()
        self.heads, self.dropout = config.heads, config.attention_dropout
        self.theta = config.global_rope_theta if is_global else config.local_rope_theta
        self.window = None if is_global else config.window // 2 + 1
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=config.attention_bias)
        self.output = nn.Linear(config.width, config.width, bias=config.attention_bias)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        queries, keys, values = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        queries, keys = _rotate(queries, self.theta), _rotate(keys, self.theta)
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, mask, dropout, window=self.window
        )
        return F.dropout(self.output(mixed.transpose(1, 2).flatten(2)), dropout)


class ModernBertLayer(nn.Module):
    def __init__(self, config: ModernBertConfig, number: int) -> None:
        super().__init__()
        self.attention_norm = _norm(config) if number else nn.Identity()  # The embeddings have one.
        self.attention = RotaryAttention(config, config.is_global(number))
        self.feed_forward_norm = _norm(config)
        self.up = nn.Linear(config.width, 2 * config.hidden, bias=config.feed_forward_bias)
        self.activation = ACTIVATIONS[config.activation]
        self.dropout = nn.Dropout(config.dropout)
        self.down = nn.Linear(config.hidden, config.width, bias=config.feed_forward_bias)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), mask)
        gate, value = self.up(self.feed_forward_norm(x)).chunk(2, dim=2)
        return x + self.down(self.dropout(self.activation(gate) * value))


class ModernBert(Encoder):
    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.embedding_norm = _norm(config)
        self.dropout = nn.Dropout(config.embedding_dropout)
        self.blocks = nn.ModuleList(ModernBertLayer(config, n) for n in range(config.layers))
        self.norm = _norm(config)
        if config.neck:
            biases = config.neck_bias, config.norm_bias
            self.transform = Transform(config, config.neck_activation, *biases)
        self._finish(lambda: TiedScores(config.vocabulary, config.vocabulary_bias))

    def encode(
        self, tokens: Tensor, mask: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        visible = self._visible(tokens, mask)
        x = self.dropout(self.embedding_norm(self.embedding(tokens)))
        for block in self.blocks:
            x = block(x, visible)
        return self.norm(x)

    def _through_neck(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if not HEADS[self.config.head].reads_whole_text:
            return self.transform(x)
        if self.config.classifier_pooling == "cls":
            return self.transform(x[:, 0])
        if mask is None:
            return self.transform(x.mean(1))
        weights = mask.bool()[:, :, None].float()
        return self.transform(((x * weights).sum(1) / weights.sum(1).clamp(min=1)).to(x.dtype))


_BACKBONE = {
    "embedding": "embeddings.tok_embeddings",
    "embedding_norm": "embeddings.norm",
    "blocks.{}.attention_norm": "layers.{}.attn_norm",
    "blocks.{}.attention.qkv": "layers.{}.attn.Wqkv",
    "blocks.{}.attention.output": "layers.{}.attn.Wo",
    "blocks.{}.feed_forward_norm": "layers.{}.mlp_norm",
    "blocks.{}.up": "layers.{}.mlp.Wi",
    "blocks.{}.down": "layers.{}.mlp.Wo",
    "norm": "final_norm",
}
_HEADS = {
    "transform.dense": "head.dense",
    "transform.norm": "head.norm",
    "tokens": "decoder",
    "classes": "classifier",
    "spans": "classifier",
}


def _weight_names(config: ModernBertConfig) -> WeightNames:
    names = with_backbone("model", _BACKBONE, _HEADS if config.has_head else {})
    return WeightNames(*names, ignored=("decoder.weight",))


FAMILY = Family("ModernBert", ("modernbert",), ModernBertConfig, ModernBert, _weight_names)
