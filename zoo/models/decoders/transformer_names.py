"""The names that transformers gives the shared decoder's weights."""

from collections.abc import Mapping

from zoo.models.weight_names import GroupForm, WeightNames

_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention": "self_attn",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
    "feed_forward.router": "mlp.gate",
    "feed_forward.experts": "mlp.experts",
}
# For blocks with a norm after each branch, where post_attention_layernorm means what it says.
NORMS_AFTER = {
    "post_attention_norm": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "post_feed_forward_norm": "post_feedforward_layernorm",
}
_RENAMED = {
    r"^(model\.)?language_model\.": "",  # in a checkpoint that also sees or hears
    r"^(?!model\.|lm_head\.)": "model.",
}
_NOT_OF_THE_TEXT_MODEL = (
    r"model\.(vision_tower|visual|multi_modal_projector|audio_tower|embed_vision|embed_audio|mtp)\."
)


def hub_names(
    block: Mapping[str, str] = {},
    outer: Mapping[str, str] = {},
    renamed: Mapping[str, str] = {},
    groups: Mapping[str, tuple[GroupForm, ...]] = {},
    modules: Mapping[str, str] = {},
) -> WeightNames:
    """With a family's own names for what lies in a `block`, and for what lies outside them."""
    inner = {f"blocks.{{}}.{k}": f"model.layers.{{}}.{v}" for k, v in {**_BLOCK, **block}.items()}
    return WeightNames(
        {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
        | inner
        | dict(outer),
        renamed={**_RENAMED, **renamed},
        ignored=(".rotary_emb.inv_freq",),  # follows from the settings
        skipped=_NOT_OF_THE_TEXT_MODEL,
        modules=modules,
        whole_modules={**modules, r"^model\.": "model.language_model."},
        groups=groups,
    )
