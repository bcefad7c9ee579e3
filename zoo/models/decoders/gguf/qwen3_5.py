"""Qwen 3.5 in GGUF, which deals the value heads to the key heads in turn, and not in groups."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine import Tensor
from zoo.models.decoders.gguf.description import Description
from zoo.models.decoders.gguf.form import TransformerForm

_LINEAR_NAMES = {
    "attention.gate": "attn_gate",
    "attention.strength": "ssm_beta",
    "attention.step": "ssm_alpha",
    "attention.step_offset": "ssm_dt.bias",
    "attention.log_rate": "ssm_a",
    "attention.convolution": "ssm_conv1d.weight",
    "attention.norm": "ssm_norm",
}
_KEYS = {
    "period": ("full_attention_interval", int),
    "taps": ("ssm.conv_kernel", int),
    "linear_key_size": ("ssm.state_size", int),
    "linear_key_heads": ("ssm.group_count", int),
    "linear_value_heads": ("ssm.time_step_rank", int),
}


@dataclass(frozen=True)
class Qwen35Form(TransformerForm):
    def describe(self, config: Any) -> Description:
        made, pairs = super().describe(config), self.main_rope(config).size // 2
        made.keys[_KEYS["period"][0]] = [*config.layer_kinds(), "full_attention"].index(
            "full_attention"
        ) + 1
        made.keys["ssm.inner_size"] = config.linear_widths[2]
        # How many pairs take each of a picture's three positions.
        made.keys["rope.dimension_sections"] = [*((pairs + n) // 3 for n in (2, 1, 0)), 0]
        return made

    def settings(self, file: Description) -> dict[str, Any]:
        """The blocks that guess further tokens come last."""
        found = super().settings(file)
        layers = found["layers"] - file.get("nextn_predict_layers", int, 0)
        return found | {"layers": layers, "linear_value_size": found["linear_key_size"]}

    def lost(self, config: Any, again: Any) -> list[str]:
        is_kept = config.linear_value_size == again.linear_value_size
        return super().lost(config, again) + ([] if is_kept else ["linear_value_head_dim"])

    def tensor_name(self, name: str, config: Any) -> str:
        usual = super().tensor_name(name, config)
        return usual.replace("attn_output", "ssm_out") if _is_linear(name, config) else usual

    def is_unused(self, stored: str, config: Any) -> bool:
        return (found := re.match(r"blk\.(\d+)\.", stored)) is not None and int(
            found[1]
        ) >= config.layers

    def order(
        self, name: str, shape: tuple[int, ...], config: Any
    ) -> tuple[int, np.ndarray] | None:
        heads, groups = config.linear_value_heads, config.linear_key_heads
        if (
            heads == groups
            or not _is_linear(name, config)
            or (part := name.split(".")[3]) == "norm"
        ):
            return None
        dim = int(part == "output")
        before = sum(config.linear_widths[:2]) if part in ("query_key_value", "convolution") else 0
        values = np.arange(before, shape[dim]).reshape(groups, heads // groups, -1)
        return dim, np.concatenate([np.arange(before), values.swapaxes(0, 1).flatten()])

    def has_whole_gain(self, name: str) -> bool:
        return super().has_whole_gain(name) and not name.endswith("attention.norm.weight")

    def to_file(self, name: str, weight: Tensor) -> Tensor:
        if name.endswith(".log_rate"):
            return -weight.float().exp()
        return weight[:, 0] if name.endswith(".convolution") else super().to_file(name, weight)

    def from_file(self, name: str, weight: Tensor) -> Tensor:
        if name.endswith(".log_rate"):
            return (-weight.float()).log()
        return weight[:, None] if name.endswith(".convolution") else super().from_file(name, weight)


def _is_linear(name: str, config: Any) -> bool:
    found = re.match(r"blocks\.(\d+)\.attention\.", name)
    return found is not None and config.layer_kinds()[int(found[1])] == "linear_attention"


FORM = Qwen35Form(
    "qwen35",
    _KEYS,
    assumed={"period": 4},
    block=_LINEAR_NAMES | {"feed_forward_norm": "post_attention_norm"},
    partial_rotary=True,
    whole_gains=True,
)
