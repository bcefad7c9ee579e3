"""MPNet (Song et al., 2020): RoBERTa with T5's learned bias for the distance between two tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import engine
from engine import Tensor, nn
from zoo.models.encoders import bert, roberta
from zoo.models.family import Family

BUCKETS = 32  # half for the keys before a query, and half for those after it
EXACT = 8  # Distances below this have a bucket each. From there a bucket is √2 times the last.


@dataclass(frozen=True)
class MPNetConfig(roberta.RobertaConfig):
    vocabulary: int = 30527

    MODEL_TYPE: ClassVar = "mpnet"
    CLASS_NAME: ClassVar = "MPNet"
    KEYS: ClassVar = bert.KEYS
    HUB_DEFAULTS: ClassVar = {"attention_dropout": 0.1, "context": 512}
    VARIANTS: ClassVar = roberta.RobertaConfig.VARIANTS | {
        "relative_attention_num_buckets": (BUCKETS,)
    }

    @classmethod
    def _read_padding(cls, table: Mapping[str, Any]) -> int:
        """transformers takes this one, whatever pad_token_id is."""
        return 1


class MPNet(roberta.Roberta):
    def _add_layers(self) -> None:
        self._add_backbone(self.config.first_position + self.config.context)
        self.distance_embedding = nn.Embedding(BUCKETS, self.config.heads)

    def _embed(self, tokens: Tensor, segments: Tensor | None) -> Tensor:
        return self._words_in_place(tokens)

    def _visible(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        visible = super()._visible(tokens, mask)
        places = engine.arange(tokens.shape[1], device=tokens.device)
        bias = self.distance_embedding(_bucket(places - places[:, None])).permute(2, 0, 1)[None]
        return bias if visible is None else engine.where(visible, bias, -math.inf)


def _bucket(offset: Tensor) -> Tensor:
    """Squares are compared, since a logarithm's rounding would decide at 16, 32 and 64."""
    distance, half = offset.abs(), BUCKETS // 2
    bucket = distance.clamp(max=EXACT) + half * (offset > 0)
    for step in range(1, half - EXACT):
        bucket = bucket + (distance * distance >= EXACT**2 * 2**step)
    return bucket


_BACKBONE = bert.BACKBONE | {
    "blocks.{}.attention.query": "encoder.layer.{}.attention.attn.q",
    "blocks.{}.attention.key": "encoder.layer.{}.attention.attn.k",
    "blocks.{}.attention.value": "encoder.layer.{}.attention.attn.v",
    "blocks.{}.attention.output": "encoder.layer.{}.attention.attn.o",
    "blocks.{}.attention_norm": "encoder.layer.{}.attention.LayerNorm",
    "distance_embedding": "encoder.relative_attention_bias",
}
_weight_names = partial(roberta.weight_names, prefix="mpnet", backbone=_BACKBONE)

FAMILY = Family("MPNet", ("mpnet",), MPNetConfig, MPNet, _weight_names)
