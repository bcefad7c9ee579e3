"""BERT (Devlin et al., 2019): attention both ways, layer norm after each branch, and one head.

DistilBERT, RoBERTa and MPNet are this model, with other embeddings and another neck.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.activations import ACTIVATIONS
from zoo.models.encoders.interface import (
    HEADS,
    Encoder,
    EncoderSettings,
    Transform,
)
from zoo.models.family import Family
from zoo.models.settings import Shapes
from zoo.models.weight_names import WeightNames, with_backbone

KEYS = {
    "vocabulary": "vocab_size",
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "norm_epsilon": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "activation": "hidden_act",
}
SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"layers": 2, "heads": 2, "width": 128, "hidden": 512},
    "base": {"layers": 12, "heads": 12, "width": 768, "hidden": 3072},
    "large": {"layers": 24, "heads": 16, "width": 1024, "hidden": 4096},
}


@dataclass(frozen=True)
class BertConfig(EncoderSettings):
    next_sentence: bool = False  # whether pretraining's other head is kept, for an export

    PRESETS: ClassVar = SIZES
    MODEL_TYPE: ClassVar = "bert"
    CLASS_NAME: ClassVar = "Bert"
    KEYS: ClassVar = KEYS | {
        "segments": "type_vocab_size",
        "classifier_dropout": "classifier_dropout",
    }
    MASKED_WORDS_LAYER: ClassVar = "cls.predictions."

    def with_shapes(self, shapes: Shapes) -> Self:
        is_kept = any(name.endswith("seq_relationship.weight") for name in shapes)
        return replace(super().with_shapes(shapes), next_sentence=is_kept)

    def to_hub(self) -> dict[str, Any]:
        both = {"architectures": ["BertForPreTraining"]} if self.has_next_sentence else {}
        return super().to_hub() | both

    @property
    def neck(self) -> str:
        return "pooler" if HEADS[self.head].reads_whole_text else ""

    @property
    def has_next_sentence(self) -> bool:
        return self.next_sentence and self.pooler and self.head == "tokens"


class Attention(nn.Module):
    def __init__(self, config: EncoderSettings) -> None:
        super().__init__()
        self.heads, self.dropout = config.heads, config.attention_dropout
        self.query, self.key, self.value, self.output = (
            nn.Linear(config.width, config.width) for _ in range(4)
        )

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        queries, keys, values = (
            layer(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask, dropout)
        return self.output(mixed.transpose(1, 2).flatten(2))


class BertLayer(nn.Module):
    def __init__(self, config: EncoderSettings, drops_attention_output: bool) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.attention_dropout = nn.Dropout(config.dropout * drops_attention_output)
        self.attention_norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.up = nn.Linear(config.width, config.hidden)
        self.activation = ACTIVATIONS[config.activation]
        self.down = nn.Linear(config.hidden, config.width)
        self.feed_forward_norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = self.attention_norm(x + self.attention_dropout(self.attention(x, mask)))
        return self.feed_forward_norm(x + self.dropout(self.down(self.activation(self.up(x)))))


class MaskedWords(Transform):
    """Scores each token of the vocabulary against its own embedding."""

    def __init__(self, config: EncoderSettings, activation: str) -> None:
        super().__init__(config, activation)
        self.bias = nn.Parameter(engine.zeros(config.vocabulary))

    def forward(self, x: Tensor, embeddings: Tensor) -> Tensor:  # type: ignore[override]
        return F.linear(super().forward(x), embeddings, self.bias)


class PostNormEncoder(Encoder):
    """A subclass says what is added to the words' embeddings, and what the neck is."""

    def _add_backbone(
        self, positions: int, segments: int = 0, drops_attention_output: bool = True
    ) -> None:
        config = self.config
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.position_embedding = nn.Embedding(positions, config.width)
        if segments:
            self.segment_embedding = nn.Embedding(segments, config.width)
        self.norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            BertLayer(config, drops_attention_output) for _ in range(config.layers)
        )
        for name in dict.fromkeys(filter(None, ("pooler" * config.pooler, config.neck))):
            self.add_module(name, nn.Linear(config.width, config.width))

    def encode(
        self, tokens: Tensor, mask: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        visible = self._visible(tokens, mask)
        x = self.dropout(self.norm(self._embed(tokens, segments)))
        for block in self.blocks:
            x = block(x, visible)
        return x

    def _embed(self, tokens: Tensor, segments: Tensor | None) -> Tensor:
        raise NotImplementedError


class Bert(PostNormEncoder):
    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self._add_backbone(config.context, config.segments)
        if config.has_next_sentence:
            self.next_sentence = nn.Linear(config.width, 2)
        self._finish(lambda: MaskedWords(config, config.activation))

    def _embed(self, tokens: Tensor, segments: Tensor | None) -> Tensor:
        table = self.segment_embedding
        x = self.embedding(tokens) + (table.weight[0] if segments is None else table(segments))
        return x + self.position_embedding.weight[: tokens.shape[1]]

    def _through_neck(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.pooler(x[:, 0]).tanh() if self.config.neck else x


BACKBONE = {
    "embedding": "embeddings.word_embeddings",
    "position_embedding": "embeddings.position_embeddings",
    "segment_embedding": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "blocks.{}.attention.query": "encoder.layer.{}.attention.self.query",
    "blocks.{}.attention.key": "encoder.layer.{}.attention.self.key",
    "blocks.{}.attention.value": "encoder.layer.{}.attention.self.value",
    "blocks.{}.attention.output": "encoder.layer.{}.attention.output.dense",
    "blocks.{}.attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
    "blocks.{}.up": "encoder.layer.{}.intermediate.dense",
    "blocks.{}.down": "encoder.layer.{}.output.dense",
    "blocks.{}.feed_forward_norm": "encoder.layer.{}.output.LayerNorm",
    "pooler": "pooler.dense",
}
IGNORED = (
    *(".position_ids", ".token_type_ids"),
    *(".decoder.weight", ".decoder.bias"),  # tied to the embedding, and to the head's bias
)
_HEADS = {
    "tokens": "cls.predictions",
    "tokens.dense": "cls.predictions.transform.dense",
    "tokens.norm": "cls.predictions.transform.LayerNorm",
    "next_sentence": "cls.seq_relationship",
    "classes": "classifier",
    "spans": "qa_outputs",
}


def _weight_names(config: BertConfig) -> WeightNames:
    ignored = (*IGNORED, ".seq_relationship.weight", ".seq_relationship.bias")
    return WeightNames(
        *with_backbone("bert", BACKBONE, _HEADS if config.has_head else {}), ignored=ignored
    )


FAMILY = Family("Bert", ("bert",), BertConfig, Bert, _weight_names)
