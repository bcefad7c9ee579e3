"""DistilBERT (Sanh et al., 2019): half of BERT's layers, with no segments and no pooler."""

from dataclasses import dataclass
from typing import ClassVar

import engine.nn.functional as F
from engine import Tensor
from zoo.models.encoders.bert import SIZES, MaskedWords, PostNormEncoder
from zoo.models.encoders.interface import EncoderSettings
from zoo.models.family import Family
from zoo.models.weight_names import WeightNames, with_backbone


@dataclass(frozen=True)
class DistilBertConfig(EncoderSettings):
    layers: int = 6
    classifier_dropout: float = 0.2  # of a whole text's classifier
    answer_dropout: float = 0.1

    PRESETS: ClassVar = {"tiny": SIZES["tiny"], "base": {}}
    MODEL_TYPE: ClassVar = "distilbert"
    CLASS_NAME: ClassVar = "DistilBert"
    KEYS: ClassVar = {
        "vocabulary": "vocab_size",
        "context": "max_position_embeddings",
        "layers": "n_layers",
        "heads": "n_heads",
        "width": "dim",
        "hidden": "hidden_dim",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "classifier_dropout": "seq_classif_dropout",
        "answer_dropout": "qa_dropout",
        "activation": "activation",
    }
    MASKED_WORDS_LAYER: ClassVar = "vocab_transform."

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm_epsilon != EncoderSettings.norm_epsilon:
            raise ValueError("DistilBERT's files have no place for another norm_epsilon")

    @property
    def head_dropout(self) -> float:
        rates = {"tags": self.dropout, "spans": self.answer_dropout}
        return rates.get(self.head, super().head_dropout)


class DistilBert(PostNormEncoder):
    def __init__(self, config: DistilBertConfig) -> None:
        super().__init__(config)
        self._add_backbone(config.context, drops_attention_output=False)
        self._finish(lambda: MaskedWords(config, config.activation))

    def _embed(self, tokens: Tensor, segments: Tensor | None) -> Tensor:
        return self.embedding(tokens) + self.position_embedding.weight[: tokens.shape[1]]

    def _through_neck(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return F.relu(self.summary(x[:, 0])) if self.config.neck else x


_BACKBONE = {
    "embedding": "embeddings.word_embeddings",
    "position_embedding": "embeddings.position_embeddings",
    "norm": "embeddings.LayerNorm",
    "blocks.{}.attention.query": "transformer.layer.{}.attention.q_lin",
    "blocks.{}.attention.key": "transformer.layer.{}.attention.k_lin",
    "blocks.{}.attention.value": "transformer.layer.{}.attention.v_lin",
    "blocks.{}.attention.output": "transformer.layer.{}.attention.out_lin",
    "blocks.{}.attention_norm": "transformer.layer.{}.sa_layer_norm",
    "blocks.{}.up": "transformer.layer.{}.ffn.lin1",
    "blocks.{}.down": "transformer.layer.{}.ffn.lin2",
    "blocks.{}.feed_forward_norm": "transformer.layer.{}.output_layer_norm",
}
_HEADS = {
    "tokens": "vocab_projector",
    "tokens.dense": "vocab_transform",
    "tokens.norm": "vocab_layer_norm",
    "summary": "pre_classifier",
    "classes": "classifier",
    "spans": "qa_outputs",
}


def _weight_names(config: DistilBertConfig) -> WeightNames:
    names = with_backbone("distilbert", _BACKBONE, _HEADS if config.has_head else {})
    return WeightNames(*names, ignored=(".position_ids", "vocab_projector.weight"))


FAMILY = Family("DistilBert", ("distilbert",), DistilBertConfig, DistilBert, _weight_names)
