"""How GGUF names and orders the settings and the weights of GPT-2 and Llama."""

import re
import reprlib
from dataclasses import replace
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from zoo.errors import ZooError
from zoo.gguf.file import GGUFFile
from zoo.models import GPT2Config, LlamaConfig, RopeScaling
from zoo.models.decoders.llama import rotary_frequencies

Config = GPT2Config | LlamaConfig

ROPE_FACTORS = "rope_freqs.weight"  # what each rotary frequency is divided by
ARCHITECTURES: dict[str, type[Config]] = {"gpt2": GPT2Config, "llama": LlamaConfig}

_LLAMA_3_CONTEXT = 8192
_LAYERS = {
    "embedding": "token_embd",
    "position_embedding": "position_embd",
    "blocks.{}.attention_norm": "blk.{}.attn_norm",
    "blocks.{}.attention.query_key_value": "blk.{}.attn_qkv",
    "blocks.{}.attention.query": "blk.{}.attn_q",
    "blocks.{}.attention.key": "blk.{}.attn_k",
    "blocks.{}.attention.value": "blk.{}.attn_v",
    "blocks.{}.attention.output": "blk.{}.attn_output",
    "blocks.{}.feed_forward_norm": "blk.{}.ffn_norm",
    "blocks.{}.feed_forward.gate": "blk.{}.ffn_gate",
    "blocks.{}.feed_forward.up": "blk.{}.ffn_up",
    "blocks.{}.feed_forward.down": "blk.{}.ffn_down",
    "norm": "output_norm",
    "head": "output",
}
_SIZES = {
    "context": "context_length",
    "layers": "block_count",
    "heads": "attention.head_count",
    "width": "embedding_length",
    "hidden": "feed_forward_length",
}


def tensor_name(parameter: str) -> str:
    layer, _, kind = parameter.rpartition(".")
    pattern = _LAYERS[re.sub(r"\d+", "{}", layer)]
    return ".".join((pattern.format(*re.findall(r"\d+", layer)), kind))


