"""--log tensorboard and --log wandb, read back by their own libraries."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.zoo.disturbances import after_step
from zoo.runs.folder import RunFolder


def scalars(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(Path(run, "tensorboard"))).Reload()
    assert b"batch_size" in events.Tensors("config")[0].tensor_proto.string_val[0]
    tags = events.Tags()["scalars"]
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in tags}


def history(run):
    logged = {}
    for record in RunFolder(Path(run)).read_history():
        for name in record.keys() - {"step"}:
            logged.setdefault(name, []).append((record["step"], pytest.approx(record[name])))
    return logged


def test_tensorboard_has_every_record_once_after_a_kill(zoo, recipe, monkeypatch):
    flags = "--log", "tensorboard", "--checkpoint-every", 14
    with monkeypatch.context() as patch:
        after_step(patch, 23, lambda loop: shutil.copytree("whole", "killed"))
        assert zoo("train", recipe, "--out", "whole", *flags).code == 0
    assert scalars("whole") == history("whole")
    assert {"train_loss", "accuracy", "grad_norm", "memory_bytes"} < scalars("whole").keys()
    assert scalars("killed")["train_loss"][-1][0] >= 20
    assert zoo("train", "--resume", "--out", "killed").code == 0
    assert scalars("killed") == history("killed")


def test_a_logger_that_is_added_later_gets_the_steps_before(zoo, recipe, monkeypatch):
    after_step(monkeypatch, 5, lambda loop: signal.raise_signal(signal.SIGTERM))
    assert zoo("train", recipe, "--out", "run").code == 128 + signal.SIGTERM
    assert zoo("train", "--resume", "--out", "run", "--log", "tensorboard").code == 0
    assert [step for step, _ in scalars("run")["train_loss"]] == list(range(1, 25))


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_logger_gives_the_command_and_leaves_no_trace(zoo, recipe, monkeypatch, name):
    for module in [name, *(each for each in sys.modules if each.startswith(f"{name}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    assert zoo("train", recipe, "--out", "run", "--log", name).refused(f"`pip install {name}`")
    assert not Path("run").exists()


@pytest.fixture
def with_wandb(tmp_path):
    """Runs zoo with every address of W&B's set to a server here, which must get no request."""

    class Nobody(BaseHTTPRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())

    requests = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Nobody) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment = {
            **{name: value for name, value in inherited.items() if not name.startswith("WANDB_")},
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "WANDB_BASE_URL"), address),
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": address,
            **{f"WANDB_X_DISABLE_{each}": "true" for each in ("STATS", "META", "MACHINE_INFO")},
            **{f"WANDB_{each}_DIR": str(tmp_path / each) for each in ("CONFIG", "CACHE", "DATA")},
            "WANDB_ERROR_REPORTING": "false",
            "NETRC": str(tmp_path / "netrc"),
        }

        def run(mode, *arguments):
            command = [sys.executable, "-m", "zoo", *map(str, arguments)]
            own = {"env": environment | {"WANDB_MODE": mode}, "stdin": subprocess.DEVNULL}
            return subprocess.run(command, capture_output=True, text=True, **own)

        yield run
        server.shutdown()
    assert not requests


def wandb_records(file):
    """W&B's file has a header of 7 bytes, and then LevelDB's log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, parts = file.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (room := -position % 32768) < 7:
            position += room
        length, kind = int.from_bytes(content[position + 4 :][:2], "little"), content[position + 6]
        parts += content[position + 7 :][:length]
        position += 7 + length
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield Record.FromString(parts)
            parts = b""


def values(items):
    return {each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}


def test_wandb_gets_the_settings_the_records_and_the_results_offline(with_wandb, recipe):
    done = with_wandb("offline", "train", recipe, "--out", "mine", "--log", "wandb", "--json")
    assert done.returncode == 0, done.stderr
    (file,) = Path("mine/wandb").glob("offline-run-*/*.wandb")
    records = list(wandb_records(file))
    run = next(each.run for each in records if each.HasField("run"))
    assert (run.display_name, run.project) == ("mine", "zoo")
    assert values(run.config.update)["train"]["log"] == ["wandb"]
    logged = [values(each.history.item) for each in records if each.HasField("history")]
    for sent, record in zip(logged, RunFolder(Path("mine")).read_history(), strict=True):
        assert sent["_step"] == record.pop("step")
        assert record.items() <= sent.items()
    summary = values(item for each in records for item in each.summary.update)
    assert summary["accuracy"] == json.loads(done.stdout)["accuracy"]


@pytest.mark.exhaustive
def test_wandb_keeps_a_resumed_run_as_one(with_wandb, recipe):
    assert not with_wandb("offline", "train", recipe, "--out", "run", "--log", "wandb").returncode
    assert not with_wandb("offline", "train", "--resume", "--out", "run", "--steps", 30).returncode
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert [file.name for file in files] == [files[0].name] * 2
    records = (each for file in files for each in wandb_records(file) if each.HasField("history"))
    assert [values(each.history.item)["_step"] for each in records] == list(range(1, 31))


@pytest.mark.exhaustive
def test_wandb_with_no_login_says_how_to_go_on(with_wandb, recipe):
    done = with_wandb("online", "train", recipe, "--out", "run", "--log", "wandb")
    assert done.returncode == 1
    assert "WANDB_MODE=offline" in done.stderr
    assert "Traceback" not in done.stderr
    assert not Path("run").exists()
