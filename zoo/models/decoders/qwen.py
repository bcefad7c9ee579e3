"""Qwen 2 and 2.5, with biases on the queries, keys and values; and Qwen 3, dense or with experts,
which normalizes the queries and keys instead."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from zoo.models.decoders.expert_files import Separate, Stacked
from zoo.models.decoders.experts import Mixture
from zoo.models.decoders.gguf.form import (
    EXPERTS,
    TransformerForm,
)
from zoo.models.decoders.transformer import (
    Transformer,
)
from zoo.models.decoders.transformer_config import (
    AlternatingConfig,
    Layout,
    TransformerConfig,
    size,
    small_sizes,
)
from zoo.models.decoders.transformer_names import hub_names
from zoo.models.family import Family
from zoo.models.settings import refuse_variants

_QWEN_3 = {"context": 40960, "rope_theta": 1e6}


def _without_idle_window(table: Mapping[str, Any]) -> Mapping[str, Any]:
    """The file states a window even where it is switched off."""
    refuse_variants(table, {"use_sliding_window": (True, False)})
    return table if table.get("use_sliding_window") else {**table, "sliding_window": None}


@dataclass(frozen=True)
class QwenConfig(AlternatingConfig):
    vocabulary: int = 151936
    context: int = 32768
    key_value_heads: int | None = 32
    hidden: int = 22016
    window: int | None = None
    full_layers: int = 28  # Those after them have the window.

    HUB = TransformerConfig.HUB | {"full_layers": "max_window_layers"}
    MAY_BE_ZERO = (*TransformerConfig.MAY_BE_ZERO, "full_layers")

    def usually_slides(self, number: int) -> bool:
        return number >= self.full_layers

    @classmethod
    def usual_form(cls, table: Mapping[str, Any]) -> Mapping[str, Any]:
        return _without_idle_window({"sliding_window": 4096, **table})

    def to_hub(self) -> dict[str, Any]:
        return super().to_hub() | {"use_sliding_window": bool(self.window)}


@dataclass(frozen=True)
class Qwen2Config(QwenConfig):
    MODEL_TYPE, ARCHITECTURE = "qwen2", "Qwen2ForCausalLM"
    PRESETS = small_sizes() | {
        "0.5b": size(24, 14, 2, 896, 4864) | {"rope_theta": 1e6, "tied": True},
        "7b": size(28, 28, 4, 3584, 18944) | {"rope_theta": 1e6, "vocabulary": 152064},
    }

    def layout(self, number: int) -> Layout:
        return replace(super().layout(number), input_bias=True)


def _as_qwen_3(layout: Layout, bias: bool) -> Layout:
    return replace(layout, query_key_norm="each head", input_bias=bias, output_bias=bias)


@dataclass(frozen=True)
class Qwen3Config(QwenConfig):
    head_size: int | None = 128
    attention_bias: bool = False

    MODEL_TYPE, ARCHITECTURE = "qwen3", "Qwen3ForCausalLM"
    PRESETS = small_sizes() | {
        "0.6b": size(28, 16, 8, 1024, 3072) | _QWEN_3 | {"tied": True},
        "1.7b": size(28, 16, 8, 2048, 6144) | _QWEN_3 | {"tied": True},
        "8b": size(36, 32, 8, 4096, 12288) | _QWEN_3,
    }

    def layout(self, number: int) -> Layout:
        return _as_qwen_3(super().layout(number), self.attention_bias)


@dataclass(frozen=True)
class Qwen3MoeConfig(TransformerConfig):
    vocabulary: int = 151936
    context: int = 32768
    layers: int = 24
    width: int = 2048
    key_value_heads: int | None = 4
    hidden: int = 6144  # of the blocks that have no experts
    attention_bias: bool = False
    window: int | None = None
    experts: int = 128
    chosen_experts: int = 8
    expert_hidden: int = 768
    normalized_choice: bool = False  # whether the weights of the chosen experts sum to 1
    router_loss: float = 0.001  # the weight of the loss that evens out the experts' shares
    sparse_step: int = 1  # The last of every so many blocks has experts,
    dense_layers: tuple[int, ...] = ()  # unless it is one of these.

    MODEL_TYPE, ARCHITECTURE = "qwen3_moe", "Qwen3MoeForCausalLM"
    PRESETS = small_sizes(
        experts=8, chosen_experts=2, expert_hidden=128, normalized_choice=True, router_loss=0.02
    ) | {"30b": {"layers": 48, "head_size": 128, "normalized_choice": True} | _QWEN_3}
    HUB = TransformerConfig.HUB | {
        "experts": "num_experts",
        "expert_hidden": "moe_intermediate_size",
        "normalized_choice": "norm_topk_prob",
        "sparse_step": "decoder_sparse_step",
        "dense_layers": "mlp_only_layers",
    }
    MAY_BE_ZERO = (*TransformerConfig.MAY_BE_ZERO, "dense_layers")

    def layout(self, number: int) -> Layout:
        layout = replace(
            _as_qwen_3(super().layout(number), self.attention_bias), window=self.window
        )
        if number in self.dense_layers or (number + 1) % self.sparse_step:
            return layout
        sizes = self.experts, self.chosen_experts, self.expert_hidden
        return replace(layout, mixture=Mixture(*sizes, self.normalized_choice))

    @classmethod
    def usual_form(cls, table: Mapping[str, Any]) -> Mapping[str, Any]:
        newer = {"num_experts": table["num_local_experts"]} if "num_local_experts" in table else {}
        return _without_idle_window({"sliding_window": 4096, **table, **newer})

    def to_hub(self) -> dict[str, Any]:
        dense = list(self.dense_layers)
        return super().to_hub() | {
            "use_sliding_window": bool(self.window),
            "mlp_only_layers": dense,
        }


_EXPERT_NAMES = hub_names(groups={"experts": (Separate(), Stacked())})
_EXPERT_GGUF = TransformerForm(
    "qwen3moe",
    {**EXPERTS, "expert_hidden": ("expert_feed_forward_length", int)},
    assumed={"normalized_choice": True},
)
QWEN_2 = Family(
    "Qwen2", ("qwen2",), Qwen2Config, Transformer, hub_names(), gguf=TransformerForm("qwen2")
)
QWEN_3 = Family(
    "Qwen3", ("qwen3",), Qwen3Config, Transformer, hub_names(), gguf=TransformerForm("qwen3")
)
QWEN_3_MOE = Family(
    "Qwen3Moe", ("qwen3_moe",), Qwen3MoeConfig, Transformer, _EXPERT_NAMES, gguf=_EXPERT_GGUF
)
