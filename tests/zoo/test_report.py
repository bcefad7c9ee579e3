"""report.html."""

import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
from PIL import Image

from zoo.config.overrides import Overrides, override, read_config
from zoo.report.chart import line_chart
from zoo.report.classifier import classifier_sections, picture
from zoo.report.guesses import Guesses
from zoo.report.page import render_report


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


def test_a_runs_report_shows_its_results_and_loads_nothing(finished):
    run, results = finished
    page = Page((run / "report.html").read_text(encoding="utf-8"))
    assert {f"{results['accuracy']:.2%}", "Confusion matrix", "Worst mistakes"} <= set(page.text)
    assert [len(line["points"].split()) for line in page.named("polyline")] == [24, 3, 3, 24]
    assert not page.named("script") + page.named("link") + page.named("a")
    assert all(image["src"].startswith("data:") for image in page.named("img"))


def test_the_matrix_counts_and_the_worst_mistake_comes_first():
    images = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 6)).astype(np.uint8)
    probabilities = np.array([[0.9, 0.1], [0.4, 0.6], [0.05, 0.95], [0.3, 0.7]], np.float32)
    guesses = Guesses.of(np.array([0, 0, 0, 1]), np.log(probabilities).reshape(2, 2, 2))
    sections = classifier_sections(
        guesses, ["<cat>", "dog"], lambda index: picture(images[index].transpose(1, 2, 0), "")
    )
    cells = Page(sections["Confusion matrix"]).text[4:]
    assert cells == ["<cat>", "1", "2", "33.3%", "dog", "1", "100.0%"]
    shown = [
        np.asarray(Image.open(io.BytesIO(base64.b64decode(image["src"].split(",")[1]))))
        for image in Page(sections["Worst mistakes"]).named("img")
    ]
    np.testing.assert_array_equal(shown, images[[2, 1]].transpose(0, 2, 3, 1))


def test_users_text_stays_text(recipe):
    text = "</pre><script>alert('$title')</script>"
    config = override(read_config(recipe), Overrides(flags={"description": text}))
    page = Page(render_report(config, {"device": text}, [], {}, warning=text))
    assert "".join(page.text).count(text) == 4
    assert not page.named("script")


def test_charts_stay_small_and_inside_their_frame():
    for values in ([0.0], [3.0, 3.0], [1e-9, 2e-9], [-1.0, 1e30], np.linspace(5, 0, 100_000)):
        chart = line_chart("Loss", {"training": list(enumerate(values, 1))})
        (line,) = Page(chart).named("polyline")
        points = np.array(re.split("[ ,]", line["points"]), float).reshape(-1, 2)
        assert len(chart) < 20_000
        assert ((points >= 0) & (points <= (480, 270))).all()
