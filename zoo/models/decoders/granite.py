"""Granite: Llama with a fixed factor on the embedding, the scores, each branch and the logits."""

from dataclasses import dataclass, replace

from engine import Tensor
from zoo.models.decoders.llama import GGUF, LlamaConfig
from zoo.models.decoders.transformer import (
    Transformer,
)
from zoo.models.decoders.transformer_config import (
    Layout,
    small_sizes,
)
from zoo.models.decoders.transformer_names import hub_names
from zoo.models.family import Family


@dataclass(frozen=True)
class GraniteConfig(LlamaConfig):
    embedding_scale: float = 1.0
    score_scale: float = 1.0  # in place of 1 / sqrt(head size)
    branch_scale: float = 1.0
    logit_divisor: float = 1.0

    MODEL_TYPE, ARCHITECTURE = "granite", "GraniteForCausalLM"
    PRESETS = small_sizes(score_scale=0.125)
    HUB = LlamaConfig.HUB | {
        "embedding_scale": "embedding_multiplier",
        "score_scale": "attention_multiplier",
        "branch_scale": "residual_multiplier",
        "logit_divisor": "logits_scaling",
    }

    def layout(self, number: int) -> Layout:
        layout = super().layout(number)
        return replace(layout, scale=self.score_scale, branch_scale=self.branch_scale)


class Granite(Transformer):
    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens) * self.config.embedding_scale

    def logits(self, features: Tensor) -> Tensor:
        return self.head(features) / self.config.logit_divisor


_GGUF_KEYS = {
    "embedding_scale": ("embedding_scale", float),
    "score_scale": ("attention.scale", float),
    "branch_scale": ("residual_scale", float),
    "logit_divisor": ("logit_scale", float),
}
_GGUF = replace(GGUF, architecture="granite", keys=_GGUF_KEYS)
GRANITE = Family("Granite", ("granite",), GraniteConfig, Granite, hub_names(), gguf=_GGUF)
