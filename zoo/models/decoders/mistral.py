"""Mistral (Jiang et al., 2023), whose blocks may see only a window, and its mixture, Mixtral."""

from dataclasses import dataclass, replace
from typing import Any

from zoo.models.decoders import llama
from zoo.models.decoders.expert_files import Separate, Stacked
from zoo.models.decoders.experts import Mixture
from zoo.models.decoders.gguf.form import (
    EXPERTS,
    WINDOW,
)
from zoo.models.decoders.transformer import (
    Transformer,
)
from zoo.models.decoders.transformer_config import (
    AlternatingConfig,
    Layout,
    TransformerConfig,
    small_sizes,
)
from zoo.models.decoders.transformer_names import hub_names
from zoo.models.family import Family


@dataclass(frozen=True)
class MistralConfig(AlternatingConfig):
    context: int = 131072
    key_value_heads: int | None = 8
    hidden: int = 14336

    MODEL_TYPE, ARCHITECTURE = "mistral", "MistralForCausalLM"
    PRESETS = small_sizes(window=128) | {"7b": {"context": 32768, "norm_epsilon": 1e-5}}

    def usually_slides(self, number: int) -> bool:
        return True

    def to_hub(self) -> dict[str, Any]:
        """With layer_types, transformers takes it for another family, Ministral."""
        table = super().to_hub()
        if not self.layer_types:
            del table["layer_types"]
        return table


@dataclass(frozen=True)
class MixtralConfig(TransformerConfig):
    context: int = 131072
    key_value_heads: int | None = 8
    hidden: int = 14336  # each expert's width
    norm_epsilon: float = 1e-5
    rope_theta: float = 1e6
    window: int | None = None
    experts: int = 8
    chosen_experts: int = 2
    router_loss: float = 0.001  # the weight of the loss that evens out the experts' shares
    jitter: float = 0.0

    MODEL_TYPE, ARCHITECTURE = "mixtral", "MixtralForCausalLM"
    PRESETS = small_sizes(experts=4, router_loss=0.02) | {"8x7b": {"context": 32768}}
    HUB = TransformerConfig.HUB | {"jitter": "router_jitter_noise"}
    MAY_BE_ZERO = (*TransformerConfig.MAY_BE_ZERO, "jitter")

    def layout(self, number: int) -> Layout:
        mixture = Mixture(self.experts, self.chosen_experts, self.hidden, jitter=self.jitter)
        return replace(super().layout(number), window=self.window, mixture=mixture)


_MIXTRAL_NAMES = hub_names(
    {
        "feed_forward.router": "block_sparse_moe.gate",
        "feed_forward.experts": "block_sparse_moe.experts",
    },
    renamed={r"\.mlp\.": ".block_sparse_moe."},
    modules={r"\.block_sparse_moe\.": ".mlp."},
    groups={"experts": (Separate("w1", "w3", "w2"), Stacked())},
)
_WINDOW = {"window": (WINDOW, int)}
_AS_LLAMA = replace(llama.GGUF, biases=False, ignores_window=True, assumed={"window": None})
_MISTRAL_GGUF = replace(_AS_LLAMA, keys=_WINDOW, marks=(WINDOW,))
_MIXTRAL_GGUF = replace(
    _AS_LLAMA, keys={**_WINDOW, **EXPERTS}, marks=("expert_count", "expert_used_count")
)
MISTRAL = Family(
    "Mistral", ("mistral", "mistral3"), MistralConfig, Transformer, hub_names(), gguf=_MISTRAL_GGUF
)
MIXTRAL = Family(
    "Mixtral", ("mixtral",), MixtralConfig, Transformer, _MIXTRAL_NAMES, gguf=_MIXTRAL_GGUF
)
