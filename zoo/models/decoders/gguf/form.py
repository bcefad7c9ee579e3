"""How GGUF names a family's settings and weights, and what llama.cpp takes for granted of it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from engine import Tensor
from zoo.models.decoders.gguf.description import Description
from zoo.models.decoders.gguf.rope import describe_rope, read_rope
from zoo.models.decoders.rotary import Rope, Yarn
from zoo.models.weight_names import WeightNames

WINDOW = "attention.sliding_window"

_OUTER = {
    "embedding": "token_embd",
    "position_embedding": "position_embd",
    "norm": "output_norm",
    "head": "output",
}
_BLOCK = {
    "attention_norm": "attn_norm",
    "attention.query_key_value": "attn_qkv",
    "attention.query": "attn_q",
    "attention.key": "attn_k",
    "attention.value": "attn_v",
    "attention.output": "attn_output",
    "attention.query_norm": "attn_q_norm",
    "attention.key_norm": "attn_k_norm",
    "attention.sinks": "attn_sinks.weight",
    "post_attention_norm": "post_attention_norm",
    "feed_forward_norm": "ffn_norm",
    "feed_forward.gate": "ffn_gate",
    "feed_forward.up": "ffn_up",
    "feed_forward.gate_up": "ffn_up",
    "feed_forward.down": "ffn_down",
    "feed_forward.router": "ffn_gate_inp",
    **{f"feed_forward.experts.{each}": f"ffn_{each}_exps" for each in ("gate", "up", "down")},
    "post_feed_forward_norm": "post_ffw_norm",
}
_SIZES = {
    "context": ("context_length", int),
    "layers": ("block_count", int),
    "heads": ("attention.head_count", int),
    "width": ("embedding_length", int),
}
_WHOLE_CONTEXT = "zoo.context_length"  # where context_length is cut to a window

Keys = Mapping[str, tuple[str, type]]  # each setting's key and type
EXPERTS: Keys = {"experts": ("expert_count", int), "chosen_experts": ("expert_used_count", int)}


@dataclass(frozen=True)
class GGUFForm:
    """`settings` gives what llama.cpp would compute with. So a model that it does not give back is
    one that the format cannot hold."""

    architecture: str
    keys: Keys = field(default_factory=dict)  # beyond the usual ones
    assumed: Mapping[str, Any] = field(default_factory=dict)  # settings that have no key
    block: Mapping[str, str] = field(default_factory=dict)  # names that are not the usual ones
    outer: Mapping[str, str] = field(default_factory=dict)
    marks: tuple[str, ...] = ()  # the keys that tell it from other families of its architecture

    def describe(self, config: Any) -> Description:
        made = Description(self.architecture)
        for name, (key, kind) in {**_SIZES, **self.keys}.items():
            if (value := getattr(config, name)) is not None:
                made.keys[key] = kind(value)
        made.keys["feed_forward_length"] = config.hidden or 4 * config.width
        return made

    def settings(self, file: Description) -> dict[str, Any]:
        if not file.get("attention.causal", bool, True):
            raise ValueError(
                f"{file.architecture}.attention.causal is false, which is not supported"
            )
        if (embedding := file.shapes.get("token_embd.weight")) is None:
            raise ValueError("token_embd.weight is missing")
        found = {name: file.get(*key) for name, key in _SIZES.items()}
        for name, (key, kind) in self.keys.items():  # A 0 there means that there is none.
            if name not in self.assumed or file.keys.get(key):
                found[name] = file.get(key, kind)
        found["hidden"] = next(iter(file.for_each_block("feed_forward_length", int)), 0)
        tied = "output.weight" not in file.shapes
        return {"vocabulary": embedding[0], "tied": tied, **self.assumed, **found}

    def lost(self, config: Any, again: Any) -> list[str]:
        """What of a model is not in the one that its description reads back as."""
        return []

    @cached_property
    def _names(self) -> WeightNames:
        inner = {f"blocks.{{}}.{k}": f"blk.{{}}.{v}" for k, v in {**_BLOCK, **self.block}.items()}
        return WeightNames({**_OUTER, **self.outer, **inner})

    def tensor_name(self, name: str, config: Any) -> str:
        return self._names.tensor(name)

    def is_unused(self, stored: str, config: Any) -> bool:
        """Of a tensor in a file that the model has no place for."""
        return False

    def order(
        self, name: str, shape: tuple[int, ...], config: Any
    ) -> tuple[int, np.ndarray] | None:
        """If the file has a tensor's rows or columns in another order: that dimension, and which of
        ours lies at each place."""
        return None

    def to_file(self, name: str, weight: Tensor) -> Tensor:
        return weight

    def from_file(self, name: str, weight: Tensor) -> Tensor:
        return weight


@dataclass(frozen=True)
class TransformerForm(GGUFForm):
    """For the families of the shared decoder."""

    interleaved: bool = False  # whether llama.cpp turns a head's feature 2i with 2i + 1
    biases: bool = False  # whether it takes any that are there, and not only the family's usual
    rotary_factors: bool = False  # whether it divides the frequencies by a tensor
    partial_rotary: bool = False
    ignores_window: bool = False  # Then it is right only up to the window, which ends its context.
    whole_gains: bool = False  # whether its norms' weights are ours plus 1

    def describe(self, config: Any) -> Description:
        made, last = super().describe(config), config.layouts[-1]
        made.keys.update(
            {
                "vocab_size": config.vocabulary,
                "attention.head_count_kv": last.key_value_heads,
                "attention.key_length": last.head_size,
                "attention.value_length": last.head_size,
                "attention.layer_norm_rms_epsilon": float(config.norm_epsilon),
            }
        )
        describe_rope(self.main_rope(config), made, self.rotary_factors)
        if self.ignores_window and (config.window or config.context) < config.context:
            made.keys.update({"context_length": config.window, _WHOLE_CONTEXT: config.context})
        return made

    def main_rope(self, config: Any) -> Rope:
        size = int(config.layouts[-1].head_size * getattr(config, "rotary_share", 1))
        return Rope(size, config.rope_theta, config.rope_scaling)

    def settings(self, file: Description) -> dict[str, Any]:
        if context := file.get(_WHOLE_CONTEXT, int, None):
            file = replace(file, keys=file.keys | {"context_length": context})
        found = super().settings(file)
        head_size = file.get("attention.key_length", int, found["width"] // (found["heads"] or 1))
        rope = read_rope(file, head_size)
        if self.partial_rotary:
            found["rotary_share"] = (rope.size + 1e-9 * (rope.size < head_size)) / (head_size or 1)
        elif rope.size != head_size:
            raise ValueError("rotating only a part of each head is not supported")
        if self.biases:
            found["attention_bias"] = "blk.0.attn_q.bias" in file.shapes
            found["feed_forward_bias"] = "blk.0.ffn_up.bias" in file.shapes
        if "attention.head_count_kv" in file.keys:
            shared = next(iter(file.for_each_block("attention.head_count_kv", int)), None)
        else:
            shared = None
        return found | {
            "key_value_heads": shared,
            "head_size": head_size,
            "norm_epsilon": file.get("attention.layer_norm_rms_epsilon", float),
            "rope_theta": rope.theta,
            "rope_scaling": rope.scaling,
        }

    def lost(self, config: Any, again: Any) -> list[str]:
        ours, theirs = _effects(config), _effects(again)
        return [name for name in ours if not _are_alike(ours[name], theirs[name])]

    def order(
        self, name: str, shape: tuple[int, ...], config: Any
    ) -> tuple[int, np.ndarray] | None:
        if not (self.interleaved and re.search(r"\.attention\.(query|key)\.", name)):
            return None
        return 0, np.arange(shape[0]).reshape(-1, 2, config.key_shape[1] // 2).mT.flatten()

    def has_whole_gain(self, name: str) -> bool:
        return self.whole_gains and name.endswith("norm.weight")

    def to_file(self, name: str, weight: Tensor) -> Tensor:
        return weight.float() + 1 if self.has_whole_gain(name) else weight

    def from_file(self, name: str, weight: Tensor) -> Tensor:
        return weight.float() - 1 if self.has_whole_gain(name) else weight


def _effects(config: Any) -> dict[str, list[Any]]:
    """What each block computes, by the keys of config.json that would change it."""
    effects: dict[str, list[Any]] = {"tie_word_embeddings": [config.tied]}
    for layout, kind in zip(config.layouts, config.layer_kinds(), strict=True):
        rope, mixture = layout.rope, layout.mixture
        scaling = rope and rope.scaling
        window = min(layout.window or config.context, config.context)
        for name, values in {
            "sliding_window or layer_types": [window, kind == "linear_attention"],
            "rotary settings": [
                *(rope.frequencies() if rope else ()),
                *((scaling.gain, scaling.regime(config.context)) if scaling else (1, 0)),
            ],
            "query_pre_attn_scalar": [layout.scale or layout.head_size**-0.5],
            "attn_logit_softcapping": [layout.score_cap or 0],
            "attention_bias": [layout.input_bias, layout.output_bias],
            "mlp_bias": [layout.feed_forward_bias],
            "mlp_only_layers, decoder_sparse_step or norm_topk_prob": [
                bool(mixture),
                bool(mixture and mixture.normalized),
            ],
            "swiglu_limit or swiglu_alpha": list(vars(layout.activation).values()),
        }.items():
            effects.setdefault(name, []).extend(values)
    return effects | {"final_logit_softcapping": [getattr(config, "logit_cap", 0) or 0]}


def _are_alike(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=1e-5, atol=0)


@dataclass(frozen=True)
class GemmaForm(TransformerForm):
    """llama.cpp knows the scale of the scores only by the number of blocks."""

    large: int = 0  # so many has the one size that divides by the root of width / heads

    def describe(self, config: Any) -> Description:
        made = super().describe(config)
        if "period" in self.keys:  # The usual order of windows, if the blocks follow one.
            kinds = [*config.layer_kinds(), "full_attention"]
            made.keys[self.keys["period"][0]] = kinds.index("full_attention") + 1
        return made

    def settings(self, file: Description) -> dict[str, Any]:
        found = super().settings(file)
        is_large = found["layers"] == self.large
        return found | {"score_size": found["width"] // found["heads"] if is_large else None}


@dataclass(frozen=True)
class GptOssForm(TransformerForm):
    def settings(self, file: Description) -> dict[str, Any]:
        """The file cannot say that the published YaRN blends from between two pairs."""
        found = super().settings(file)
        if isinstance(scaling := found["rope_scaling"], Yarn):
            found["rope_scaling"] = replace(scaling, truncate=False)
        return found | {"hidden": file.get("expert_feed_forward_length", int)}

    def describe(self, config: Any) -> Description:
        made = super().describe(config)
        made.keys["expert_feed_forward_length"] = config.hidden
        return made
