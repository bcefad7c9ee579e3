"""Llama 2 to 3.2 and SmolLM2, which are the shared decoder as it stands."""

from dataclasses import dataclass, replace

from zoo.models.decoders.gguf.form import (
    TransformerForm,
)
from zoo.models.decoders.rotary import (
    RopeScaling,
)
from zoo.models.decoders.transformer import (
    Transformer,
)
from zoo.models.decoders.transformer_config import (
    Layout,
    TransformerConfig,
    size,
    small_sizes,
)
from zoo.models.decoders.transformer_names import hub_names
from zoo.models.family import Family

_SMOL = {"vocabulary": 49152, "context": 8192, "rope_theta": 1e5, "tied": True}
_LLAMA_3 = {"vocabulary": 128256, "context": 131072, "rope_theta": 5e5}
_LLAMA_3_1 = _LLAMA_3 | {"rope_scaling": RopeScaling(8.0, 8192)}
_LLAMA_3_2 = _LLAMA_3 | {"rope_scaling": RopeScaling(32.0, 8192), "tied": True}
_PUBLISHED = {
    "135m": size(30, 9, 3, 576, 1536) | _SMOL,
    "360m": size(32, 15, 5, 960, 2560) | _SMOL,
    "1b": size(16, 32, 8, 2048, 8192) | _LLAMA_3_2,
    "3b": size(28, 24, 8, 3072, 8192) | _LLAMA_3_2,
    "7b": size(32, 32, 32, 4096, 11008) | {"context": 4096},
    "8b": size(32, 32, 8, 4096, 14336) | _LLAMA_3_1,
    "70b": size(80, 64, 8, 8192, 28672) | _LLAMA_3_1,
}


@dataclass(frozen=True)
class LlamaConfig(TransformerConfig):
    attention_bias: bool = False
    feed_forward_bias: bool = False

    MODEL_TYPE, ARCHITECTURE = "llama", "LlamaForCausalLM"
    PRESETS = small_sizes() | {k: v | {"norm_epsilon": 1e-5} for k, v in _PUBLISHED.items()}

    def layout(self, number: int) -> Layout:
        return replace(
            super().layout(number),
            input_bias=self.attention_bias,
            output_bias=self.attention_bias,
            feed_forward_bias=self.feed_forward_bias,
        )


class Llama(Transformer):
    """Maps token ids [batch, time] to logits [batch, time, vocabulary]."""


GGUF = TransformerForm("llama", interleaved=True, biases=True, rotary_factors=True)
LLAMA = Family("Llama", ("llama",), LlamaConfig, Llama, hub_names(), gguf=GGUF)