def reorder_rows(rows: NDArray[Any], name: str, config: Config, to_file: bool) -> NDArray[Any]:
    """llama.cpp turns a head's feature 2i with 2i + 1, where we turn i with i + size / 2."""
    if not isinstance(config, LlamaConfig) or not re.search(r"\.attn_[qk]\.", name):
        return rows
    pairs = config.key_shape[1] // 2
    split = (2, pairs) if to_file else (pairs, 2)
    return rows.reshape(-1, *split, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def read_config(file: GGUFFile) -> Config:
    kind = file.get("general.architecture", str)
    if file.get("general.type", str, "model") == "adapter":
        raise ZooError(
            f"{file.path} is an adapter. Merge it into its model with llama-export-lora."
        )
    if kind not in ARCHITECTURES:
        raise ZooError(
            f"{file.path} has the architecture {reprlib.repr(kind)}. "
            f"Choose a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    if (embedding := tensor_name("embedding.weight")) not in file.tensors:
        raise file.error(f"{embedding} is missing")
    settings = {ours: file.get(f"{kind}.{key}", int) for ours, key in _SIZES.items()}
    settings["vocabulary"] = file.shape(embedding)[0]
    if (tokens := len(file.get("tokenizer.ggml.tokens", list, []))) > settings["vocabulary"]:
        raise file.error(f"it has {tokens:,} tokens, which is more than {embedding} has rows")
    settings["tied"] = tensor_name("head.weight") not in file.tensors
    try:
        if not file.get(f"{kind}.attention.causal", bool, True):
            raise ValueError(f"{kind}.attention.causal is false, which is not supported")
        if kind == "llama":
            return _read_llama(file, settings)
        epsilon = decimal(file.get("gpt2.attention.layer_norm_epsilon", float))
        return GPT2Config(**settings, norm_epsilon=epsilon)
    except ValueError as error:
        raise ZooError(f"{file.path}: {error}. Choose another model.") from error


def _read_llama(file: GGUFFile, settings: dict[str, Any]) -> LlamaConfig:
    if file.get("llama.expert_count", int, 0):
        raise ValueError("a mixture of experts is not supported")
    config = LlamaConfig(
        **settings,
        key_value_heads=file.get("llama.attention.head_count_kv", int, None),
        head_size=file.get("llama.attention.key_length", int, None),
        norm_epsilon=decimal(file.get("llama.attention.layer_norm_rms_epsilon", float)),
        rope_theta=decimal(file.get("llama.rope.freq_base", float, 10000.0)),
        attention_bias="blk.0.attn_q.bias" in file.tensors,
        feed_forward_bias="blk.0.ffn_up.bias" in file.tensors,
    )
    size = config.key_shape[1]
    if file.get("llama.rope.dimension_count", int, size) != size:
        raise ValueError("rotating only a part of each head is not supported")
    if file.get("llama.rope.scaling.attn_factor", float, 1.0) != 1:
        raise ValueError("llama.rope.scaling.attn_factor is not supported")
    kind = file.get("llama.rope.scaling.type", str, "linear")
    older = file.get("llama.rope.scale_linear", float, 1.0)
    factor = 1.0 if kind == "none" else file.get("llama.rope.scaling.factor", float, older) or 1.0
    if kind not in ("none", "linear") or (factor != 1 and ROPE_FACTORS in file.tensors):
        raise ValueError(f"its rotary scaling, {reprlib.repr(kind)}, is not supported")
    if ROPE_FACTORS in file.tensors:
        return replace(config, rope_scaling=_find_scaling(file, config))
    return config if factor == 1 else replace(config, rope_scaling=RopeScaling(decimal(factor)))


def _find_scaling(file: GGUFFile, config: LlamaConfig) -> RopeScaling | None:
    """The file has only the result of Llama 3.1's rule, so the rule's settings are worked back."""
    plain, stored = np.array(rotary_frequencies(config)), file.tensors[ROPE_FACTORS].data
    if stored.dtype != np.float32 or stored.shape != plain.shape or not (stored > 0.999).all():
        raise ValueError(f"{ROPE_FACTORS} must hold {len(plain)} float32 factors of at least 1")
    factors = stored.astype(np.float64)
    if (most := decimal(factors.max())) < 1.001:
        return None
    candidates = [RopeScaling(most, _LLAMA_3_CONTEXT), RopeScaling(most)]
    kept, turns = (most / factors - 1) / (most - 1), _LLAMA_3_CONTEXT * plain / (2 * np.pi)
    if (blended := (kept > 1e-4) & (kept < 1 - 1e-4)).sum() >= 2:
        width, low = np.polyfit(kept[blended], turns[blended], 1).tolist()
        if low > 0 and width > 0:
            candidates.append(RopeScaling(most, _LLAMA_3_CONTEXT, low, low + width))
    for scaling in candidates:
        if np.allclose(_rope_factors(replace(config, rope_scaling=scaling)), factors, rtol=1e-5):
            return scaling
    raise ValueError(f"{ROPE_FACTORS} does not follow Llama 3.1's rule, the only one supported")


def _rope_factors(config: LlamaConfig) -> NDArray[np.float32]:
    plain = rotary_frequencies(replace(config, rope_scaling=None))
    return np.divide(plain, rotary_frequencies(config)).astype(np.float32)


def decimal(value: float) -> float:
    """The shortest number with this float32 value: 1e-05, not 9.999999747378752e-06."""
    return float(str(np.float32(value)))


def write_config(writer: gguf.GGUFWriter, config: Config) -> None:
    sizes = {key: getattr(config, ours) for ours, key in _SIZES.items()}
    sizes[_SIZES["hidden"]] = config.hidden or 4 * config.width
    for key, size in sizes.items():
        writer.add_uint32(f"{writer.arch}.{key}", size)
    if isinstance(config, GPT2Config):
        writer.add_layer_norm_eps(config.norm_epsilon)
        return
    (shared, size), scaling = config.key_shape, config.rope_scaling
    writer.add_vocab_size(config.vocabulary)
    writer.add_head_count_kv(shared)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(config.rope_theta)
    if scaling and scaling.original_context:
        writer.add_tensor(ROPE_FACTORS, _rope_factors(config))
    elif scaling:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(scaling.factor)
