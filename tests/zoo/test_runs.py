"""Runs that are stopped, killed, moved, starved of disk space, or diverge."""

import os
import shlex
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import engine
from tests.zoo.disturbances import KILL, after_step, disturbed, posix
from tests.zoo.samples import contents, metrics, weights
from zoo import ZooError
from zoo.runs.folder import RunFolder
from zoo.train.loop import Loop
from zoo.train.run import prepare
from zoo.train.validation import Validation

STOPPING = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def assert_same_run(run, finished):
    for name in ("model.safetensors", f"checkpoints/{checkpoints(finished[0])[-1]}"):
        assert (run / name).read_bytes() == (finished[0] / name).read_bytes()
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
        "report.json",
        "timing.json",
        "speed.jsonl",
        "best.safetensors",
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


@pytest.mark.parametrize("number", STOPPING)
def test_a_signal_saves_and_prints_the_command_that_resumes(
    zoo, recipe, finished, tmp_path, monkeypatch, request, number
):
    before = signal.signal(number, signal.SIG_DFL)  # The tests may run under nohup.
    request.addfinalizer(lambda: signal.signal(number, before))
    twice = [number] * 2  # As from a terminal and then from its shell, or through a wrapper.
    after_step(monkeypatch, 13, lambda trainer: list(map(signal.raise_signal, twice)))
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
    saved = engine.load(max(tmp_path.glob("broken/checkpoints/*.safetensors")))
    assert {"loss_scale.scale", "loss_scale.clean_steps"} <= saved.keys()  # As in zoo 0.1.0.


def cut_short(path):
    os.truncate(path, 5000)


def zero_a_stretch(path):
    content = path.read_bytes()
    path.write_bytes(content[:-900] + bytes(512) + content[-388:])


def flip_a_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def change_the_step(path):
    path.write_bytes(path.read_bytes().replace(b'step\\": 24', b'step\\": 22'))


@pytest.mark.parametrize("damage", [cut_short, zero_a_stretch, flip_a_bit, change_the_step])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(zoo, finished, tmp_path, damage):
    run = shutil.copytree(finished[0], tmp_path / "copy")
    damage(run / "checkpoints/step-00000024.safetensors")
    (run / "model.safetensors").unlink()
    outcome = zoo("train", "--out", run, "--resume")
    assert "step-00000024.safetensors is" in outcome.err
    assert "Resuming at step 20" in outcome.err
    assert_same_run(run, finished)


def test_a_damaged_checkpoint_never_displaces_a_sound_one(zoo, finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "copy")
    flip_a_bit(run / "checkpoints/step-00000024.safetensors")
    assert zoo("train", "--out", run, "--resume", "--steps", 22).code == 0
    assert checkpoints(run) == ["step-00000020.safetensors", "step-00000022.safetensors"]
    for path in (run / "checkpoints").iterdir():
        flip_a_bit(path)
    assert zoo("train", "--out", run, "--resume").refused("No other checkpoint")


def test_damaged_weights_are_never_used_and_resuming_mends_them(zoo, finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "copy")
    flip_a_bit(run / "model.safetensors")
    assert zoo("eval", run).refused("model.safetensors", "checksum")
    assert zoo("train", "--out", run, "--resume").code == 0
    assert_same_run(run, finished)


def test_runs_that_start_at_once_get_a_folder_each(zoo, recipe, tmp_path, monkeypatch):
    def prepare_while_another_runs(*arguments):
        monkeypatch.setattr("zoo.train.run.prepare", prepare)
        assert zoo("train", recipe, "--steps", 1).code == 0
        return prepare(*arguments)

    monkeypatch.setattr("zoo.train.run.prepare", prepare_while_another_runs)
    assert zoo("train", recipe, "--steps", 1, "--json").json["out"] == str(Path("runs/tiny-2"))
    with ThreadPoolExecutor(8) as pool:
        assert len({each.path for each in pool.map(RunFolder.create, ["many"] * 32)}) == 32


