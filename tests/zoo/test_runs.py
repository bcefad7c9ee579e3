"""Runs that are stopped, killed, moved, starved of disk space, or diverge."""

import os
import shlex
import shutil
import signal

import pytest

import engine
from tests.zoo.disturbances import KILL, after_step, disturbed, posix
from tests.zoo.samples import contents, metrics, weights
from zoo.runs.folder import RunFolder
from zoo.train.trainer import Trainer


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def assert_same_run(run, finished):
    assert weights(run) == weights(finished[0])
    assert metrics(run) == metrics(finished[0])


def test_a_run_learns_and_leaves_a_whole_folder(finished):
    run, results = finished
    assert results["accuracy"] > 0.8
    assert (results["steps"], results["device"], results["dtype"]) == (24, "cpu", "fp32")
    assert 0 < results["first_step_seconds"] < results["seconds"] < results["total_seconds"]
    names = {path.name for path in run.iterdir()} - {".lock"}
    assert names == {
        "config.toml",
        "metrics.jsonl",
        "model.safetensors",
        "report.html",
        "checkpoints",
    }
    assert checkpoints(run) == ["step-00000020.safetensors", "step-00000024.safetensors"]
    records = metrics(run)
    assert [record["step"] for record in records] == list(range(1, 25))
    assert [record["step"] for record in records if "accuracy" in record] == [10, 20, 24]
    assert records[-1]["train_loss"] == results["train_loss"] < records[0]["train_loss"] / 2


def test_the_seed_decides_the_run_and_a_second_run_gets_its_own_folder(
    zoo, recipe, finished, tmp_path
):
    assert zoo("train", recipe, "--seed", 1).code == zoo("train", recipe).code == 0
    assert weights(tmp_path / "runs/tiny") != weights(finished[0])
    assert_same_run(tmp_path / "runs/tiny-2", finished)


@posix
@pytest.mark.parametrize(
    ("moment", "saved"), [({"step": 18}, 14), ({"file": "step-00000014.safetensors"}, 7)]
)
def test_a_run_killed_mid_epoch_or_mid_save_resumes_elsewhere_bit_for_bit(
    zoo, recipe, finished, tmp_path, moment, saved
):
    assert disturbed(recipe, KILL, **moment).returncode == -signal.SIGKILL
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    with (moved / "metrics.jsonl").open("a") as file:
        file.write('{"step": 19, "train_lo')
    outcome = zoo("train", recipe, "--out", moved, "--resume")
    assert f"Resuming at step {saved} of 24" in outcome.err
    assert_same_run(moved, finished)
    assert checkpoints(moved) == ["step-00000021.safetensors", "step-00000024.safetensors"]


@posix
def test_a_full_disk_keeps_the_previous_checkpoint(zoo, recipe, finished, tmp_path):
    ended = disturbed(recipe, "resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))", step=12)
    assert ended.returncode == 1
    assert "cannot write run/checkpoints/step-00000014.safetensors" in ended.stderr
    assert "Traceback" not in ended.stderr
    assert checkpoints(tmp_path / "run") == ["step-00000007.safetensors"]
    assert zoo("train", "--out", "run", "--resume").code == 0
    assert_same_run(tmp_path / "run", finished)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_command_that_resumes(
    zoo, recipe, finished, tmp_path, monkeypatch, number
):
    after_step(monkeypatch, 13, lambda trainer: signal.raise_signal(number))
    run = tmp_path / "my run; $HOME"
    outcome = zoo("train", recipe, "--out", run)
    assert outcome.code == 128 + number
    assert checkpoints(run) == ["step-00000013.safetensors"]
    assert "stopped by" in (run / "report.html").read_text(encoding="utf-8")
    assert "has not finished" in zoo("eval", run).err
    assert zoo(*shlex.split(outcome.err.splitlines()[-1])[1:]).code == 0
    assert_same_run(run, finished)


def test_fp16_with_accumulation_resumes_bit_for_bit(zoo, recipe, tmp_path, monkeypatch):
    arguments = ["train", recipe, "--dtype", "fp16", "--accumulate", 2, "--steps", 12]
    results = zoo(*arguments, "--out", "whole", "--json").json
    assert results["train_loss"] < metrics(tmp_path / "whole")[0]["train_loss"]
    after_step(monkeypatch, 7, lambda trainer: signal.raise_signal(signal.SIGTERM))
    assert zoo(*arguments, "--out", "broken").code == 128 + signal.SIGTERM
    assert zoo(*arguments, "--out", "broken", "--resume").code == 0
    assert_same_run(tmp_path / "broken", [tmp_path / "whole"])


