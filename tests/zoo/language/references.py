"""Tiny random models saved by transformers, and the comparisons that the tests make with them."""

import json

import numpy as np
import torch
import transformers

import engine
import engine.nn.functional as F
from zoo import optim
from zoo.generate import generate
from zoo.tokenizer import Tokenizer

VOCABULARY = 257  # the byte-level tokenizer's
# Of logits through quantized layers, whose inputs x86 rounds to 16-bit integers.
QUANTIZED_ERROR = 4e-3
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": 256}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
LLAMA_3_2_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def gpt2_config(**changes):
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 128}
    return transformers.GPT2Config(**_TOKENS | _NO_DROPOUT | sizes | changes)


def llama_config(**changes):
    """Llama 3.2 1B's settings, with its head size but narrow and shallow."""
    settings = {
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "hidden_size": 32,
        "intermediate_size": 48,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": dict(LLAMA_3_2_ROPE),
        "tie_word_embeddings": True,
    }
    return transformers.LlamaConfig(**_TOKENS | settings | changes)


CONFIGS = {"gpt2": gpt2_config, "llama": llama_config}


def save(config, folder, **options):
    """Weights large enough for sharp attention, and norms and biases that are not neutral."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_gain), 0.25)
        model.get_output_embeddings().weight[256] = 0  # So that no text ends early.
    model.save_pretrained(folder, **options)
    Tokenizer.byte_level().save(folder)
    return model


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def edit_json(path, drop=(), **changes):
    table = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(table | changes))


def logit_error(model, reference, tokens, positions=None):
    ours = [
        None if x is None else engine.tensor(x, device=model.norm.weight.device)
        for x in (tokens, positions)
    ]
    with torch.no_grad(), engine.no_grad():
        wanted = reference(
            torch.tensor(tokens),
            attention_mask=torch.ones(np.shape(tokens), dtype=torch.long),
            position_ids=None if positions is None else torch.tensor(positions),
        )
        return float(np.abs(model(*ours).numpy() - wanted.logits.numpy()).max())


def greedy_tokens(model, tokenizer, reference, prompt, count):
    """Ours and the reference's."""
    generation = generate(model, tokenizer, prompt, count, temperature=0)
    "".join(generation)
    tokens = torch.tensor([prompt])
    wanted = reference.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )
    return generation.tokens, wanted[0, len(prompt) :].tolist()


def training_losses(model, reference, batches, lr):
    """Ours and the reference's, over one AdamW step a batch, without dropout."""
    ours, theirs = (
        kind(each.parameters(), lr=lr, weight_decay=0.1)
        for kind, each in ((optim.AdamW, model), (torch.optim.AdamW, reference))
    )

    @engine.jit
    def step(tokens):
        ours.zero_grad()
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        ours.step()
        return loss

    def reference_step(tokens):
        theirs.zero_grad()
        logits = reference(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        theirs.step()
        return loss

    return (
        np.array([step(engine.tensor(batch)).item() for batch in batches]),
        np.array([reference_step(torch.tensor(batch)).item() for batch in batches]),
    )
