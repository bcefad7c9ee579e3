"""The best weights, patience, checkpoints as models, and scores side by side."""

import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest

import engine
import zoo as library
from tests.zoo.conftest import invoke
from tests.zoo.disturbances import after_step
from tests.zoo.samples import metrics, weights
from tests.zoo.text.texts import RECIPE, TEXT
from zoo.cli import scoring
from zoo.config.overrides import Overrides, resolve
from zoo.config.recipes import find_recipe
from zoo.config.sections import TrainConfig
from zoo.devices.placement import Placement
from zoo.runs.folder import RunFolder
from zoo.train import meter


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A trained model; a text that it overfits on, and one to validate on."""
    home = tmp_path_factory.mktemp("choosing")
    (home / "tiny.toml").write_text(RECIPE)
    (home / "text.txt").write_text(TEXT, "utf-8")
    (home / "few.txt").write_text("the cat sat on the mat. " * 20)
    (home / "held.txt").write_text("a hat met the tin man, and so on. " * 12)
    invoke("train", home / "tiny.toml", "--data", home / "text.txt", "--out", home / "base")
    return home


def tuning(home, *flags):
    data = "--data", home / "few.txt", "--validation", home / "held.txt"
    fixed = "--steps=24", "--eval-every=2", "--lr=0.03", "--set=eval.samples=0", "--device=cpu"
    return "train", "sft", "--from", home / "base", *data, *fixed, *flags


@pytest.fixture(scope="module")
def overfitted(home):
    saving = "--checkpoint-every=6", "--set=train.keep_checkpoints=0"
    return home / "run", invoke(*tuning(home, *saving, "--out", home / "run", "--json"))


def losses(run):
    return {each["step"]: each["val_loss"] for each in metrics(Path(run)) if "val_loss" in each}


def test_fine_tuning_keeps_the_best_weights_beside_worse_ones_and_says_so(zoo, overfitted):
    run, outcome = overfitted
    found, results = losses(run), outcome.json
    assert list(found) == list(range(2, 25, 2))
    assert 0 < results["best_step"] == min(found, key=found.get) < 20
    assert results["best_val_loss"] == min(found.values()) < 0.95 * results["val_loss"]
    assert str(run / "best.safetensors") in outcome.err
    scored = zoo("eval", run, run / "best.safetensors", "--json").json["models"]
    assert [each["val_loss"] for each in scored] == [results["val_loss"], results["best_val_loss"]]


def test_any_checkpoint_is_a_model(zoo, home, overfitted):
    run, saved = overfitted[0], RunFolder(overfitted[0]).list_checkpoints()
    assert len(saved) == 4
    assert zoo("eval", saved[-1], "--json").json["val_loss"] == losses(run)[6]
    assert zoo("generate", saved[-1], "the", "--max-tokens=1").code == 0
    assert zoo("export", saved[-1], "--out=export").code == 0
    exported, loaded = (library.load(each).norm.weight.tolist() for each in ("export", saved[-1]))
    assert exported == loaded != library.load(run).norm.weight.tolist()
    onward = zoo(*tuning(home, "--from", saved[-1], "--steps=1", "--json")).json
    assert onward["initial_val_loss"] == losses(run)[6]


def test_keep_best_ends_with_the_best_weights_also_after_the_fact(zoo, home, overfitted):
    results = zoo(*tuning(home, "--keep-best", "--out=kept", "--json")).json
    assert results["val_loss"] == overfitted[1].json["best_val_loss"]
    assert zoo("eval", "kept", "--json").json["val_loss"] == results["val_loss"]
    shutil.copytree(overfitted[0], "later")
    assert zoo("train", "--resume", "--out=later", "--keep-best").code == 0
    assert weights(Path("later")) == weights(Path("kept")) != weights(overfitted[0])
    speed = zoo("report", "later", "--json").json["items_per_second"]
    assert speed == overfitted[1].json["items_per_second"]


def test_patience_stops_at_the_same_step_in_a_run_that_was_broken(
    zoo, home, overfitted, monkeypatch
):
    best = overfitted[1].json["best_step"]
    results = zoo(*tuning(home, "--patience=2", "--out=whole", "--json")).json
    assert (results["steps"], results["best_step"], results["stopped_early"]) == (
        best + 4,
        best,
        True,
    )
    assert results["val_loss"] == results["best_val_loss"]
    with monkeypatch.context() as patch:
        after_step(patch, best + 3, lambda loop: signal.raise_signal(signal.SIGTERM))
        assert zoo(*tuning(home, "--patience=2", "--out=broken")).code == 128 + signal.SIGTERM
    for _ in range(2):
        assert zoo("train", "--resume", "--out=broken", "--json").json["steps"] == best + 4
    assert weights(Path("broken")) == weights(Path("whole"))
    assert (
        zoo("train", "--resume", "--out=broken", "--patience=3", "--json").json["steps"] == best + 6
    )


def test_best_weights_newer_than_the_checkpoint_outlast_a_kill(zoo, overfitted):
    run, results = shutil.copytree(overfitted[0], Path("copy")), overfitted[1].json
    shutil.rmtree(run / "checkpoints")
    again = zoo("train", "--resume", "--out", run, "--steps=1", "--json").json
    assert (again["best_step"], again["best_val_loss"]) == (
        results["best_step"],
        results["best_val_loss"],
    )


def test_the_best_weights_are_scored_anew_on_other_validation_data(zoo, home, overfitted):
    run = shutil.copytree(overfitted[0], Path("copy"))
    other = "--validation", home / "text.txt"
    again = zoo("train", "--resume", "--out", run, *other, "--json").json
    expected = zoo("eval", overfitted[0] / "best.safetensors", "--data", other[1], "--json").json
    assert again["best_val_loss"] == pytest.approx(expected["val_loss"])
    assert weights(run) == weights(overfitted[0])


def test_a_run_that_only_gets_worse_keeps_what_it_began_with(zoo, home):
    flags = "--validation", home / "text.txt", "--keep-best", "--steps=4", "--out=run", "--json"
    outcome = zoo(
        *(each for each in tuning(home) if "held" not in str(each) and each != "--validation"),
        *flags,
    )
    assert outcome.json["best_step"] == 0 and "that it began with" in outcome.err
    assert weights(Path("run")) == weights(home / "base")


def test_another_score_may_choose(zoo, recipe):
    results = zoo("train", recipe, "--monitor=f1", "--eval-every=4", "--out=run", "--json").json
    assert results["best_f1"] == max(each.get("f1", 0) for each in metrics(Path("run")))
    assert zoo("train", recipe, "--monitor=acuracy").refused("Did you mean accuracy?")


def test_choosing_needs_validation_data(zoo, home):
    flags = "--data", home / "text.txt", "--set=data.validation_share=0", "--keep-best"
    assert zoo("train", home / "tiny.toml", *flags).refused("Pass --validation")


def test_models_are_scored_side_by_side_on_the_same_data(zoo, home, overfitted, finished):
    run, results = overfitted[0], overfitted[1].json
    assert zoo("export", home / "base", "--out=published").code == 0
    scored = zoo("eval", "published", run, "--json").json["models"]
    assert [each["model"] for each in scored] == ["published", str(run)]
    expected = [results["initial_val_loss"], results["val_loss"]]
    assert [each["val_loss"] for each in scored] == pytest.approx(expected)
    table = zoo("eval", "published", run, "--data", home / "held.txt").out.splitlines()
    assert table[0].split() == ["published", str(run)]
    assert table[1].split() == ["loss", *(f"{each:.4f}" for each in expected)]
    assert zoo("eval", run, finished[0]).refused("do not compare")
    assert zoo("eval", "published", "published").refused("pass --data")


def test_a_runs_template_applies_to_the_models_beside_it(zoo, home, overfitted):
    assert zoo("export", overfitted[0], "--out=published").code == 0
    folder = RunFolder(Path(shutil.copytree(overfitted[0], "run")))
    config = folder.read_config()
    folder.write_config(replace(config, data=replace(config.data, template="{title}: {text}")))
    Path("rows.csv").write_text("title,text\n" + "cats,the cat sat\n" * 9)
    first, second = zoo("eval", "published", "run", "--data=rows.csv", "--json").json["models"]
    assert first["tokens"] == second["tokens"] > 9 * len("cats: the cat sa")
    assert first["val_loss"] == pytest.approx(second["val_loss"])


def test_classifiers_side_by_side_keep_their_own_sizes():
    def run(name, size):
        flags = {"data.path": name, "data.image_size": size}
        return resolve(find_recipe("resnet18"), Overrides(flags=flags))

    data = scoring._with_data_of(run("first", 64), run("second", 96)).data
    assert (Path(data.path).name, data.image_size) == ("first", 96)


def test_speed_memory_and_arithmetic_are_logged_apart_from_what_repeats(overfitted):
    run, results = overfitted[0], overfitted[1].json
    last = json.loads((run / "speed.jsonl").read_text().splitlines()[-1])
    assert last["tokens_per_second"] == pytest.approx(96 * last["items_per_second"])
    assert last["peak_flops_share"] > 0 and last["step"] == 24
    values = sum(len(each) // 4 for each in weights(run).values())
    assert results["memory_bytes"] > 3 * 4 * values  # The weights and Adam's two moments.
    # Six operations for each weight and token, and attention's besides.
    assert 0.5 < last["flops_per_second"] / last["tokens_per_second"] / (6 * values) < 4


@pytest.mark.parametrize(("given", "is_whole"), [(0.0, True), (1e-12, False)])
def test_a_peak_that_was_timed_too_low_gives_way_to_the_runs_best(monkeypatch, given, is_whole):
    monkeypatch.setattr(meter, "_product_flops", lambda device, dtype: 1.0)
    measured = meter.Meter(
        TrainConfig(steps=2, device="cpu", peak_tflops=given), Placement("cpu"), 0
    )
    with measured.running():
        for step in (1, 2):
            (engine.ones(64).realize() * step).realize()
            measured.mark(step)
    assert (measured.lap(force=True)["peak_flops_share"] == 1) == is_whole
