"""Names and downloads, against a stand-in for the hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

import zoo
from tests.zoo.conftest import invoke
from tests.zoo.language import references
from zoo import hub

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        self.server.requests.append(parts[-1])
        files = self.server.models.get("/".join(parts[:2]))
        if parts[1:2] == ["gated"]:
            self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        elif files is None:
            self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        elif parts[2] == "tree":
            listing = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in files]
            self.answer(200, json.dumps(listing).encode())
        elif (content := files.get(parts[-1])) is None:
            self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        else:
            self.answer(200, content, {"ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, content=b"", headers=None):
        self.send_response(status)
        own = {"Content-Length": str(len(content)), "X-Repo-Commit": COMMIT}
        for name, value in (own | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.requests = {}, []
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_alias_downloads_what_it_needs_once(server, tmp_path, tokens):
    reference = references.save(references.gpt2_config(), tmp_path / "m", max_shard_size="50KB")
    files = files_of(tmp_path / "m")
    server.models["openai-community/gpt2"] = files | {"pytorch_model.bin": b"", "model.py": b""}
    assert references.logit_error(zoo.load("gpt2"), reference, tokens) < 1e-4
    server.requests.clear()
    assert files_of(hub.resolve("openai-community/gpt2")) == files
    assert server.requests == []
    next(hub.resolve("gpt2").glob("model-00002*")).unlink()
    assert files_of(hub.resolve("gpt2")) == files


def test_a_copy_that_other_programs_left_in_part_is_completed(server, folder, monkeypatch):
    server.models["some/model"] = files = files_of(folder)
    (hub.resolve("some/model") / "tokenizer_config.json").unlink()
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert files.keys() - files_of(hub.resolve("some/model")) == {"tokenizer_config.json"}
    assert files_of(hub.resolve("some/model")) == files


def test_a_folder_comes_before_an_alias(server, folder):
    assert hub.resolve(folder.rename(folder.with_name("gpt2")).name).resolve().name == "gpt2"
    assert server.requests == []


def test_models_that_cannot_be_had(server, folder):
    files = files_of(folder)
    server.models["some/pickle"] = {"config.json": files["config.json"], "pytorch_model.bin": b""}
    server.models["some/other"] = files | {"config.json": b'{"model_type": "mamba"}'}
    server.models["some/empty"] = {}
    server.models["some/vast"] = files | {
        "config.json": b'{"model_type": "llama", "hidden_size": 4194304}'
    }
    for name, *phrases in (
        ("some/gated", "is gated", "https://huggingface.co/some/gated", "HF_TOKEN"),
        ("some/absent", "neither a folder here nor a model on the hub"),
        ("some/two--dashes", "neither a folder here nor a model on the hub"),
        ("some/pickle", "pickle (pytorch_model.bin)"),
        ("some/other", "'mamba'"),
        ("some/empty", "lacks config.json"),
        ("some/vast", "GiB free", "smaller model"),
    ):
        assert invoke("generate", name, "Hello").refused(*phrases)
    assert not {"pytorch_model.bin", "model.safetensors"} & set(server.requests)


def test_offline_the_error_says_how_to_name_a_folder(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert invoke("generate", "llama3", "Hello").refused("cannot download", "path of a folder")


def test_wrong_names_ask_nobody(server, tmp_path):
    assert invoke("generate", "gtp2", "Hello").refused("Did you mean gpt2?")
    assert invoke("generate", "runs/absent", "Hello").refused("not a run folder")
    assert invoke("generate", tmp_path, "Hello").refused("no config.json")
    assert invoke("generate", "mnist", "Hello").refused("It is a recipe")
    assert server.requests == []


def test_the_aliases_are_listed():
    assert invoke("list", "--json").json["aliases"]["gpt2"] == "openai-community/gpt2"
    assert "SmolLM2-135M-Instruct" in invoke("list").out
