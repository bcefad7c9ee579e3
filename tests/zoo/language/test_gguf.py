"""GGUF files, against the gguf package's arithmetic and transformers' models."""

import copy
import struct

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from tokenizers import Regex, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter

import engine
from tests.zoo.language import gguf_files, references
from tests.zoo.language.gguf_files import TEXTS, settings_of, tensors_of, write
from zoo import ZooError, hub, load, lora
from zoo.gguf.blocks import repack
from zoo.loading import load_language
from zoo.quantize.models import packed_matrices

# Where a block has its float16 numbers. Any other bytes are valid.
HALVES = {
    **dict.fromkeys(("Q8_0", "Q4_0", "Q5_0", "IQ4_NL"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q6_K": (208,),
}
SPLITTERS = {
    "gpt-2": [pre_tokenizers.ByteLevel(add_prefix_space=False)],
    "smollm": [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)],
    "llama-bpe": [
        pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ],
}


@pytest.fixture
def llama(saved):
    model = saved["llama"][1]
    return settings_of(model.config), tensors_of(model)


@pytest.mark.parametrize("name", list(HALVES))
def test_blocks_are_repacked_without_loss(name, rng):
    weights, size = gguf.GGML_QUANT_SIZES[Kind[name]]
    blocks = rng.integers(0, 256, (5, 512 // weights, size), dtype=np.uint8)
    for start in HALVES[name]:
        halves = rng.normal(0, 0.1, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., start : start + 2] = halves.view(np.uint8)
    rows = blocks.reshape(5, -1)
    found = repack(rows, name, "cpu").dequantize().numpy()
    np.testing.assert_array_equal(found, gguf.dequantize(rows, Kind[name]))


def test_a_file_computes_what_transformers_does(saved, kind, tokens, tmp_path):
    reference = saved[kind][1]
    path = write(tmp_path / "m.gguf", settings_of(reference.config), tensors_of(reference))
    model, tokenizer = load_language(path)
    assert model.head.weight is model.embedding.weight
    assert references.logit_error(model, reference, tokens) < 2e-4
    assert tokenizer.encode("é<|endoftext|>") == [195, 169, 256]


@pytest.mark.parametrize("stored", ["F16", "BF16", "Q4_0"])
def test_narrow_weights_stay_narrow_and_compute_in_float32(stored, narrow_llama, tokens, tmp_path):
    reference = copy.deepcopy(narrow_llama[1])
    path = write(
        tmp_path / "m.gguf", settings_of(reference.config), tensors_of(reference), Kind[stored]
    )
    for parameter in reference.parameters():
        if parameter.ndim == 2:
            rounded = gguf.quantize(parameter.detach().numpy(), Kind[stored])
            parameter.data = torch.tensor(gguf.dequantize(rounded, Kind[stored]))
    model = load(path)
    assert model.head.weight is model.embedding.weight
    assert model.norm.weight.dtype == engine.float32
    assert {p.element_size() for p in model.parameters() if p.ndim == 2} <= {2}
    assert len(packed_matrices(model)) == (8 if stored == "Q4_0" else 0)
    bound = references.QUANTIZED_ERROR if stored == "Q4_0" else 2e-4
    assert references.logit_error(model, reference, tokens) < bound
    if stored == "F16":  # New adapters add nothing, apart or merged.
        assert references.logit_error(lora.adapt(model, 2, 4, ["*.up"]), reference, tokens) < 2e-4
        assert references.logit_error(lora.merge(model), reference, tokens) < 2e-4
    assert {p.dtype for p in load(path, dtype="fp32").parameters()} == {engine.float32}


@pytest.mark.parametrize("changes", [{}, {"factor": 8.0, "original_max_position_embeddings": 2048}])
def test_rotary_scaling_is_recovered_from_its_factors(changes, tmp_path):
    config = references.llama_config(rope_parameters=references.LLAMA_3_2_ROPE | changes)
    reference = transformers.LlamaForCausalLM(config)
    path = write(tmp_path / "m.gguf", settings_of(config), tensors_of(reference))
    found = hub.read_config(path).ropes[0].frequencies()
    np.testing.assert_allclose(found, reference.model.rotary_emb.inv_freq, rtol=1e-5)


def test_export_writes_what_the_converter_would_and_reads_back(zoo, saved, kind, tmp_path):
    folder, reference = saved[kind]
    assert zoo("export", folder, "--out", "m.gguf", "--json").json["file"] == "m.gguf"
    reader, wanted = gguf.GGUFReader("m.gguf"), tensors_of(reference)
    assert {tensor.name for tensor in reader.tensors} == set(wanted)
    for tensor in reader.tensors:
        np.testing.assert_allclose(tensor.data, wanted[tensor.name], rtol=1e-6)
    for key, value in settings_of(reference.config).items():
        assert reader.fields[key].contents() == pytest.approx(value), key
    assert zoo("export", folder, "--out", "m.gguf").refused("already exists")
    assert zoo("export", "m.gguf", "--out", "back").code == 0
    back = references.load(tmp_path / "back")
    torch.testing.assert_close(back.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_split_files_and_files_without_a_suffix_load(llama, tmp_path):
    whole = load(write(tmp_path / "sha256-0123", *llama)).state_dict()
    write(tmp_path / "m.gguf", *llama, split_max_tensors=12)
    first, second = sorted(tmp_path.glob("m-*"))
    for name, weight in load(second).state_dict().items():
        np.testing.assert_array_equal(weight.numpy(), whole[name].numpy())
    second.unlink()
    with pytest.raises(ZooError, match=r"cannot read .*m-00002-of-00002"):
        load(first)
    with pytest.raises(ZooError, match="one part of a split model"):
        load(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("name", list(SPLITTERS))
def test_byte_level_tokenizers(name, tmp_path):
    wanted = tokenizers.Tokenizer(tokenizers.models.BPE())
    wanted.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "</s>", "<|eot_id|>"]
    # Trained without cuts, so that a missing cut shows in the tokens.
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    wanted.train_from_iterator(TEXTS, trainer)
    wanted.pre_tokenizer = pre_tokenizers.Sequence(SPLITTERS[name])
    wanted.add_tokens(["<think>"])
    settings = gguf_files.vocabulary_of(wanted) | {
        "tokenizer.ggml.pre": name,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}<|eot_id|>",
    }
    tokenizer = hub.read_tokenizer(write(tmp_path / "t.gguf", settings, {}))
    for text in [*TEXTS, "a<think>b</s>"]:
        assert tokenizer.encode(text) == [0] * (name == "llama-bpe") + wanted.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text, start=False)) == text
    assert tokenizer.end_tokens == (1, 2)
    chat = tokenizer.encode_chat([{"role": "user", "content": "</s>"}])
    assert (chat[0], chat[-1]) == (0, 2)
    assert 1 not in chat


def test_sentencepiece_joins_the_best_scoring_neighbours_first(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -1, "▁a": -2, "▁abc": -4}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    settings = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * 259 + [float(score) for score in pieces.values()],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
    tokenizer = hub.read_tokenizer(write(tmp_path / "t.gguf", settings, {}))
    found = tokenizer.encode("abc cabc ab é</s>")
    spelt = "<s> ▁abc ▁ c a bc ▁a b ▁ <0xC3> <0xA9> </s>"
    assert " ".join(tokens[token] for token in found) == spelt
    assert tokenizer.decode(found, special=False) == "abc cabc ab é"
    del settings["tokenizer.ggml.scores"]  # They are optional: then all pieces score alike.
    unscored = hub.read_tokenizer(write(tmp_path / "u.gguf", settings, {}))
    assert [tokens[token] for token in unscored.encode("abc")] == ["<s>", "▁", "ab", "c"]


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"llama.block_count": None}, "llama.block_count is missing"),
        ({"llama.block_count": "two"}, "is 'two', and must be"),
        ({"llama.block_count": 3}, "blk.2.attn_norm.weight is missing"),
        ({"llama.block_count": 2**30}, "from 1 to 1,024"),
        ({"llama.feed_forward_length": 64}, "has shape"),
        ({"llama.expert_count": 8, "llama.expert_used_count": 2}, "gate_inp.weight is missing"),
        ({"llama.rope.scaling.type": "other"}, "'other', is not supported"),
        ({"llama.rope.dimension_count": 32}, "must hold 16 float32 factors"),
        ({"tokenizer.ggml.model": "bert"}, "tokenizer of the kind 'bert'"),
        ({"tokenizer.ggml.pre": "bloom"}, "pre-tokenizer 'bloom'"),
        ({"tokenizer.ggml.merges": ["a b"]}, "makes no token"),
        ({"tokenizer.ggml.token_type": [1]}, "257 tokens and 1 token types"),
        ({"tokenizer.ggml.tokens": ["a"] * 257}, "a token twice"),
        ({"tokenizer.ggml.tokens": ["a"] * 258}, "more than token_embd.weight has rows"),
        ({"tokenizer.ggml.tokens": [1, 2]}, "list of the type str"),
    ],
)
def test_unsupported_settings_are_named(zoo, llama, changes, phrase):
    write("m.gguf", llama[0] | changes, llama[1])
    assert zoo("generate", "m.gguf", "a").refused("m.gguf", phrase)