def test_a_damaged_checkpoint_gives_way_to_the_one_before(zoo, finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "copy")
    os.truncate(run / "checkpoints/step-00000024.safetensors", 5000)
    (run / "model.safetensors").unlink()
    outcome = zoo("train", "--out", run, "--resume")
    assert "step-00000024.safetensors is truncated" in outcome.err
    assert "Resuming at step 20" in outcome.err
    assert_same_run(run, finished)


def test_a_finished_run_resumes_to_its_results_and_can_be_lengthened(zoo, finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "copy")
    again = zoo("train", "--out", run, "--resume", "--json").json
    assert all(again[name] == finished[1][name] for name in ("steps", "train_loss", "accuracy"))
    assert zoo("train", "--out", run, "--resume", "--steps", 30, "--json").json["steps"] == 30
    assert [record["step"] for record in metrics(run)] == list(range(1, 31))


def test_nothing_overwrites_a_run_unasked(zoo, recipe, finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "copy")
    before, resume = contents(run), ["train", "--out", run, "--resume"]
    assert zoo("train", recipe, "--out", run).refused("already holds a run", "--resume")
    assert zoo("train", recipe, "--out", run / "config.toml").refused("is a file")
    assert zoo(*resume, "--batch-size", 8).refused("train.batch_size = 16")
    assert zoo(*resume, "--steps", 5).refused("at step 24 already")
    assert zoo(*resume, "cifar").refused("not of the recipe cifar")
    with RunFolder(run).locked():
        assert zoo(*resume).refused("another process is writing")
    assert contents(run) == before


def test_a_folder_that_another_process_has_just_claimed_is_refused(zoo, recipe, tmp_path):
    with RunFolder(tmp_path / "run").locked():
        assert zoo("train", recipe, "--out", "run").refused("another process is writing")
    assert [path.name for path in (tmp_path / "run").iterdir()] == [".lock"]


def test_a_first_step_that_does_not_fit_leaves_the_folder_free(zoo, recipe, monkeypatch):
    def exhaust(trainer):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "advance", exhaust)
        assert zoo("train", recipe, "--out", "run").refused("out of memory")
    assert zoo("train", recipe, "--out", "run").code == 0


def test_resume_needs_a_run(zoo, recipe):
    assert zoo("train", recipe, "--resume").refused("Pass --out")
    assert zoo("train", recipe, "--resume", "--out", "absent").refused("no config.toml")


@pytest.mark.parametrize(
    ("step", "phrase"), [(11, "at step 12: the loss is NaN"), (14, "at step 14: model.head.bias")]
)
def test_nan_stops_the_run_at_its_step_and_keeps_the_last_good_checkpoint(
    zoo, recipe, finished, tmp_path, monkeypatch, step, phrase
):
    def spoil(trainer):
        with engine.no_grad():
            trainer.model.head.bias.fill_(float("nan"))

    with monkeypatch.context() as patch:
        after_step(patch, step, spoil)
        outcome = zoo("train", recipe, "--out", "run", "--checkpoint-every", 7)
    assert outcome.refused(phrase, "checkpoint of step 7 is kept")
    run = tmp_path / "run"
    assert checkpoints(run) == ["step-00000007.safetensors"]
    assert metrics(run)[-1]["step"] == step
    assert not (run / "model.safetensors").exists()
    assert zoo("train", "--out", run, "--resume").code == 0
    assert_same_run(run, finished)


def test_an_evaluation_that_does_not_fit_loses_no_step(zoo, recipe, tmp_path, monkeypatch):
    def refuse(trainer, final):
        steps.append(trainer.step)
        raise engine.OutOfMemoryError("no room")

    steps = []
    monkeypatch.setattr(Trainer, "evaluate", refuse)
    assert zoo("train", recipe, "--out", "run", "--checkpoint-every", 1000).refused("no room")
    assert checkpoints(tmp_path / "run") == [f"step-{steps[0]:08}.safetensors"]


def test_too_high_a_rate_is_reported_as_divergence(zoo, recipe):
    assert zoo("train", recipe, "--lr", 1e9).refused("diverged at step", "lower --lr")


def test_the_mnist_recipe_learns_real_digits(zoo, real_data):
    limit = ["--set", "data.test_limit=1000"]
    data = real_data("mnist")
    results = zoo("train", "mnist", "--data", data, "--steps", 100, *limit, "--json").json
    assert results["accuracy"] > 0.96
