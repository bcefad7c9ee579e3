"""A tiny transformers model of each family of decoders, with settings that are not the defaults."""

import copy

import pytest
import torch
import transformers

from zoo.tokenizer import Tokenizer

WINDOW = 5
_SHAPE = {
    **{"vocab_size": 257, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": 7},
    **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512},
    "rms_norm_eps": 1e-3,
}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
ORIGINAL = {"original_max_position_embeddings": 32}


def rope(kind="default", **settings):
    return {"rope_type": kind, "rope_theta": 500.0, **settings}


def long_rope(pairs):
    factors = {"short_factor": [1 + n / 8 for n in range(pairs)]}
    return rope("longrope", **factors, long_factor=[2.0 + n for n in range(pairs)], **ORIGINAL)


SCALINGS = {
    "linear": rope("linear", factor=3.0),
    "llama3": rope("llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=3.0, **ORIGINAL),
    "yarn": rope("yarn", factor=4.0, beta_fast=4, beta_slow=0.5, **ORIGINAL),
    "yarn with a gain": rope("yarn", factor=4.0, attention_factor=1.5, **ORIGINAL),
    "yarn with mscale": rope("yarn", factor=8.0, mscale=2.0, mscale_all_dim=0.5, **ORIGINAL),
    "longrope": long_rope(8),
    "dynamic": rope("dynamic", factor=5.0),
    "proportional": rope("proportional", partial_rotary_factor=0.5, factor=2.0),
}
# By the family's name, and after a space by what else the sample has.
SAMPLES = {
    "GPT2": ("gpt2", {"n_inner": 48, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "Llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": rope()}),
    "Qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "Qwen3": ("qwen3", {"rope_parameters": rope("yarn", factor=4.0, **ORIGINAL)}),
    "Qwen3Moe": (
        "qwen3_moe",
        {"num_experts": 5, "moe_intermediate_size": 32, "mlp_only_layers": [0], **_EXPERTS},
    ),
    "Qwen3.5": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
            **{"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_conv_kernel_dim": 3},
            "rope_parameters": rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
        },
    ),
    "Mistral": ("mistral", {"sliding_window": WINDOW}),
    "Mixtral": ("mixtral", {"num_local_experts": 3, "sliding_window": WINDOW, **_EXPERTS}),
    "Gemma2": (
        "gemma2",
        {
            **{"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
            **{"query_pre_attn_scalar": 9, "sliding_window": WINDOW},
        },
    ),
    "Gemma3": (
        "gemma3_text",
        {
            **{"query_pre_attn_scalar": 9, **_ALTERNATING},
            "rope_parameters": {
                "full_attention": rope("linear", factor=4.0),
                "sliding_attention": rope(rope_theta=50.0),
            },
        },
    ),
    "Gemma4": (
        "gemma4_text",
        {
            **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
            **{"sliding_window": WINDOW, "layer_types": _ALTERNATING["layer_types"] * 2},
            **{"vocab_size_per_layer_input": 257, "hidden_size_per_layer_input": 32},
            **{"global_head_dim": 32, "final_logit_softcapping": 3.0},
        },
    ),
    "Gemma4 experts": (
        "gemma4_text",
        {
            **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
            **{"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0, **_ALTERNATING},
            **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 32},
        },
    ),
    "Phi3": (
        "phi3",
        {
            **{"head_dim": 8, "sliding_window": 40, **ORIGINAL},
            "rope_parameters": long_rope(3) | {"partial_rotary_factor": 0.75},
        },
    ),
    "SmolLM3": (
        "smollm3",
        {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "Olmo2": ("olmo2", {"attention_bias": True}),
    "Granite": (
        "granite",
        {
            **{"embedding_multiplier": 3.0, "attention_multiplier": 0.1},
            **{"residual_multiplier": 0.4, "logits_scaling": 2.0},
        },
    ),
    "GptOss": (
        "gpt_oss",
        {
            **{"num_local_experts": 4, "swiglu_limit": 1.5, "sliding_window": WINDOW, **_EXPERTS},
            "rope_parameters": rope("yarn", factor=16.0, truncate=False, **ORIGINAL),
        },
    ),
    "NanoChat": ("nanochat", {"final_logit_softcapping": 3.0, "rope_parameters": rope()}),
}


def configure(name, **changes):
    model_type, settings = SAMPLES[name]
    table = copy.deepcopy(_SHAPE | settings | changes)
    return transformers.AutoConfig.for_model(model_type, **table)


def randomized(model):
    """Weights large enough for sharp attention, and norms and biases that are not neutral."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            is_gain = tensor.ndim == 1 and bool((tensor == 1).all())
            tensor.normal_(float(is_gain), 0.5 if "router" in name or ".gate." in name else 0.2)
        model.get_output_embeddings().weight[256] = 0  # So that no text ends early.
    return model.eval()


def save(config, folder, **options):
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    randomized(model).save_pretrained(folder, **options)
    Tokenizer.byte_level().save(folder)
    return model


def load(folder):
    """Only transformers' eager attention has every family's scores."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def each(names, quick=()):
    """Parameters for a test, of which the default run has only the `quick` ones."""
    return [pytest.param(x, marks=() if x in quick else pytest.mark.exhaustive) for x in names]


def logits_of(reference, tokens):
    with torch.no_grad():
        return reference(torch.tensor(tokens)).logits.numpy()


def continuation(reference, prompt, count):
    """transformers' greedy tokens, through its own cache."""
    tokens = torch.tensor([prompt])
    made = reference.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )
    return made[0, len(prompt) :].tolist()
