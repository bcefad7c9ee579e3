"""A checkpoint's settings hold when it is used, and survive whatever is written from it."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import engine
import zoo
from tests.zoo.conftest import invoke
from tests.zoo.language import references
from tests.zoo.language.references import edit_json, logit_error
from zoo import ZooError, hub, lora
from zoo.loading import load_language
from zoo.models.decoders import generation
from zoo.models.decoders.generation import BANNED, generation_defaults
from zoo.tokenizer import Tokenizer

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 20}
SIDE_FILES = {
    "LICENSE": b"Be kind.",
    "README.md": b"# Mine",
    "1_Pooling/config.json": b"{}",
    "assets/a.png": b".",
}
TABLES = ("config.json", "generation_config.json", "tokenizer_config.json")


def read(path):
    return json.loads(Path(path).read_text())


def train(source, out, *more):
    Path("book.txt").write_text("The river runs down to the sea. " * 12)
    options = "--data book.txt --steps 1 --context 16 --batch-size 2 --set eval.samples=0 --json"
    return invoke("train", "gpt2", "--from", source, "--out", out, *options.split(), *more)


@pytest.fixture
def gpt2(saved, tmp_path):
    return shutil.copytree(saved["gpt2"][0], tmp_path / "gpt2")


@pytest.fixture
def published(folder):
    """With all that a real repository has around its model."""
    edit_json(folder / "config.json", pad_token_id=3, initializer_range=0.04, mine={"a": [1]})
    edit_json(folder / "generation_config.json", **SAMPLING, num_beams=4, pad_token_id=3)
    edit_json(folder / "tokenizer_config.json", model_max_length=256, padding_side="left")
    stale = ("pytorch_model.bin", "onnx/model.onnx", "checkpoint-5/config.json", ".env")
    for name, content in (SIDE_FILES | dict.fromkeys(stale, b"")).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("way", ["export", "save", "train", "lora"])
def test_no_setting_and_no_side_file_is_lost(published, way, tokens):
    tables = {name: read(published / name) for name in TABLES}
    if way == "export":
        assert invoke("export", published, "--out", "out").code == 0
    elif way == "save":
        model, tokenizer = zoo.load(published), zoo.load_tokenizer(published)
        shutil.rmtree(published)
        zoo.save(model, "out", tokenizer)
    else:
        assert train(published, "run", *["--lora", 2] * (way == "lora")).code == 0
        shutil.rmtree(published)
        with pytest.raises(OSError, match="use-zoo-export"):
            transformers.AutoModelForCausalLM.from_pretrained("run")
        assert invoke("export", "run", "--out", "out").code == 0
        assert logit_error(zoo.load("run"), references.load("out"), tokens) < 1e-4
    for name, table in tables.items():
        assert {key: read(f"out/{name}").get(key) for key in table} == table
    found = {p.relative_to("out").as_posix() for p in Path("out").rglob("*") if p.is_file()}
    own = {*TABLES, "model.safetensors", "tokenizer.json", "chat_template.jinja"}
    kept = {name: Path("out", name).read_bytes() for name in found - own}
    if way in ("train", "lora"):
        assert b"library_name: transformers" in kept["README.md"]
        kept["README.md"] = kept.pop("BASE_MODEL_CARD.md")
    assert kept == SIDE_FILES


def test_side_files_beyond_the_limit_are_named(published, monkeypatch):
    monkeypatch.setattr("zoo.hub.origins.MAX_SIDE_BYTES", 10)
    assert "yourself: LICENSE" in invoke("export", published, "--out", "out").err


def test_a_link_to_a_file_elsewhere_is_not_published(folder, tmp_path):
    (tmp_path / "diary.txt").write_text("Private.")
    (folder / "NOTICE").symlink_to(tmp_path / "diary.txt")
    assert "yourself: NOTICE" in invoke("export", folder, "--out", "out").err
    assert not Path("out/NOTICE").exists()


def test_another_tokenizer_brings_its_own_end_token(folder):
    for name in TABLES[:2]:
        edit_json(folder / name, eos_token_id=7)
    zoo.save(zoo.load(folder), "out", Tokenizer.byte_level())
    assert [read(f"out/{name}")["eos_token_id"] for name in TABLES[:2]] == [256, 256]


@pytest.mark.parametrize(
    "change",
    [
        {"is_causal": False},
        {"sliding_window": 8},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"is_encoder_decoder": True},
        {"auto_map": {"AutoModelForCausalLM": "mine.Model"}},
        {"pruned_heads": {"0": [1]}},
        {"transformers_weights": "other.safetensors"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_would_change_the_result_is_refused_by_name(saved, kind, change, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(read(saved[kind][0] / "config.json") | change))
    with pytest.raises(ZooError, match=next(iter(change))):
        hub.read_config(tmp_path)


def test_settings_under_other_names_are_honoured(gpt2, folder, tokens):
    edit_json(gpt2 / "config.json", num_attention_heads=4)
    edit_json(folder / "config.json", original_max_position_embeddings=64, sliding_window=2**17)
    for each in (gpt2, folder):
        zoo.save(model := zoo.load(each), out := each.with_name(f"{each.name}-out"))
        for place in (each, out):
            assert logit_error(model, references.load(place), tokens) < 1e-4


@pytest.mark.parametrize(
    ("family", "key"),
    [("gpt2", f"{name}_pdrop") for name in ("embd", "resid", "attn")]
    + [("llama", "attention_dropout")],
)
def test_each_dropout_rate_disturbs_as_much_as_in_transformers(
    saved, family, key, tokens, tmp_path
):
    folder = shutil.copytree(saved[family][0], tmp_path / "model")
    edit_json(folder / "config.json", **{key: 0.2})
    model, reference, rows = zoo.load(folder), references.load(folder), np.tile(tokens, (32, 1))
    assert logit_error(model, reference, rows) < 1e-4
    engine.manual_seed(0)
    torch.manual_seed(0)
    with torch.no_grad(), engine.no_grad():
        calm = reference(torch.tensor(rows)).logits.numpy()
        theirs = reference.train()(torch.tensor(rows)).logits.numpy()
        ours = model.train()(engine.tensor(rows)).numpy()
    assert np.std(ours - calm) == pytest.approx(np.std(theirs - calm), rel=0.08)


def test_fine_tuning_takes_the_rates_unless_it_is_told_others(gpt2):
    rates = {"embd_pdrop": 0.1, "resid_pdrop": 0.2, "attn_pdrop": 0.3}
    without = train(gpt2, "without").json["train_loss"]
    edit_json(gpt2 / "config.json", **rates)
    assert train(gpt2, "with").json["train_loss"] != without
    assert rates.items() <= read("with/config.json").items()
    assert train(gpt2, "off", "--set", "model.dropout=0").json["train_loss"] == without


def test_a_rate_that_the_model_lacks_is_refused(folder):
    assert train(folder, "run", "--set", "model.dropout=0.1").refused("model.attention_dropout")


@pytest.mark.parametrize(
    ("table", "wanted"),
    [
        ({"max_length": 20, "num_beams": 1, "top_k": 0, "typical_p": 1.0}, {}),
        (SAMPLING, {"temperature": 0.6, "top_p": 0.9, "top_k": 20}),
        ({"do_sample": True}, {"temperature": 1.0}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0.0}),
        ({"max_new_tokens": 9, "stop_strings": "\n"}, {"max_tokens": 9, "stop": ("\n",)}),
        (
            {"suppress_tokens": [1], "bad_words_ids": [[2]], "sequence_bias": [[[3], 1.5]]},
            {"logit_bias": {1: BANNED, 2: BANNED, 3: 1.5}},
        ),
    ],
)
def test_the_sampling_defaults(folder, table, wanted):
    (folder / "generation_config.json").write_text(json.dumps(table))
    assert generation_defaults(zoo.load(folder)) == wanted


@pytest.mark.parametrize(
    "table", [{"num_beams": 4}, {"top_p": "0.9"}, {"do_sample": 1}, {"bad_words_ids": [[1, 2]]}]
)
def test_sampling_that_cannot_be_followed_is_refused_by_name(folder, table):
    edit_json(folder / "generation_config.json", **table)
    with pytest.raises(ZooError, match=next(iter(table))):
        generation_defaults(zoo.load(folder))


def test_every_generation_key_of_transformers_has_been_judged():
    """A key that a newer transformers adds fails here, until it is put in one of the lists."""
    harmless = """max_length early_stopping length_penalty diversity_penalty num_return_sequences
        renormalize_logits remove_invalid_values pad_token_id bos_token_id decoder_start_token_id
        return_dict_in_generate low_memory prefill_chunk_size transformers_version use_mtp
        prompt_lookup_num_tokens max_matching_ngram_size target_lookbehind speculation_type
        continuous_batching_config"""
    of_speed_or_form = ("cache", "assistant", "compile", "output_")
    keys = {key for key in vars(transformers.GenerationConfig()) if not key.startswith("_")}
    keys -= {*generation.HONOURED, *generation.UNSUPPORTED, *harmless.split()}
    assert [key for key in keys if not any(part in key for part in of_speed_or_form)] == []


def test_sampling_defaults_in_an_old_config_json(gpt2):
    (gpt2 / "generation_config.json").unlink()
    edit_json(gpt2 / "config.json", do_sample=False, top_k=50, num_beams=1, repetition_penalty=1.2)
    assert invoke("export", gpt2, "--out", "out").code == 0
    for place in (gpt2, "out"):
        assert generation_defaults(zoo.load(place)) == {"repetition_penalty": 1.2}


def test_sampling_defaults_pass_through_gguf(published):
    assert invoke("export", published, "--out", "model.gguf").code == 0
    assert gguf.GGUFReader("model.gguf").fields[gguf.Keys.General.SAMPLING_TOP_K].contents() == 20
    assert invoke("export", "model.gguf", "--out", "out").code == 0
    assert SAMPLING.items() <= read("out/generation_config.json").items()


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_saving_keeps_what_adapters_have_learnt(folder, tokens, name):
    model = lora.adapt(zoo.load(folder), 2, 4, ["blocks.*"])
    with engine.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("lora_b"):
                parameter.fill_(0.05)
    keys = list(model.state_dict())
    zoo.save(model, name, zoo.load_tokenizer(folder))
    assert list(model.state_dict()) == keys
    assert logit_error(model, references.load(folder), tokens) > 0.1
    if name == "out.gguf":
        zoo.save(zoo.load(name), "out")
    assert logit_error(model, references.load("out"), tokens) < 1e-4


@pytest.mark.parametrize(
    "name", ["model.onnx", "model.safetensors", "model.PT", "model.tar.gz", "a.hdf5"]
)
def test_a_file_of_another_format_is_refused(folder, name):
    assert invoke("export", folder, "--out", name).refused(name, "GGUF")
    assert not Path(name).exists()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_sixteen_bit_weights_stay_so_by_default(saved, kind, dtype, tokens):
    assert invoke("export", saved[kind][0], "--out", "narrow", "--dtype", dtype).code == 0
    model, _ = load_language("narrow", "cpu")
    assert {p.element_size() for p in model.parameters() if p.ndim == 2} == {2}
    assert logit_error(model, references.load("narrow"), tokens) < 1e-4
    assert {p.element_size() for p in zoo.load("narrow").parameters()} == {4}
    assert invoke("export", "narrow", "--out", "again").code == 0
    before, after = (load_file(f"{each}/model.safetensors") for each in ("narrow", "again"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
