"""report.html, `zoo report` and `zoo compare`."""

import base64
import io
import json
import re
import shutil
import signal
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.zoo.disturbances import after_step
from zoo.report.account import Account
from zoo.report.chart import HEIGHT, WIDTH, line_chart
from zoo.report.classifier import classifier_sections, picture
from zoo.report.comparison import Comparison
from zoo.report.curves import blow_up, curves_of
from zoo.report.guesses import Guesses
from zoo.report.page import render_report
from zoo.runs.folder import RunFolder

SETTINGS = {"train": {"batch_size": 2, "accumulate": 1, "device": "cpu", "dtype": "fp32"}}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)

    def named(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def text_of(run):
    return " ".join(Page((Path(run) / "report.html").read_text(encoding="utf-8")).text)


def lines_of(html):
    """The number of points of each line, by its chart's title and its legend."""
    counts = {}
    for chart in re.findall(r"<figure><figcaption>.*?</figure>", html):
        names, lines = re.findall("<span[^>]*>(.*?)<", chart), Page(chart).named("polyline")
        for name, line in zip(names, lines, strict=True):
            counts[re.search("<b>(.*?)</b>", chart)[1], name] = len(line["points"].split())
    return counts


def test_a_runs_report_shows_its_results_and_loads_nothing(finished):
    run, results = finished
    page = Page(html := (run / "report.html").read_text(encoding="utf-8"))
    assert {f"{results['accuracy']:.2%}", "Confusion matrix", "Worst mistakes"} <= set(page.text)
    lines = {("Loss", "training"): 24, ("Loss", "validation"): 3, ("Accuracy", "validation"): 3}
    assert lines_of(html).items() >= (lines | {("Gradient norm", "training"): 24}).items()
    assert not page.named("script") + page.named("link") + page.named("a")
    assert all(image["src"].startswith("data:") for image in page.named("img"))


def test_it_names_the_run_and_its_date_and_not_the_recipes_claim(finished):
    run, text = finished[0], text_of(finished[0])
    day = time.strftime("%Y-%m-%d", time.localtime((run / "report.json").stat().st_mtime - 0.01))
    assert f"<h1>{run.name}</h1>" in (run / "report.html").read_text()
    assert f"Finished at step 24 of 24 on {day}" in text
    assert RunFolder(run).read_config().description not in text


def test_it_is_current_while_a_run_trains_and_after_a_resume(zoo, recipe, monkeypatch):
    def look(loop):
        seen.append((text_of("run"), zoo("report", "run", "--json").json["state"]))

    seen = []
    monkeypatch.setattr("zoo.report.watching.MOST_TIME", 1e9)
    monkeypatch.setattr("zoo.report.watching.SCORED_SECONDS", 0)
    after_step(monkeypatch, 13, lambda loop: (look(loop), signal.raise_signal(signal.SIGTERM)))
    assert zoo("train", recipe, "--out", "run").code == 128 + signal.SIGTERM
    assert "Stopped at step 13 of 24" in text_of("run")
    after_step(monkeypatch, 22, look)
    assert zoo("train", "--resume", "--out", "run").code == 0
    for (text, state), steps in zip(seen, ("1[0-2]", "2[01]"), strict=True):
        assert re.search(f"Training: at step {steps} of 24", text)
        assert (state, "accuracy" in text, "topped" in text) == ("running", True, False)
    began = {re.search(r"began on .*?\.", text)[0] for text in (seen[0][0], text_of("run"))}
    assert len(began) == 1


def test_a_lost_page_is_written_again_as_it_was(zoo, finished):
    run = Path(shutil.copytree(finished[0], "run"))
    (run / "report.html").unlink()
    assert "finished at step 24 of 24" in zoo("report", run).out
    assert (run / "report.html").read_bytes() == (finished[0] / "report.html").read_bytes()
    assert zoo("report", "cache").refused("not a run folder")
    assert zoo("report", run, "--out", run / "config.toml").refused("config.html")


def test_a_killed_run_is_reported_up_to_its_last_step(zoo, recipe, monkeypatch):
    after_step(monkeypatch, 18, lambda loop: shutil.copytree("whole", "run"))
    assert zoo("train", recipe, "--out", "whole", "--checkpoint-every", 7).code == 0
    last = RunFolder(Path("run")).read_metrics()[-1]
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 19, "train_l')
    results = zoo("report", "run", "--json").json
    assert (results["state"], results["train_loss"]) == ("killed", last["train_loss"])
    assert f"Killed at step {last['step']} of 24" in text_of("run")
    assert "Continue from step 14: zoo train --resume --out run" in text_of("run")


def test_a_run_of_the_last_release_keeps_its_samples(zoo):
    run = Path(shutil.copytree(Path(__file__).parent / "releases/0.1.0/run", "old"))
    page = run / "report.html"
    samples = '<h2>Samples</h2>\n<pre class="sample">Once upon</pre>\n<h2>Settings'
    page.write_text(page.read_text().replace("<h2>Settings", samples))
    for _ in range(2):
        assert zoo("report", run, "--json").json["perplexity"] == pytest.approx(526.95, abs=0.01)
        assert text_of(run).count("Once upon") == text_of(run).count("Finished at step 12") == 1


def account(records=(), name="run", **fields):
    return Account(Path(name), fields.pop("settings", SETTINGS), records, **fields)


def test_whatever_a_task_logs_is_drawn_and_shown():
    records = [{"step": n, "train_loss": 1 / n, "kl": n, "reward": 2} for n in range(1, 7)]
    for record in records[2::3]:
        record |= {"val_loss": 1.0, "val_kl": 0.5, "bleu": 0.25, "f1": 0.5}
    scores = {"cat": {"precision": 0.25, "recall": 0.5, "f1": 1 / 3, "support": 1200}}
    results = {"steps": 6, "val_kl": 0.123456, "f1": 0.5, "per_class": scores}
    html = render_report(account(records, results=results))
    assert lines_of(html) == {
        **{(title, "training"): 6 for title in ("Loss", "kl", "Reward")},
        **{(title, "validation"): 2 for title in ("Loss", "F1", "kl", "bleu")},
    }
    text = "|".join(Page(html).text)
    assert all(
        x in text for x in ("validation kl|0.1235", "F1|50.00%", "cat|25.0%|50.0%|33.3%|1,200")
    )


@pytest.mark.parametrize(
    ("losses", "phrase"),
    [
        ([5.5, 40, 900], "has blown up, from 5.5000 at step 1 to about 900.0000 at step 3"),
        ([*np.linspace(5, 0.1, 300), *[2.3] * 200], "has blown up"),
        (
            [*[2.0] * 100, *[1e30] * 20, *[2.1] * 100],
            "to about 1e+30 at step 105, and then came down",
        ),
        ([*np.linspace(5, 1, 99), 30, 1, 1, 1], ""),  # One hard batch.
        ([0.01, -0.2, 0.3, 0.6], ""),
        (np.random.default_rng(0).uniform(0.6, 2.4, 1000), ""),
    ],
)
def test_it_says_when_the_loss_has_blown_up(losses, phrase):
    records = [{"step": n, "train_loss": float(loss)} for n, loss in enumerate(losses, 1)]
    found = blow_up(curves_of(account(records)))
    assert phrase in found if phrase else not found
    assert found in render_report(account(records))


def test_runs_are_compared(zoo, recipe, finished):
    other = zoo("train", recipe, "--out", "b/run", "--lr", 1e-5, "--steps", 10, "--json").json
    compared = zoo("compare", finished[0], "b", "--out", "both.html", "--json").json
    assert [run["accuracy"] for run in compared["runs"]] == [
        finished[1]["accuracy"],
        other["accuracy"],
    ]
    assert compared["settings"]["train.steps"] == [24, 10]
    assert {key.rpartition(".")[2] for key in compared["settings"]} == {
        "lr",
        "steps",
        "checkpoint_every",
    }
    names = [run["name"] for run in compared["runs"]]
    lines = lines_of(Path("both.html").read_text())
    assert [lines["Loss, training", name] for name in names] == [24, 10]
    shown = zoo("compare", finished[0], "b/run").out
    assert re.search(
        rf"^accuracy +{finished[1]['accuracy']:.2%} +{other['accuracy']:.2%}$", shown, re.M
    )
    assert zoo("compare", finished[0], "lost").refused("lost is not a run folder")


@pytest.mark.parametrize("note", ["", "[]", '{"format": 1}', '{"format": 1, "state": 3'])
def test_a_damaged_note_costs_only_what_it_held(zoo, finished, note):
    (Path(shutil.copytree(finished[0], "run")) / "report.json").write_text(note)
    assert zoo("report", "run", "--json").json["accuracy"] == finished[1]["accuracy"]
    Path("run/report.json").write_text(json.dumps({"format": 2}))
    assert zoo("report", "run").refused("Upgrade zoo")


def test_the_matrix_counts_and_the_worst_mistake_comes_first():
    images = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 6)).astype(np.uint8)
    probabilities = np.array([[0.9, 0.1], [0.4, 0.6], [0.05, 0.95], [0.3, 0.7]], np.float32)
    guesses = Guesses.of(np.array([0, 0, 0, 1]), np.log(probabilities).reshape(2, 2, 2))
    sections = classifier_sections(
        guesses, ["<cat>", "dog"], lambda index: picture(images[index].transpose(1, 2, 0), "")
    )
    cells = Page(sections["Confusion matrix"]).text[6:]
    assert cells == ["<cat>", "1", "2", "33.3%", "dog", "1", "100.0%"]
    shown = [
        np.asarray(Image.open(io.BytesIO(base64.b64decode(image["src"].split(",")[1]))))
        for image in Page(sections["Worst mistakes"]).named("img")
    ]
    np.testing.assert_array_equal(shown, images[[2, 1]].transpose(0, 2, 3, 1))


def test_users_text_stays_text():
    text = "<script>alert('$title')<"
    run = account(
        [{"step": 1, "train_loss": 1.0, text: 2.0}],
        text,
        settings=SETTINGS | {"data": {"path": text}},
        message=text,
        facts={text: text},
        results={text: text, "per_class": {text: {"f1": 1.0}}},
    )
    for html in (render_report(run), Comparison([run, account()]).as_page()):
        assert "".join(Page(html).text).count(text) > 8
        assert not Page(html).named("script")


@pytest.mark.parametrize("logarithmic", [False, True])
def test_charts_stay_small_and_inside_their_frame(logarithmic):
    extremes = [-1.7e308, 1.7e308], [5e-324, 1.7e308], [-2.0, -2.0], [1e-40]
    for values in ([0.0], [3.0, 3.0], [1e-9, 2e-9], *extremes, np.linspace(5, 0, 20_000)):
        chart = line_chart("", {"a": list(enumerate(values, 1))}, may_be_logarithmic=logarithmic)
        (line,) = Page(chart).named("polyline")
        points = np.array(re.split("[ ,]", line["points"]), float).reshape(-1, 2)
        assert len(chart) < 20_000
        assert ((points >= 0) & (points <= (WIDTH, HEIGHT))).all()
