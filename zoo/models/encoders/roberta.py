"""RoBERTa (Liu et al., 2019) and XLM-RoBERTa (Conneau et al., 2020): BERT with no segments, and
with positions that pass over the padding."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from engine import Tensor, nn
from zoo.models.encoders import bert
from zoo.models.encoders.interface import EncoderSettings
from zoo.models.family import Family
from zoo.models.weight_names import WeightNames, with_backbone


@dataclass(frozen=True)
class RobertaConfig(EncoderSettings):
    vocabulary: int = 50265
    first_position: int = 2  # one more than the padding token's id
    segment_rows: int = 1  # Only the first is used, for both texts of a pair.

    PRESETS: ClassVar = bert.SIZES
    MODEL_TYPE: ClassVar = "roberta"
    CLASS_NAME: ClassVar = "Roberta"
    KEYS: ClassVar = bert.KEYS | {
        "segment_rows": "type_vocab_size",
        "classifier_dropout": "classifier_dropout",
    }
    HUB_DEFAULTS: ClassVar = {"attention_dropout": 0.1, "context": 512, "segment_rows": 2}
    MASKED_WORDS_LAYER: ClassVar = "lm_head."

    @classmethod
    def _read_backbone(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        settings, padding = super()._read_backbone(table), cls._read_padding(table)
        if type(rows := settings["context"]) is int:
            settings["context"] = rows - padding - 1
        return settings | {"first_position": padding + 1}

    @classmethod
    def _read_padding(cls, table: Mapping[str, Any]) -> int:
        if type(padding := table.get("pad_token_id", 1)) is not int or padding < 0:
            raise ValueError(f"pad_token_id must be a token's id, not {reprlib.repr(padding)}")
        return padding

    def to_hub(self) -> dict[str, Any]:
        return super().to_hub() | {
            "max_position_embeddings": self.first_position + self.context,
            "pad_token_id": self.first_position - 1,
        }


@dataclass(frozen=True)
class XLMRobertaConfig(RobertaConfig):
    vocabulary: int = 250002

    MODEL_TYPE: ClassVar = "xlm-roberta"
    CLASS_NAME: ClassVar = "XLMRoberta"
    HUB_DEFAULTS: ClassVar = RobertaConfig.HUB_DEFAULTS | {"vocabulary": 30522}


class Roberta(bert.PostNormEncoder):
    def __init__(self, config: RobertaConfig) -> None:
        super().__init__(config)
        self._add_layers()
        self.summary_dropout = nn.Dropout(config.head_dropout)
        self._finish(lambda: bert.MaskedWords(config, "gelu"))

    def _add_layers(self) -> None:
        config = self.config
        self._add_backbone(config.first_position + config.context, config.segment_rows)

    def _embed(self, tokens: Tensor, segments: Tensor | None) -> Tensor:
        return self._words_in_place(tokens) + self.segment_embedding.weight[0]

    def _words_in_place(self, tokens: Tensor) -> Tensor:
        padding = self.config.first_position - 1
        is_word = (tokens != padding).int()
        positions = is_word.cumsum(1) * is_word + padding
        return self.embedding(tokens) + self.position_embedding(positions)

    def _through_neck(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.summary(self.summary_dropout(x[:, 0])).tanh() if self.config.neck else x


def weight_names(
    config: RobertaConfig, prefix: str = "roberta", backbone: Mapping[str, str] = bert.BACKBONE
) -> WeightNames:
    heads = {
        "tokens": "lm_head",
        "tokens.dense": "lm_head.dense",
        "tokens.norm": "lm_head.layer_norm",
        "summary": "classifier.dense",
        "classes": "classifier.out_proj" if config.neck else "classifier",
        "spans": "qa_outputs",
    }
    return WeightNames(
        *with_backbone(prefix, backbone, heads if config.has_head else {}), ignored=bert.IGNORED
    )


FAMILY = Family("Roberta", ("roberta",), RobertaConfig, Roberta, weight_names)
MULTILINGUAL = Family("XLMRoberta", ("xlm-roberta",), XLMRobertaConfig, Roberta, weight_names)
