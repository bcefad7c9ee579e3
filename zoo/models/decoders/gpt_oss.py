"""gpt-oss: experts with biases and a clamped gate, attention with sinks, and a window in every
other block. Its experts are published in MXFP4."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from engine import Tensor, nn
from zoo.models.decoders.expert_files import MXFP4, Interleaved, InterleavedMXFP4
from zoo.models.decoders.experts import Mixture
from zoo.models.decoders.gguf.form import (
    EXPERTS,
    WINDOW,
    GptOssForm,
)
from zoo.models.decoders.rotary import (
    Scaling,
    Yarn,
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

_YARN = Yarn(32.0, 4096, truncate=False)


@dataclass(frozen=True)
class ClampedSwiGLU:
    steepness: float
    limit: float

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * (self.steepness * gate).sigmoid() * (up + 1)


@dataclass(frozen=True)
class GptOssConfig(AlternatingConfig):
    vocabulary: int = 201088
    context: int = 131072
    layers: int = 36
    heads: int = 64
    width: int = 2880
    key_value_heads: int | None = 8
    head_size: int | None = 64
    hidden: int = 2880  # each expert's width
    norm_epsilon: float = 1e-5
    rope_theta: float = 150000.0
    rope_scaling: Scaling | None = _YARN
    window: int | None = 128
    attention_bias: bool = True
    experts: int = 128
    chosen_experts: int = 4
    router_loss: float = 0.001  # the weight of the loss that evens out the experts' shares
    gate_steepness: float = 1.702
    gate_limit: float = 7.0
    mxfp4: bool = False  # whether the checkpoint has the experts packed

    MODEL_TYPE, ARCHITECTURE = "gpt_oss", "GptOssForCausalLM"
    PRESETS = small_sizes(
        experts=4, chosen_experts=2, router_loss=0.02, rope_scaling=None, tied=False
    ) | {
        "20b": {"layers": 24, "experts": 32},
        "120b": {},
    }
    HUB = TransformerConfig.HUB | {"gate_steepness": "swiglu_alpha", "gate_limit": "swiglu_limit"}

    def layout(self, number: int) -> Layout:
        return replace(
            super().layout(number),
            sinks=True,
            input_bias=self.attention_bias,
            output_bias=self.attention_bias,
            activation=ClampedSwiGLU(self.gate_steepness, self.gate_limit),
            mixture=Mixture(self.experts, self.chosen_experts, self.hidden, bias=True),
        )

    @classmethod
    def reads_quantized(cls, method: Any) -> bool:
        return bool(method == "mxfp4")

    @classmethod
    def read_own(cls, table: Mapping[str, Any], found: Mapping[str, Any]) -> dict[str, Any]:
        return {"mxfp4": bool(table.get("quantization_config"))}

    def to_hub(self) -> dict[str, Any]:
        """With no rotary settings, transformers would take the published YaRN."""
        return super().to_hub() | {"rope_scaling": (self.rope_scaling or Scaling()).to_hub()}


class GptOss(Transformer):
    def published_format(self, name: str) -> nn.BlockFormat | None:
        is_expert = ".experts." in name and name.endswith(".weight")
        return MXFP4 if self.config.mxfp4 and is_expert else None


_NAMES = hub_names(
    {"feed_forward.router": "mlp.router"}, groups={"experts": (Interleaved(), InterleavedMXFP4())}
)
_GGUF = GptOssForm(
    "gpt-oss",
    {**EXPERTS, "window": (WINDOW, int)},
    assumed={"tied": False},
    block={"feed_forward_norm": "post_attention_norm"},
)
GPT_OSS = Family("GptOss", ("gpt_oss",), GptOssConfig, GptOss, _NAMES, gguf=_GGUF)
