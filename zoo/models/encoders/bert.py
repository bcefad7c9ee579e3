"""BERT (Devlin et al., 2019): attention both ways, layer norm after each branch, and one head."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.errors import ContextError
from zoo.models.encoders.interface import Encoder, EncoderSettings
from zoo.models.family import Family
from zoo.models.settings import (
    COMMON_VARIANTS,
    Shapes,
    check_settings,
    read_labels,
    read_settings,
    refuse_variants,
    write_settings,
)
from zoo.models.weight_names import WeightNames

INITIAL_DEVIATION = 0.02

_HUB_SETTINGS = {
    "vocabulary": "vocab_size",
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "segments": "type_vocab_size",
    "norm_epsilon": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "classifier_dropout": "classifier_dropout",
}
_HUB_DEFAULTS: dict[str, Any] = {"attention_dropout": 0.1}
_HUB_VARIANTS: dict[str, tuple[Any, ...]] = {
    **COMMON_VARIANTS,
    "is_causal": (False,),
    "hidden_act": ("gelu",),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
    "problem_type": ("single_label_classification",),
}
# Each head by transformers' class. The first that has a head is the one written.
_HUB_HEADS = {
    "BertForMaskedLM": "tokens",
    "BertForPreTraining": "tokens",
    "BertForSequenceClassification": "classes",
    "BertForQuestionAnswering": "spans",
    "BertModel": "none",
}


@dataclass(frozen=True)
class BertConfig(EncoderSettings):
    vocabulary: int = 30522
    context: int = 512
    layers: int = 12
    heads: int = 12
    width: int = 768
    hidden: int = 3072
    segments: int = 2  # how many texts a sequence may join
    norm_epsilon: float = 1e-12
    dropout: float = 0.1  # of the embeddings and of each branch's output
    attention_dropout: float = 0.0  # of the attention weights, which must then be stored
    classifier_dropout: float | None = None  # of the pooled features; None is as `dropout`
    head: str = "tokens"  # or "classes", "spans" or "none"
    labels: tuple[str, ...] = ()  # the classes' names
    pooler: bool = False  # whether it is kept, for a later classifier, by a head that needs none
    next_sentence: bool = False  # whether pretraining's other head is kept too, for an export

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {"layers": 2, "heads": 2, "width": 128, "hidden": 512},
        "base": {"layers": 12, "heads": 12, "width": 768, "hidden": 3072},
        "large": {"layers": 24, "heads": 16, "width": 1024, "hidden": 4096},
    }

    def __post_init__(self) -> None:
        check_settings(self, _HUB_SETTINGS)
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.head not in _HUB_HEADS.values():
            raise ValueError(f"head must be tokens, classes, spans or none, not {self.head!r}")
        if self.head == "classes" and len(self.labels) < 2:
            raise ValueError("a classifier needs at least 2 labels (id2label)")

    @classmethod
    def from_hub(cls, table: Mapping[str, Any]) -> Self:
        refuse_variants(table, _HUB_VARIANTS)
        given = table.get("architectures") or ["BertForMaskedLM"]
        if given not in ([name] for name in _HUB_HEADS):
            wanted = ", ".join(_HUB_HEADS)
            raise ValueError(f"architectures is {reprlib.repr(given)}, and not one of {wanted}")
        head, labels = _HUB_HEADS[given[0]], read_labels(table.get("id2label"), "id2label")
        if head == "classes" and not labels:
            count = table.get("num_labels", 2)
            if type(count) is not int or not 0 <= count <= 2**20:
                raise ValueError(f"num_labels must be a whole number, not {reprlib.repr(count)}")
            labels = tuple(f"LABEL_{number}" for number in range(count))
        settings = _HUB_DEFAULTS | read_settings(table, _HUB_SETTINGS)
        return cls(**settings, head=head, labels=labels if head == "classes" else ())

    def with_shapes(self, shapes: Shapes) -> Self:
        """Only the weights tell whether a model has kept its pooler and its next-sentence head."""
        pooler, next_sentence = (
            any(name.endswith(f"{layer}.weight") for name in shapes)
            for layer in ("pooler.dense", "seq_relationship")
        )
        return replace(self, pooler=pooler, next_sentence=next_sentence)

    def with_head(self, head: str, labels: tuple[str, ...] = ()) -> Self:
        return replace(self, head=head, labels=labels, pooler=False)

    def to_hub(self) -> dict[str, Any]:
        labels = {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: number for number, label in enumerate(self.labels)},
        }
        kind = next(name for name, head in _HUB_HEADS.items() if head == self.head)
        return {
            "model_type": "bert",
            "architectures": ["BertForPreTraining" if self.has_next_sentence else kind],
            **write_settings(self, _HUB_SETTINGS),
            "hidden_act": "gelu",
            **(labels if self.labels else {}),
        }

    @property
    def has_pooler(self) -> bool:
        return self.pooler or self.head == "classes"

    @property
    def has_next_sentence(self) -> bool:
        return self.next_sentence and self.pooler and self.head == "tokens"

    def layers_unlike(self, source: Self) -> tuple[str, ...]:
        head = () if (self.head, self.labels) == (source.head, source.labels) else (self.head,)
        return (*head, "pooler") if self.has_pooler and not source.has_pooler else head


class Attention(nn.Module):
    def __init__(self, config: BertConfig) -> None:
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
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.attention_norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.up = nn.Linear(config.width, config.hidden)
        self.down = nn.Linear(config.hidden, config.width)
        self.feed_forward_norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = self.attention_norm(x + self.dropout(self.attention(x, mask)))
        return self.feed_forward_norm(x + self.dropout(self.down(F.gelu(self.up(x)))))


class TokenHead(nn.Module):
    """Scores each token of the vocabulary against its own embedding."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.width, config.width)
        self.norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.bias = nn.Parameter(engine.zeros(config.vocabulary))

    def forward(self, x: Tensor, embeddings: Tensor) -> Tensor:
        return F.linear(self.norm(F.gelu(self.dense(x))), embeddings, self.bias)


