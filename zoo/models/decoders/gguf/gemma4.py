"""Gemma 4 in GGUF, where some settings have a value for each block."""

import re
from dataclasses import dataclass
from typing import Any

from zoo.models.decoders.gguf.description import Description
from zoo.models.decoders.gguf.form import EXPERTS, WINDOW, TransformerForm
from zoo.models.decoders.gguf.rope import FACTORS

_PATTERN, _SHARED = "attention.sliding_window_pattern", "attention.head_count_kv"
_KEYS = {
    **EXPERTS,
    "expert_hidden": ("expert_feed_forward_length", int),
    "window": (WINDOW, int),
    "logit_cap": ("final_logit_softcapping", float),
    "local_rope_theta": ("rope.freq_base_swa", float),
    "reusing_layers": ("attention.shared_kv_layers", int),
    "block_input_width": ("embedding_length_per_layer_input", int),
}
_ASSUMED = {
    **dict.fromkeys(("experts", "chosen_experts", "expert_hidden", "logit_cap")),
    **{"local_rope_theta": 10000.0, "reusing_layers": 0},
}
_BLOCK = {
    "router": "ffn_gate_inp",
    "router.input_scale": "ffn_gate_inp.scale",
    "router.expert_scale": "ffn_down_exps.scale",
    **{f"experts.{each}": f"ffn_{each}_exps" for each in ("gate", "up", "down")},
    "experts_norm": "pre_ffw_norm_2",
    "post_experts_norm": "post_ffw_norm_2",
    "post_dense_norm": "post_ffw_norm_1",
    "input_gate": "inp_gate",
    "input_projection": "proj",
    "post_input_norm": "post_norm",
    "output_scale": "layer_output_scale.weight",
}
_OUTER = {
    "block_inputs.embedding": "per_layer_token_embd",
    "block_inputs.projection": "per_layer_model_proj",
    "block_inputs.norm": "per_layer_proj_norm",
}


@dataclass(frozen=True)
class Gemma4Form(TransformerForm):
    def describe(self, config: Any) -> Description:
        made, layouts, size = super().describe(config), config.layouts, config.key_shape[1]
        made.keys[_PATTERN] = [config.slides(number) for number in range(config.layers)]
        made.keys[_SHARED] = [layout.key_value_heads for layout in layouts]
        made.keys["feed_forward_length"] = [layout.hidden for layout in layouts]
        local = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
        made.keys.update(dict.fromkeys(local, size))
        if "rope.scaling.type" not in made.keys:
            made.factors.setdefault(FACTORS, (1.0,) * (layouts[-1].head_size // 2))
        return made

    def settings(self, file: Description) -> dict[str, Any]:
        found, slides = super().settings(file), file.for_each_block(_PATTERN, bool)
        if FACTORS not in file.factors or not slides:
            raise ValueError(f"the blocks without a window need {FACTORS}, and no other scaling")
        shared = file.for_each_block(_SHARED, int)
        hidden = file.for_each_block("feed_forward_length", int)
        own = (n for n in range(len(slides) - found["reusing_layers"]) if not slides[n])
        return found | {
            "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
            "head_size": file.get("attention.key_length_swa", int),
            "global_head_size": found["head_size"],
            "key_value_heads": shared[slides.index(True) if any(slides) else 0],
            "global_key_value_heads": shared[-1],
            "keys_as_values": f"blk.{next(own, 0)}.attn_v.weight" not in file.shapes,
            "double_hidden": hidden[-1] != hidden[0],
        }

    def lost(self, config: Any, again: Any) -> list[str]:
        """llama.cpp reuses the keys of the last two blocks that have any: a window's, and all."""
        last, lost = config.layers - config.reusing_layers - 1, super().lost(config, again)
        reusing = range(last + 1, config.layers)
        if any(config.source(number) != last - config.slides(number) for number in reusing):
            lost.append("num_kv_shared_layers")
        if config.block_input_width and config.block_vocabulary not in (None, config.vocabulary):
            lost.append("vocab_size_per_layer_input")
        return lost

    def is_unused(self, stored: str, config: Any) -> bool:
        found = re.match(r"blk\.(\d+)\.attn_(k|v|k_norm)\.", stored)
        return found is not None and int(found[1]) >= config.layers - config.reusing_layers


FORM = Gemma4Form("gemma4", _KEYS, _ASSUMED, _BLOCK, _OUTER, rotary_factors=True)
