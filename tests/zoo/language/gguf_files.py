"""Writes transformers' models as GGUF files the way llama.cpp's converter does, without zoo."""

import json

import gguf
import numpy as np
import tokenizers
import torch
from gguf import GGMLQuantizationType as Kind

from zoo.tokenizer import Tokenizer

TEXTS = [
    "The quick brown fox's 12345 tails, 1234 TIMES!\n\n  indented   text\tand a tab",
    " naïve café 日本語 🙂 I'LL say we've 3.14159",
    "",
]


def permute(weight, heads):
    halves = weight.reshape(heads, 2, weight.shape[0] // heads // 2, *weight.shape[1:])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def byte_tokens():
    vocabulary = tokenizers.Tokenizer.from_str(Tokenizer.byte_level().definition).get_vocab()
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [1] * 256 + [3],
        "tokenizer.ggml.merges": ["<|endoftext|> <|endoftext|>"],
        "tokenizer.ggml.eos_token_id": 256,
    }


def settings_of(config):
    kind = config.model_type
    sizes = {
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "embedding_length": config.hidden_size,
    }
    if kind == "gpt2":
        sizes["feed_forward_length"] = 4 * config.n_embd
        sizes["attention.layer_norm_epsilon"] = config.layer_norm_epsilon
    else:
        sizes["feed_forward_length"] = config.intermediate_size
        sizes["attention.head_count_kv"] = config.num_key_value_heads
        sizes["attention.key_length"] = config.head_dim
        sizes["attention.layer_norm_rms_epsilon"] = config.rms_norm_eps
        sizes["rope.freq_base"] = config.rope_parameters["rope_theta"]
    named = {f"{kind}.{key}": value for key, value in sizes.items()}
    return {"general.architecture": kind, **named, **byte_tokens()}


def tensors_of(model):
    config, tensors = model.config, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], 8)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if name.endswith((".c_attn.weight", ".c_proj.weight", ".c_fc.weight")):
            weight = weight.T
        if ".q_proj." in name or ".k_proj." in name:
            weight = permute(weight, len(weight) // config.head_dim)
        tensors[names.get_name(name, (".weight", ".bias"))] = np.ascontiguousarray(weight)
    if config.model_type == "llama":
        size, theta = config.head_dim, config.rope_parameters["rope_theta"]
        plain = 1 / theta ** (torch.arange(0, size, 2) / size)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
    return tensors


def write(path, settings, tensors, kind=Kind.F32, **options):
    """A tensor given as (bytes, kind) is written as it is. A setting of None is left out."""
    writer = gguf.GGUFWriter(path, settings["general.architecture"], **options)
    for key, value in settings.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in tensors.items():
        if isinstance(weight, tuple):
            writer.add_tensor(name, weight[0], raw_dtype=weight[1])
        else:
            own = kind if weight.ndim == 2 and name != "position_embd.weight" else Kind.F32
            writer.add_tensor(name, gguf.quantize(weight, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def vocabulary_of(backend):
    """The settings for a tokenizer of the `tokenizers` library."""
    vocabulary, added = backend.get_vocab(), backend.get_added_tokens_decoder()
    tokens = sorted(vocabulary, key=vocabulary.get)
    merges = json.loads(backend.to_str())["model"]["merges"]
    types = [(3 if added[n].special else 4) if n in added else 1 for n in range(len(tokens))]
    return {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
    }
