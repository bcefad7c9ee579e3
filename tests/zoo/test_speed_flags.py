"""`zoo train --profile` and `--tune`."""

import json
from collections import Counter
from pathlib import Path

from engine.frontend import tuning
from tests.zoo.samples import weights
from zoo.runs.folder import RunFolder


def test_a_profile_traces_three_steps_and_changes_no_weight(zoo, recipe, finished):
    outcome = zoo("train", recipe, "--out", "run", "--profile", "--set", "eval.every_epochs=0")
    assert str(Path("run", "trace.json")) in outcome.err
    assert "ui.perfetto.dev" in outcome.err
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    launches = Counter(event["name"] for event in events if event["ph"] == "X")
    assert {"conv1", "optimizer"} <= {name.split(":")[0].split(".")[-1] for name in launches}
    assert min(count for name, count in launches.items() if "conv1" in name) == 3
    assert weights(Path("run")) == weights(finished[0])


def test_a_profile_of_one_step_says_why_it_is_missing(zoo, recipe):
    assert "at least 2 steps" in zoo("train", recipe, "--out", "run", "--profile", "--steps", 1).err
    assert not Path("run/trace.json").exists()


def test_tuning_is_recorded_and_resumed(zoo, recipe, monkeypatch):
    measured = []
    monkeypatch.setattr(tuning, "_remembered", lambda *arguments: measured.append(1) or [])
    assert zoo("train", recipe, "--out", "plain", "--steps", 2).code == 0
    assert zoo("train", "--resume", "--out", "plain", "--tune").refused("train.tune")
    assert not measured
    assert zoo("train", recipe, "--out", "run", "--steps", 2, "--tune").code == 0
    assert measured and RunFolder(Path("run")).read_config().train.tune
    measured.clear()
    assert zoo("train", "--resume", "--out", "run", "--steps", 3).code == 0
    assert measured
