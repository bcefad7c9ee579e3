"""GPT-2 (Radford et al., 2019): learned positions, layer norm before each branch, and GELU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.decoders.attention import Positions, attend
from zoo.models.decoders.caches import Cache, Keys, LayerCache
from zoo.models.decoders.cuts import Cuts, by_inputs, by_outputs
from zoo.models.decoders.gguf.form import (
    GGUFForm,
)
from zoo.models.decoders.initialization import initialize
from zoo.models.decoders.interface import Hidden, LanguageModel, LanguageSettings
from zoo.models.family import Family
from zoo.models.settings import check_settings, read_settings, refuse_variants, write_settings
from zoo.models.weight_names import WeightNames

_HUB_SETTINGS = {
    "vocabulary": "vocab_size",
    "context": "n_positions",
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
    "hidden": "n_inner",
    "norm_epsilon": "layer_norm_epsilon",
    "tied": "tie_word_embeddings",
    "dropout": "resid_pdrop",
    "embedding_dropout": "embd_pdrop",
    "attention_dropout": "attn_pdrop",
}
# The names that most other models have. Where a file has both, transformers takes these.
_HUB_SYNONYMS = {
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
}
_HUB_DROPOUT = 0.1  # each rate that a file does not give
_HUB_VARIANTS: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


@dataclass(frozen=True)
class GPT2Config(LanguageSettings):
    vocabulary: int = 50257
    context: int = 1024
    layers: int = 12
    heads: int = 12
    width: int = 768
    hidden: int | None = None  # the feed-forward layer's width; None is 4 × width
    norm_epsilon: float = 1e-5
    tied: bool = True
    dropout: float = 0.0  # of each branch's output
    embedding_dropout: float | None = None  # None is as `dropout`
    attention_dropout: float = 0.0  # of the attention weights, which must then be stored

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {"layers": 4, "heads": 4, "width": 128, "context": 256},
        "mini": {"layers": 6, "heads": 6, "width": 384, "context": 256},
        "124m": {"layers": 12, "heads": 12, "width": 768},
        "355m": {"layers": 24, "heads": 16, "width": 1024},
        "774m": {"layers": 36, "heads": 20, "width": 1280},
        "1.5b": {"layers": 48, "heads": 25, "width": 1600},
    }

    def __post_init__(self) -> None:
        check_settings(self, _HUB_SETTINGS)
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")

    @property
    def key_shape(self) -> tuple[int, int]:
        """The heads and the head size of one token's keys."""
        return self.heads, self.width // self.heads

    def caches(self) -> tuple[Keys, ...]:
        return (Keys(*self.key_shape),) * self.layers

    @property
    def embedding_rate(self) -> float:
        return self.dropout if self.embedding_dropout is None else self.embedding_dropout

    @classmethod
    def from_hub(cls, table: Mapping[str, Any]) -> Self:
        """From transformers' config.json."""
        refuse_variants(table, _HUB_VARIANTS)
        settings: dict[str, Any] = {name: _HUB_DROPOUT for name in _HUB_SETTINGS if "drop" in name}
        settings |= read_settings(table, _HUB_SETTINGS) | read_settings(table, _HUB_SYNONYMS)
        if settings["embedding_dropout"] == settings["dropout"]:
            del settings["embedding_dropout"]
        config = cls(**settings)
        config.refuse_other_attention(table)
        return config

    def to_hub(self) -> dict[str, Any]:
        return {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            **write_settings(self, _HUB_SETTINGS),
            "activation_function": "gelu_new",
            "embd_pdrop": self.embedding_rate,
        }


class Attention(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.head_size, self.dropout = config.width // config.heads, config.attention_dropout
        self.query_key_value = nn.Linear(config.width, 3 * config.width)
        self.output = nn.Linear(config.width, config.width)

    def tensor_cuts(self) -> Cuts:
        size = self.head_size
        return by_outputs(self.query_key_value, size, runs=3) + by_inputs(self.output, size)

    def forward(self, x: Tensor, positions: Positions, cache: LayerCache | None) -> Tensor:
        projected = self.query_key_value(x).unflatten(2, (3, -1, self.head_size))
        queries, keys, values = projected.unbind(2)
        dropout = self.dropout if self.training else 0.0
        return self.output(attend(queries, keys, values, positions, cache, dropout))


class FeedForward(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        hidden = config.hidden or 4 * config.width
        self.up = nn.Linear(config.width, hidden)
        self.down = nn.Linear(hidden, config.width)

    def tensor_cuts(self) -> Cuts:
        return by_outputs(self.up) + by_inputs(self.down)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate="tanh"))


class GPT2Block(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.attention = Attention(config)
        self.feed_forward_norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.feed_forward = FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, positions: Positions, cache: LayerCache | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), positions, cache))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class GPT2(LanguageModel):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.position_embedding = nn.Embedding(config.context, config.width)
        self.dropout = nn.Dropout(config.embedding_rate)
        self.blocks = nn.ModuleList(GPT2Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        if config.tied:
            self.head.weight = self.embedding.weight
        initialize(self, config.layers)

    def run_blocks(self, tokens: Tensor, positions: Positions, cache: Cache | None) -> Hidden:
        places = positions.numbers.clamp(min=0) if cache else positions.numbers
        x = self.dropout(self.embedding(tokens) + self.position_embedding(places))
        for number, block in enumerate(self.blocks):
            x = block(x, positions, cache.layers[number] if cache else None)
        return Hidden(self.norm(x))

    def keeps_whole(self, name: str) -> bool:
        return name == "position_embedding.weight"


_WEIGHTS = WeightNames(
    {
        "embedding": "transformer.wte",
        "position_embedding": "transformer.wpe",
        "blocks.{}.attention_norm": "transformer.h.{}.ln_1",
        "blocks.{}.attention.query_key_value": "transformer.h.{}.attn.c_attn",
        "blocks.{}.attention.output": "transformer.h.{}.attn.c_proj",
        "blocks.{}.feed_forward_norm": "transformer.h.{}.ln_2",
        "blocks.{}.feed_forward.up": "transformer.h.{}.mlp.c_fc",
        "blocks.{}.feed_forward.down": "transformer.h.{}.mlp.c_proj",
        "norm": "transformer.ln_f",
        "head": "lm_head",
    },
    renamed={r"^(?!transformer\.|lm_head\.)": "transformer."},
    transposed=(".c_attn.weight", ".c_proj.weight", ".c_fc.weight"),
    ignored=(".attn.bias", ".attn.masked_bias"),  # the causal mask
)
_GGUF = GGUFForm("gpt2", {"norm_epsilon": ("attention.layer_norm_epsilon", float)})
GPT_2 = Family("GPT2", ("gpt2",), GPT2Config, GPT2, _WEIGHTS, gguf=_GGUF)
