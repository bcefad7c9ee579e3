"""The report and the comparison in Chromium, at a desktop's and a phone's width."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from zoo.report.account import Account
from zoo.report.classifier import classifier_sections, picture, quotation
from zoo.report.comparison import Comparison
from zoo.report.guesses import Guesses
from zoo.report.page import render_report
from zoo.report.samples import sample_section

LONG = "customer_support_tickets_exported_2026_01_31_final_v2_deduplicated_" * 2
MARKUP = '<img src=x onerror="document.title=1">'
CLASSES = [LONG[:60], MARKUP, *(f"class number {n}" for n in range(14))]
# What sticks out of the page or of its own box, apart from what is in a box that scrolls.
OVERFLOWING = """() => [...document.body.querySelectorAll('*')].filter(each => {
  const box = each.getBoundingClientRect(), frame = each.closest('svg')?.getBoundingClientRect();
  if (frame) return box.width && (box.left < frame.left - 1 || box.right > frame.right + 1);
  if (each.closest('.scroll, pre:not(.sample)')) return false;
  return box.right > innerWidth || (each.clientWidth && each.scrollWidth > each.clientWidth + 1);
}).map(each => each.outerHTML.slice(0, 80))"""
# The rows' labels that cannot be seen once their table is scrolled to its end.
HIDDEN_LABELS = """() => [...document.querySelectorAll('th[scope=row]')].filter(label => {
  label.scrollIntoView({block: 'center'});
  label.closest('.scroll').scrollLeft = 1e6;
  const box = label.getBoundingClientRect();
  const found = document.elementFromPoint(box.left + 2, box.top + box.height / 2);
  return !label.contains(found) || box.right > innerWidth / 2;
}).map(label => label.textContent)"""


def awkward_run():
    random = np.random.default_rng(0)
    records = [
        {"step": 5000 * n, "train_loss": 1.1**n, "lr": 2.5e-5 / n, LONG: -1.2345e7 * n}
        for n in range(1, 200)
    ]
    for record in records[::40]:
        record |= {"val_loss": 690.0, "perplexity": 10 ** (record["step"] / 2800), "accuracy": 0.1}
    scores = np.log(random.dirichlet(np.ones(len(CLASSES)), 400))
    guesses = Guesses.of(random.integers(len(CLASSES), size=400), [scores])
    pixels = random.integers(0, 256, (8, 8, 3), np.uint8)
    sections = classifier_sections(
        guesses, CLASSES, lambda n: picture(pixels, f"{LONG}.png") if n % 2 else quotation(LONG)
    )
    each = {"precision": 0.5, "recall": 1.0, "f1": 2 / 3, "support": 12345}
    return Account(
        Path(LONG),
        {
            "model": {"name": "GPT2"},
            "data": {"path": f"/{LONG}/{LONG}.parquet"},
            "train": {"batch_size": 2, "accumulate": 1, "device": "cpu", "dtype": "fp32"},
        },
        records,
        state="stopped",
        message=f"Continue: zoo train --resume --out {LONG}",
        facts={"source": LONG, "class_names": CLASSES},
        results={
            "perplexity": 4.6e299,
            "val_loss": 690.0,
            "per_class": dict.fromkeys(CLASSES, each),
        },
        sections=sections | {"Samples": sample_section([(MARKUP, LONG * 3)])},
    )


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("install Chromium to test the report's layout")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, timeout=0)


@pytest.mark.parametrize("width", [1280, 360])
def test_nothing_overflows_and_rows_keep_their_labels(browser, finished, tmp_path, width):
    run = awkward_run()
    others = [
        replace(
            run, folder=Path(f"run {n}"), settings=run.settings | {"data": {"path": MARKUP * n}}
        )
        for n in range(7)
    ]
    (tmp_path / "report.html").write_text(render_report(run), "utf-8")
    (tmp_path / "comparison.html").write_text(Comparison([run, *others]).as_page(), "utf-8")
    page, requests = browser.new_page(viewport={"width": width, "height": 740}), []
    page.set_default_timeout(0)
    page.on("request", lambda request: requests.append(request.url))
    for file in (finished[0] / "report.html", *tmp_path.glob("*.html")):
        page.goto(file.as_uri())
        assert page.evaluate(OVERFLOWING) == []
        assert page.locator("th[scope=row]").count() >= 10
        assert page.evaluate(HIDDEN_LABELS) == []
        assert page.locator("svg").first.bounding_box()["width"] > 300
        assert page.locator("img[src=x]").count() == 0
    assert len([url for url in requests if not url.startswith("data:")]) == 3