@pytest.mark.parametrize(
    ("flag", "count"),
    [("--accumulate", 2 * 10**9), ("--accumulate", 5000), ("--batch-size", 10**9)],
)
def test_an_absurd_step_is_refused_by_its_flag(zoo, recipe, tmp_path, flag, count):
    assert zoo("train", recipe, flag, count).refused(f"Lower {flag}.")
    assert not (tmp_path / "runs").exists()


def test_a_run_keeps_the_dtype_that_auto_came_to(zoo, recipe, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("zoo.train.launch.choose_dtype", lambda *_: "bf16")
        assert zoo("train", recipe, "--out", "run", "--steps", 1).code == 0
    for flags in ([], ["--dtype", "auto"]):
        assert zoo("train", "--resume", "--out", "run", "--json", *flags).json["dtype"] == "bf16"


def test_progress_is_whole_lines_in_a_log(zoo, recipe):
    log = zoo("train", recipe, "--steps", 2).err
    assert "\nstep 1 of 2, epoch 1: loss " in log and "\r" not in log


def test_the_first_lines_say_what_was_taken(zoo, recipe, digits):
    lines = [line.split() for line in zoo("train", recipe, "--steps", 1).err.splitlines()[:12]]
    assert ["data", str(digits)] in lines and ["train", "examples", "160"] in lines


def test_a_finished_run_resumes_to_its_results_and_can_be_lengthened(zoo, finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "copy")
    again = zoo("train", "--out", run, "--resume", "--json").json
    for name in ("steps", "train_loss", "accuracy", "seconds"):
        assert again[name] == finished[1][name]
    assert zoo("train", "--out", run, "--resume", "--steps", 30, "--json").json["steps"] == 30
    assert [record["step"] for record in metrics(run)] == list(range(1, 31))


def test_a_run_that_is_lengthened_and_stopped_is_unfinished(zoo, finished, tmp_path, monkeypatch):
    run = shutil.copytree(finished[0], tmp_path / "copy")
    assert RunFolder(run).is_finished()
    after_step(monkeypatch, 26, lambda trainer: signal.raise_signal(signal.SIGTERM))
    assert zoo("train", "--out", run, "--resume", "--steps", 30).code == 128 + signal.SIGTERM
    assert "step-00000026" in zoo("eval", run).err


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
        patch.setattr(Loop, "advance", exhaust)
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


@pytest.mark.parametrize("fault", [engine.OutOfMemoryError, ZooError])
def test_an_evaluation_that_fails_loses_no_step(zoo, recipe, tmp_path, monkeypatch, fault):
    def refuse(validation, final):
        raise fault("no room")

    monkeypatch.setattr(Validation, "evaluate", refuse)
    assert zoo("train", recipe, "--out", "run", "--checkpoint-every", 1000).refused("no room")
    assert checkpoints(tmp_path / "run") == ["step-00000010.safetensors"]


def test_too_high_a_rate_is_reported_as_divergence(zoo, recipe):
    assert zoo("train", recipe, "--lr", 1e9).refused("diverged at step", "lower --lr")


@pytest.mark.exhaustive
def test_the_mnist_recipe_learns_real_digits(zoo, real_data):
    limit = ["--set", "data.test_limit=1000"]
    data = real_data("mnist")
    results = zoo("train", "mnist", "--data", data, "--steps", 100, *limit, "--json").json
    assert results["accuracy"] > 0.96


def test_what_a_killed_writer_left_among_the_side_files_is_removed(tmp_path):
    names = "side_files/.README.md.1.partial/README.md", "side_files/assets/.a.png.2.partial/a.png"
    for name in (*names, "side_files/LICENSE"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with RunFolder(tmp_path).locked():
        assert {x.name for x in (tmp_path / "side_files").rglob("*")} == {"LICENSE", "assets"}
