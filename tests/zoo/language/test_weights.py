"""Reading and writing folders in the hub's format."""

import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import engine
import zoo
from tests.zoo.conftest import invoke
from tests.zoo.language import references
from tests.zoo.language.references import LLAMA_3_2_ROPE, edit_json, logit_error
from zoo import ZooError, hub
from zoo.tokenizer import Tokenizer

NORM = "model.norm.weight"


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(weights), path, {"format": "pt"})


def test_tied_embeddings_load_tied_and_export_tied(saved, kind, tokens, tmp_path):
    folder, _ = saved[kind]
    original = load_file(folder / "model.safetensors")
    assert "lm_head.weight" not in original
    for model in (zoo.load(folder), zoo.load(folder).to(engine.bfloat16)):
        assert model.head.weight is model.embedding.weight
    assert invoke("export", folder, "--out", "out", "--json").json["folder"] == "out"
    torch.testing.assert_close(load_file("out/model.safetensors"), original, rtol=0, atol=0)
    exported = references.load(tmp_path / "out")
    assert exported.lm_head.weight is exported.get_input_embeddings().weight
    assert logit_error(zoo.load(folder), exported, tokens) < 1e-4
    text = "é <|endoftext|>"
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs.encode(text) == Tokenizer.from_folder(folder).encode(text)


def test_an_untied_head_and_biases(tmp_path, tokens):
    config = references.llama_config(tie_word_embeddings=False, attention_bias=True, mlp_bias=True)
    reference = references.save(config, tmp_path / "model")
    model = zoo.load("model")
    assert logit_error(model, reference, tokens) < 1e-4
    hub.write_model(model, Tokenizer.byte_level(), "out")
    assert logit_error(model, references.load(tmp_path / "out"), tokens) < 1e-4


def test_export_in_sixteen_bits(folder):
    assert invoke("export", folder, "--out", "out", "--dtype", "bf16").code == 0
    wanted = {name: t.bfloat16() for name, t in load_file(folder / "model.safetensors").items()}
    torch.testing.assert_close(load_file("out/model.safetensors"), wanted, rtol=0, atol=0)
    assert transformers.AutoConfig.from_pretrained("out").dtype == torch.bfloat16
    assert zoo.load("out").norm.weight.dtype == engine.float32


def test_export_overwrites_nothing(folder, tmp_path):
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert invoke("export", folder, "--out", folder).refused("already exists", "--out")
    assert invoke("export", folder, "--out", folder / "config.json").refused("already exists")
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    (tmp_path / "empty").mkdir()
    assert invoke("export", folder, "--out", "empty").code == 0
    written = {file.name for file in (tmp_path / "empty").iterdir()}
    assert written == {"README.md", *(file.name for file in before)}


def test_a_failed_export_leaves_nothing(folder, tmp_path, monkeypatch):
    def full_disk(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(engine, "save", full_disk)
    assert invoke("export", folder, "--out", "out").refused("No space left")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    "scaling",
    [None, {"type": "linear", "factor": 4.0}, LLAMA_3_2_ROPE | {"rope_theta": None, "factor": 8}],
)
def test_the_older_rope_scaling(folder, tokens, scaling):
    scaling = scaling and {key: value for key, value in scaling.items() if value is not None}
    edit_json(folder / "config.json", ["rope_parameters"], rope_theta=1e4, rope_scaling=scaling)
    positions = [[*range(12), *range(9000, 9012)]] * 2
    assert logit_error(zoo.load(folder), references.load(folder), tokens, positions) < 2e-3


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_unknown_kind_of_scaling_is_refused(folder, key):
    edit_json(folder / "config.json", **{key: {"rope_type": "mrope", "factor": 4.0}})
    with pytest.raises(ZooError, match=r"config\.json: rope_type is 'mrope'"):
        zoo.load(folder)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_shards_load_with_no_second_copy(kind, tmp_path, dtype):
    config = references.CONFIGS[kind]()
    config.num_hidden_layers = 12
    references.save(config, tmp_path / "model", max_shard_size="50KB")
    assert len(list(tmp_path.glob("model/*.safetensors"))) > 8
    with engine.profile() as profile:
        model = zoo.load("model", dtype=dtype)
        engine.realize(*model.parameters())
    size = sum(p.numel() * p.element_size() for p in model.parameters())
    assert size <= profile.peak_bytes < 1.3 * size


