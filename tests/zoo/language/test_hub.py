"""Names and downloads, against a stand-in for the hub on the loopback interface."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import zoo
from tests.zoo.conftest import invoke
from tests.zoo.language import references
from tests.zoo.mock_hub import commit_of
from zoo import hub


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(autouse=True)
def server(hub_server):
    return hub_server


def test_an_alias_downloads_what_it_needs_once(server, tmp_path, tokens):
    reference = references.save(references.gpt2_config(), tmp_path / "m", max_shard_size="50KB")
    files = files_of(tmp_path / "m")
    server.models["openai-community/gpt2"] = files | {"pytorch_model.bin": b"", "model.py": b""}
    assert references.logit_error(zoo.load("gpt2"), reference, tokens) < 1e-4
    server.requests.clear()
    assert files_of(hub.resolve("openai-community/gpt2")) == files
    assert len(server.requests) == 1
    next(hub.resolve("gpt2").glob("model-00002*")).unlink()
    assert files_of(hub.resolve("gpt2")) == files


def with_context(files, context):
    settings = json.loads(files["config.json"]) | {"max_position_embeddings": context}
    return files | {"config.json": json.dumps(settings).encode()}


def test_a_model_follows_the_hub_unless_a_revision_is_named(server, folder):
    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", files_of(folder)
    server.models[name] = first = with_context(files, 100)
    assert zoo.load("smollm2").config.context == 100
    server.models[name] = with_context(files, 200)
    server.models[f"{name}@refs/pr/3"] = with_context(files, 300)
    server.models[f"{name}@v1.0"] = first
    for suffix, context in {
        "": 200,
        "@refs/pr/3": 300,
        "@v1.0": 100,
        f"@{commit_of(first)}": 100,
    }.items():
        assert zoo.load(f"smollm2{suffix}").config.context == context
    assert invoke("generate", f"{name}@v2", "Hello").refused("no revision v2")
    assert invoke("generate", f"{name}@../x", "Hello").refused("a branch, a tag or a commit")
    assert invoke("generate", f"{folder}@main", "Hello").refused("Leave out @main")


def test_a_run_keeps_the_commit_that_it_began_with(server, folder):
    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", files_of(folder)
    server.models[name] = first = with_context(files, 100)
    Path("text.txt").write_text("All work and no play. " * 20)
    command = "train", "llama", "--from=smollm2", "--data=text.txt", "--context=16", "--dry-run"
    Path("run").mkdir()  # As one that was killed before it had saved anything else.
    Path("run/config.toml").write_text(invoke(*command).out, "utf-8")
    server.models[f"{name}@old"] = first
    server.models[name] = with_context(files, 8)
    assert invoke(*command).refused("context of 8")
    for arguments in (*command, "--resume", "--out=run"), ("train", "run/config.toml", "--dry-run"):
        assert f'commit = "{commit_of(first)}"' in invoke(*arguments).out
    assert 'commit = ""' in invoke("train", "run/config.toml", "--from", folder, "--dry-run").out


@pytest.fixture(params=["offline", "unreachable"])
def cut_off(request, server, monkeypatch):
    def switch(is_off):
        server.is_down = is_off
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_off and request.param == "offline")

    return switch


def test_a_cached_model_needs_no_network(server, folder, cut_off, tmp_path):
    server.models["some/model"] = files = files_of(folder) | {"LICENSE": b"Be kind."}
    cached = hub.resolve("some/model")
    assert files_of(cached) == files
    cut_off(True)
    assert hub.resolve("some/model") == hub.resolve(f"some/model@{cached.name}") == cached
    (cached / "LICENSE").unlink()
    outcome = invoke("export", "some/model", "--out", "out")
    assert (outcome.code, "lacks LICENSE" in outcome.err) == (0, True)
    shutil.rmtree(cached.parents[1] / "trees")  # As in a cache that came file by file.
    assert hub.resolve("some/model") == cached


def test_a_copy_in_part_is_completed_and_never_taken_for_whole(server, folder, cut_off):
    server.models["some/model"] = files = files_of(folder)
    for name in ("chat_template.jinja", "model.safetensors"):
        (hub.resolve("some/model") / name).unlink()
        cut_off(True)
        assert invoke("generate", "some/model", "Hello").refused("incomplete", name)
        cut_off(False)
        assert files_of(hub.resolve("some/model")) == files


def test_a_tokenizer_costs_no_weights(server, folder):
    server.models["some/model"] = files_of(folder)
    assert zoo.load_tokenizer("some/model").encode("a") == [97]
    assert "model.safetensors" not in server.requests


def test_a_folder_comes_before_an_alias(server, folder):
    assert hub.resolve(folder.rename(folder.with_name("gpt2")).name).resolve().name == "gpt2"
    assert server.requests == []


def test_models_that_cannot_be_had(server, folder):
    files = files_of(folder)
    server.models["some/keras"] = {"config.json": files["config.json"], "tf_model.h5": b""}
    server.models["some/other"] = files | {"config.json": b'{"model_type": "mamba"}'}
    server.models["some/empty"] = {"README.md": b""}
    server.models["some/vast"] = files | {
        "config.json": b'{"model_type": "llama", "hidden_size": 4194304}'
    }
    for name, *phrases in (
        ("some/gated", "is gated", "https://huggingface.co/some/gated", "HF_TOKEN"),
        ("some/absent", "is no model on the hub"),
        ("some/two--dashes", "is no model on the hub"),
        ("some/keras", "no model.safetensors and no pytorch_model.bin"),
        ("some/other", "'mamba'"),
        ("some/empty", "lacks config.json"),
        ("some/vast", "GiB free", "smaller model"),
    ):
        assert invoke("generate", name, "Hello").refused(*phrases)
    assert not {"tf_model.h5", "model.safetensors"} & set(server.requests)


def test_a_model_in_shards_from_torch_save(server, folder, tokens):
    state, files = list((reference := references.load(folder)).state_dict().items()), {}
    for number in (1, 2):
        name = f"pytorch_model-0000{number}-of-00002.bin"
        torch.save(shard := dict(state[number - 1 :: 2]), folder / name)
        files |= dict.fromkeys(shard, name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    server.models["some/older"] = files_of(folder)
    assert references.logit_error(zoo.load("some/older"), reference, tokens) < 1e-4


def test_offline_the_error_says_how_to_name_a_folder(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert invoke("generate", "llama3", "Hello").refused("cannot be downloaded", "path of a folder")


def test_wrong_names_ask_nobody(server, tmp_path):
    assert invoke("generate", "gtp2", "Hello").refused("Did you mean gpt2?")
    assert invoke("generate", "runs/absent", "Hello").refused("not a run folder")
    assert invoke("generate", tmp_path, "Hello").refused("no config.json")
    assert invoke("generate", "mnist", "Hello").refused("It is a recipe")
    assert server.requests == []


def test_the_aliases_are_listed():
    assert invoke("list", "--json").json["aliases"]["gpt2"] == "openai-community/gpt2"
    assert "SmolLM2-135M-Instruct" in invoke("list").out
