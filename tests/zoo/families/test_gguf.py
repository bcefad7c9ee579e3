"""Each family in and out of GGUF, against llama.cpp."""

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, trainers

import engine
import zoo
from tests.zoo.conftest import invoke
from tests.zoo.families import llama_cpp, samples
from tests.zoo.families.samples import ORIGINAL, SAMPLES, SCALINGS, each, logits_of, rope
from tests.zoo.language.gguf_files import TEXTS
from zoo.gguf.splitters import SPLITTERS
from zoo.models import FAMILIES
from zoo.quantize.models import packed_matrices

TEXT = "The quick brown fox jumps over the lazy dog, twice or more."
KNOWN = [name for name in SAMPLES if FAMILIES[name.split()[0]].gguf]
# Without what llama.cpp has no place for, or does not follow.
HELD = {
    "GPT2": {"n_inner": 64},
    "Qwen2": {"use_sliding_window": False, "head_dim": 8},
    "Qwen3Moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "Mistral": {"sliding_window": 128},
    "Mixtral": {"sliding_window": None},
    "Gemma2": {"query_pre_attn_scalar": 16},
    "Gemma3": {"query_pre_attn_scalar": 16},
    "Phi3": {"sliding_window": None},
    "SmolLM3": {"num_hidden_layers": 4, "no_rope_layers": None, "use_sliding_window": False},
    "Olmo2": {"attention_bias": False, "head_dim": 8},
    "GptOss": {"swiglu_limit": 7.0, "rope_parameters": rope()},
}


@pytest.fixture
def exported(name, tmp_path):
    reference = samples.save(samples.configure(name, **HELD.get(name, {})), tmp_path / "model")
    assert invoke("export", "model", "--out", "m.gguf", "--json").json["file"] == "m.gguf"
    return reference


def our_logits(path):
    with engine.no_grad():
        return zoo.load(path)(engine.tensor([list(TEXT.encode())])).numpy()


@pytest.mark.parametrize("name", each(KNOWN, ["Gemma3"]))
def test_a_file_reads_back_as_the_model(exported):
    wanted = logits_of(exported, [list(TEXT.encode())])
    np.testing.assert_allclose(our_logits("m.gguf"), wanted, atol=2e-4)


@pytest.mark.parametrize("name", each(KNOWN, ["Gemma3", "Mixtral"]))
def test_llama_cpp_computes_what_transformers_does(exported):
    """It looks GELU up in a table of float16."""
    wanted = logits_of(exported, [list(TEXT.encode())])[0, -1]
    np.testing.assert_allclose(llama_cpp.last_logits("m.gguf", TEXT), wanted, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("name", each(KNOWN))
def test_what_llama_cpp_has_quantized_loads(exported, name):
    llama_cpp.run(
        "llama-quantize", "m.gguf", "q.gguf", "MXFP4_MOE" if name == "GptOss" else "Q8_0", 1
    )
    assert packed_matrices(zoo.load("q.gguf"))
    ours, theirs = our_logits("q.gguf")[0, -1], llama_cpp.last_logits("q.gguf", TEXT)
    assert np.abs(ours - theirs).mean() < 0.05 * theirs.std()  # It rounds the inputs to 8 bits.


@pytest.mark.parametrize(
    ("name", "changes", "phrase"),
    [
        ("Qwen2", {}, "sliding_window"),
        ("Qwen3", {"rope_parameters": rope("dynamic", factor=2.0)}, "rotary settings"),
        ("Llama", {"rope_parameters": rope("yarn", factor=2.0, beta_slow=2, **ORIGINAL)}, "rotary"),
        ("Qwen3Moe", {"mlp_only_layers": []}, "norm_topk_prob"),
        ("Gemma2", {}, "query_pre_attn_scalar"),
        ("GptOss", {}, "swiglu_limit"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(name, changes, phrase, tmp_path):
    samples.save(samples.configure(name, **changes), tmp_path / "model")
    assert invoke("export", "model", "--out", "m.gguf").refused("no place", phrase)
    assert not (tmp_path / "m.gguf").exists()


def test_a_family_that_llama_cpp_lacks_is_refused():
    samples.save(samples.configure("NanoChat"), "model")
    assert invoke("export", "model", "--out", "m.gguf").refused("NanoChat", "a folder")


@pytest.mark.parametrize("kind", each(["linear", "llama3", "longrope", "proportional"]))
def test_a_rotary_scaling_reaches_llama_cpp(kind, tmp_path):
    config = samples.configure("Llama", rope_parameters=SCALINGS[kind])
    wanted = logits_of(samples.save(config, tmp_path / "model"), [list(TEXT.encode())])
    assert invoke("export", "model", "--out", "m.gguf").code == 0
    np.testing.assert_allclose(our_logits("m.gguf"), wanted, atol=2e-4)
    np.testing.assert_allclose(llama_cpp.last_logits("m.gguf", TEXT), wanted[0, -1], atol=0.01)


def test_a_window_that_llama_cpp_ignores_ends_its_context(sample):
    folder = sample("Mistral")[0]
    invoke("export", folder, "--out", "m.gguf")
    assert gguf.GGUFReader("m.gguf").fields["llama.context_length"].contents() == samples.WINDOW
    before, after = zoo.load(folder).config, zoo.load("m.gguf").config
    assert (after.context, after.layouts) == (before.context, before.layouts)


CORPUS = [*TEXTS, TEXT, "HelloWorld's 2024/12 isn't\r\n  é x²"] * 20


def with_tokenizer(tokenizer, name="Llama"):
    changes = {"vocab_size": 512, **HELD.get(name, {})}
    samples.save(samples.configure(name, **changes), "model")
    zoo.save(zoo.load("model"), "m.gguf", tokenizer)
    return zoo.load_tokenizer("m.gguf")


@pytest.mark.parametrize(
    "splitter", ["smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "gpt-4o", "tekken"]
)
def test_byte_level_vocabularies(splitter):
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=SPLITTERS[splitter].whole_words))
    backend.pre_tokenizer, backend.decoder = SPLITTERS[splitter].step, decoders.ByteLevel()
    backend.normalizer = normalizers.NFC() if "qwen" in splitter else None
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=450, initial_alphabet=alphabet, special_tokens=["<|end|>"], show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    ours = with_tokenizer(zoo.Tokenizer(backend.to_str(), {"eos_token": "<|end|>"}))
    assert gguf.GGUFReader("m.gguf").fields["tokenizer.ggml.pre"].contents() == splitter
    text = "<|end|>".join(CORPUS[:5])
    assert ours.encode(text) == backend.encode(text).ids
    assert llama_cpp.tokens_of("m.gguf", text) == backend.encode(text).ids


@pytest.mark.parametrize("kind", ["Llama", "Gemma"])
def test_sentencepiece_vocabularies(kind, tmp_path):
    """Llama's put a space before a text, and Gemma's do not."""
    (folder := tmp_path / "pieces").mkdir()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=380,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=kind == "Llama",
            minloglevel=2,
        )
    named = '"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": true'
    (folder / "tokenizer_config.json").write_text(
        f'{{"tokenizer_class": "{kind}Tokenizer", {named}}}'
    )
    original = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    ours = with_tokenizer(zoo.Tokenizer.from_folder(folder))
    for text in (TEXTS[0], TEXT, "Zürich ☃ the  lazy\n\nfox"):
        wanted = original.encode(text, add_bos=True)
        assert ours.encode(text) == wanted
        assert ours.decode(wanted[1:]) == text
        assert llama_cpp.tokens_of("m.gguf", text) == wanted