def test_shards_are_written_and_read(folder, saved, tokens, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.hub.weights.SHARD_BYTES", 50_000)
    assert invoke("export", folder, "--out", "out").code == 0
    shards = sorted(tmp_path.glob("out/*.safetensors"))
    assert len(shards) > 2
    assert logit_error(zoo.load("out"), saved["llama"][1], tokens) < 1e-4
    assert logit_error(zoo.load(folder), references.load(tmp_path / "out"), tokens) < 1e-4
    shards[1].unlink()
    with pytest.raises(ZooError, match=f"{shards[1].name} is missing"):
        zoo.load("out")
    edit_json(tmp_path / "out/model.safetensors.index.json", weight_map={NORM: "../x.safetensors"})
    with pytest.raises(ZooError, match="beside it"):
        zoo.load("out")


def test_gpt2_as_first_published(saved, tokens, tmp_path):
    """With no prefix on the names, and with the causal mask among the weights."""
    reference = references.save(references.gpt2_config(), tmp_path / "model")
    mask = {"h.0.attn.bias": torch.ones(1, 1, 128, 128).tril()}
    edit_weights(
        tmp_path / "model",
        lambda weights: mask | {k.removeprefix("transformer."): v for k, v in weights.items()},
    )
    assert logit_error(zoo.load("model"), reference, tokens) < 1e-4


def test_a_tied_head_that_is_stored_must_be_the_embedding(folder):
    edit_weights(folder, lambda w: w | {"lm_head.weight": w["model.embed_tokens.weight"].clone()})
    model = zoo.load(folder)
    assert model.head.weight is model.embedding.weight
    edit_weights(folder, lambda w: w | {"lm_head.weight": w["lm_head.weight"] + 1})
    with pytest.raises(ZooError, match="tie_word_embeddings"):
        zoo.load(folder)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda w: {k: v for k, v in w.items() if k != NORM}, f"{NORM} is missing"),
        (lambda w: w | {"score.weight": torch.ones(2)}, "score.weight is not expected"),
        (lambda w: w | {NORM: torch.ones(31)}, f"{NORM} has shape [31], not [32]"),
        (lambda w: w | {NORM: torch.ones(32, dtype=torch.int8)}, f"{NORM} is I8"),
    ],
)
def test_a_wrong_weight_is_named(folder, change, phrase):
    edit_weights(folder, change)
    assert invoke("generate", folder, "Hello").refused(phrase)


def test_an_untied_model_with_no_head(folder):
    edit_json(folder / "config.json", tie_word_embeddings=False)
    assert invoke("generate", folder, "Hello").refused("lm_head.weight is missing")


@pytest.mark.parametrize(
    ("file", "change", "phrase"),
    [
        ("model.safetensors", lambda old: old[:-100], "truncated"),
        ("model.safetensors", lambda old: b"", "truncated"),
        ("model.safetensors", lambda old: (0x280).to_bytes(8, "little") + old[8:99], "truncated"),
        ("model.safetensors", lambda old: b"version https://git-lfs.github.com/", "git lfs pull"),
        ("config.json", lambda old: old[:-10], "not JSON"),
        ("config.json", lambda old: b"[" * 100_000, "nests too deeply"),
        ("config.json", lambda old: b"[]", "one JSON object"),
        ("config.json", lambda old: old.replace(b'"llama"', b'"mamba"'), "gpt2, llama"),
        ("tokenizer.json", lambda old: old[:-10], "not a tokenizer"),
        ("generation_config.json", lambda old: b'{"eos_token_id": "2"}', "whole number"),
    ],
)
def test_a_damaged_file_is_named(folder, file, change, phrase):
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    assert invoke("generate", folder, "Hello").refused(file, phrase)


@pytest.mark.parametrize("file", ["pytorch_model.bin", "model.safetensors"])
def test_a_pickles_code_is_never_run(folder, tmp_path, file):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    (folder / "model.safetensors").unlink()
    (folder / file).write_bytes(pickle.dumps(Marker()))
    for name in (folder, folder / file):
        assert invoke("generate", name, "Hello").refused(file, "pickle", "runs no code")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoint_from_torch_save(folder, tokens, is_zip):
    reference = references.load(folder)
    state = {  # as a compiled model's, with its matrices by columns
        f"_orig_mod.{name}": each.t().contiguous().t()
        for name, each in reference.state_dict().items()
    }
    file = folder / "model.pt"
    torch.save({"epoch": 3, "model": state}, file, _use_new_zipfile_serialization=is_zip)
    assert invoke("generate", file, "Hello").refused("also has model.safetensors")
    (folder / "model.safetensors").unlink()
    assert logit_error(zoo.load(file), reference, tokens) < 1e-4
    file.write_bytes(file.read_bytes()[:-200])
    assert invoke("generate", folder, "Hello").refused("model.pt is truncated")


def test_settings_saved_by_notepad(folder):
    wanted = hub.read_config(folder)
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2)
    (folder / "config.json").write_text(text, encoding="utf-16", newline="\r\n")
    assert hub.read_config(folder) == wanted


def test_a_model_too_large_for_the_device(folder, monkeypatch):
    monkeypatch.setattr(engine, "memory_info", lambda device: (200_000, 2**30))
    outcome = invoke("generate", folder, "Hello", "--device", "cpu")
    assert outcome.refused("cpu has 0.0 of 1.0 GiB free", "--dtype bf16")
    assert zoo.load(folder, "cpu", "bf16").norm.weight.dtype == engine.bfloat16


def test_loading_leaves_the_random_numbers_alone(folder):
    state = engine.get_rng_state().tolist()
    zoo.load(folder)
    assert engine.get_rng_state().tolist() == state