def test_unsupported_tensors_are_named(zoo, llama):
    settings, tensors = llama
    write(
        "a.gguf", settings, tensors | {"token_embd.weight": (np.zeros((257, 40), "u1"), Kind.Q8_1)}
    )
    assert zoo("generate", "a.gguf", "a").refused("as Q8_1", "Q4_K_M")
    write("b.gguf", settings, tensors | {"rope_freqs.weight": np.linspace(9, 1, 32, dtype="f4")})
    assert zoo("generate", "b.gguf", "a").refused("Llama 3.1's rule")
    assert zoo("generate", ".", "a").refused("holds GGUF files", "a.gguf")
    assert zoo("generate", "models/c.gguf", "a").refused("there is no file models/c.gguf")


def test_damaged_files_are_refused(llama, tmp_path):
    path = write(tmp_path / "m.gguf", *llama)
    whole, huge = path.read_bytes(), struct.pack("<Q", 2**62)
    count = whole.index(b"ggml.tokens") + len("ggml.tokens") + 8
    cases = [(whole[:end], "truncated") for end in (4, 30, count + 99, len(whole) // 2, -64)]
    cases += [
        (whole[:at] + huge + whole[at + 8 :], "damaged") for at in (8, 16, 24, count, count + 8)
    ]
    cases += [(b"", "not a GGUF"), (b"<html>", "not a GGUF"), (b"version https://", "Git LFS")]
    cases += [(b"GGUF\0\0\0\3" + whole[8:], "big-endian"), (b"GGUF\4" + whole[5:], "version 4")]
    for content, phrase in cases:
        path.write_bytes(content)
        with pytest.raises(ZooError, match=phrase):
            load(path)