class Bert(Encoder):
    """Maps token ids [batch, time] to what its head gives.

    | tokens  | logits [batch, time, vocabulary]                      |
    | classes | logits [batch, classes]                               |
    | spans   | logits [batch, time, 2], of an answer's start and end |
    | none    | features [batch, time, width]                         |
    """

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.position_embedding = nn.Embedding(config.context, config.width)
        self.segment_embedding = nn.Embedding(config.segments, config.width)
        self.norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(BertLayer(config) for _ in range(config.layers))
        if config.has_pooler:
            self.pooler = nn.Linear(config.width, config.width)
        if config.has_next_sentence:
            self.next_sentence = nn.Linear(config.width, 2)
        if config.head == "tokens":
            self.tokens = TokenHead(config)
        elif config.head == "classes":
            rate = config.classifier_dropout
            self.classifier_dropout = nn.Dropout(config.dropout if rate is None else rate)
            self.classes = nn.Linear(config.width, len(config.labels))
        elif config.head == "spans":
            self.spans = nn.Linear(config.width, 2)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim == 2:
                nn.init.normal_(parameter, std=INITIAL_DEVIATION)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        segments: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """`mask` [batch, time] is 0 or false on padding, and `segments` is 1 on a second text.

        With `chosen` [batch, count], the head sees only those positions of each row.
        """
        x = self.encode(tokens, mask, segments)
        if chosen is not None:
            x = x[engine.arange(len(x), device=x.device)[:, None], chosen]
        if self.config.head == "tokens":
            return self.tokens(x, self.embedding.weight)
        if self.config.head == "classes":
            return self.classes(self.classifier_dropout(self.pooler(x[:, 0]).tanh()))
        return self.spans(x) if self.config.head == "spans" else x

    def encode(
        self, tokens: Tensor, mask: Tensor | None = None, segments: Tensor | None = None
    ) -> Tensor:
        if (length := tokens.shape[1]) > self.config.context:
            raise ContextError(
                f"{length:,} tokens are beyond the model's context of {self.config.context:,}. "
                "Shorten the text."
            )
        first = self.segment_embedding.weight[0]
        x = self.embedding(tokens) + (
            first if segments is None else self.segment_embedding(segments)
        )
        x = self.dropout(self.norm(x + self.position_embedding.weight[:length]))
        visible = None if mask is None else mask.bool()[:, None, None, :]
        for block in self.blocks:
            x = block(x, visible)
        return x


_WEIGHTS = WeightNames(
    {
        "embedding": "bert.embeddings.word_embeddings",
        "position_embedding": "bert.embeddings.position_embeddings",
        "segment_embedding": "bert.embeddings.token_type_embeddings",
        "norm": "bert.embeddings.LayerNorm",
        "blocks.{}.attention.query": "bert.encoder.layer.{}.attention.self.query",
        "blocks.{}.attention.key": "bert.encoder.layer.{}.attention.self.key",
        "blocks.{}.attention.value": "bert.encoder.layer.{}.attention.self.value",
        "blocks.{}.attention.output": "bert.encoder.layer.{}.attention.output.dense",
        "blocks.{}.attention_norm": "bert.encoder.layer.{}.attention.output.LayerNorm",
        "blocks.{}.up": "bert.encoder.layer.{}.intermediate.dense",
        "blocks.{}.down": "bert.encoder.layer.{}.output.dense",
        "blocks.{}.feed_forward_norm": "bert.encoder.layer.{}.output.LayerNorm",
        "pooler": "bert.pooler.dense",
        "tokens": "cls.predictions",
        "tokens.dense": "cls.predictions.transform.dense",
        "tokens.norm": "cls.predictions.transform.LayerNorm",
        "next_sentence": "cls.seq_relationship",
        "classes": "classifier",
        "spans": "qa_outputs",
    },
    renamed={
        r"^(embeddings|encoder|pooler)\.": r"bert.\1.",
        r"\.gamma$": ".weight",  # as TensorFlow named them
        r"\.beta$": ".bias",
    },
    ignored=(
        ".position_ids",
        *(".decoder.weight", ".decoder.bias"),  # tied to the embedding, and to the head's bias
        *(".seq_relationship.weight", ".seq_relationship.bias"),
    ),
)
FAMILY = Family("Bert", ("bert",), BertConfig, Bert, _WEIGHTS)
