"""Puts the report together: the run's state and results, curves, the task's sections, settings."""

import os
import time
from collections.abc import Mapping
from typing import Any

from zoo.config.toml import format_toml
from zoo.data.images.standard import DATA_SETS
from zoo.data.layout import each_path, some
from zoo.report.account import Account
from zoo.report.chart import line_chart
from zoo.report.curves import TRAINING, VALIDATION, Curves, blow_up, curves_of, in_order, meaning
from zoo.report.markup import as_html, page, table
from zoo.report.summary import describe

RELOAD_SECONDS = 15
_IN_THE_HEADING = ("parameters", "steps", "examples_per_step", "device", "dtype", "example")
_CLASS_SCORES = {"precision": "precision", "recall": "recall", "f1": "F1", "support": "examples"}


def render_report(account: Account) -> str:
    curves = curves_of(account)
    results = describe({k: each for k, each in account.results.items() if k != "per_class"})
    results = {label: text for label, text in results.items() if label not in _IN_THE_HEADING}
    facts = {name: fact for name, fact in account.facts.items() if name not in _IN_THE_HEADING}
    warnings = filter(None, (account.message, blow_up(curves)))
    top = (
        f"<p>{as_html(what_it_is(account))}</p>"
        f'<p class="state {account.state}">{as_html(_state(account))}</p>'
        + "".join(f'<p class="warning">{as_html(each)}</p>' for each in warnings)
        + f'<dl class="tiles">{_pairs(results)}</dl>'
    )
    sections = {
        "Curves": _curves(account, curves),
        "Scores of each class": _class_scores(account.results.get("per_class")),
        **account.sections,
        "Data": facts and f'<dl class="facts">{_pairs(describe(facts))}</dl>',
        "Settings": "<details><summary>Every setting, as in config.toml</summary>"
        f"<pre>{as_html(format_toml(own_settings(account)))}</pre></details>",
    }
    shown = {name: str(html) for name, html in sections.items() if html}
    return page(account.name, top, shown, RELOAD_SECONDS * (account.state == "running"))


def own_settings(account: Account) -> dict[str, Any]:
    """A recipe's description says what the recipe does unchanged, which this run may not."""
    return {name: each for name, each in account.settings.items() if name != "description"}


def what_it_is(account: Account) -> str:
    """A sentence, from the run's own settings."""
    setting, facts = account.setting, account.facts
    words = str(setting("model.name") or setting("task.name") or "A model")
    if isinstance(count := facts.get("parameters"), int):
        words += f" ({count:,} parameters)"
    if start := setting("finetune.model"):
        words += f", fine-tuned from {os.path.basename(start) if os.path.isabs(start) else start}"
    if rank := setting("finetune.lora_rank"):
        words += f" with LoRA of rank {rank}"
    if data := _data(account):
        words += f", on {data}"
    per_step = setting("train.batch_size") * setting("train.accumulate")
    where = f"on {setting('train.device')} in {setting('train.dtype')}"
    return f"{words}: {per_step:,} examples a step, {where}."


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _data(account: Account) -> str:
    paths, name = each_path(account.setting("data.path") or ()), account.setting("data.name")
    if name in DATA_SETS or not paths:
        return name if name in DATA_SETS else ""
    return some(
        os.path.basename(path) if os.path.isabs(path) else path.partition("@")[0] for path in paths
    )


def _state(account: Account) -> str:
    began = f" It began on {date(account.began)}." if account.began else ""
    when = date(account.updated)
    if account.state == "running":
        return (
            f"Training: at {account.progress} on {when}.{began} This page reloads itself. If that "
            "time stays behind, the run was killed, and `zoo report` brings the page up to date."
        )
    state = f"{account.state.capitalize()} at {account.progress} on {when}.{began}"
    keeps_best = account.setting("train.keep_best") or account.setting("train.patience")
    best = account.results.get("best_step", account.step)
    if account.state == "finished" and keeps_best and best != account.step:
        return f"{state} Its model and its scores are those of step {best}, which validated best."
    return state


def _pairs(described: Mapping[str, str]) -> str:
    return "".join(
        f"<div><dt>{as_html(label)}</dt><dd>{as_html(text)}</dd></div>"
        for label, text in described.items()
    )


def _curves(account: Account, curves: Curves) -> str:
    if not curves:
        return "<p>No step has been logged.</p>"
    held_out = "the test set" if account.setting("data.name") in DATA_SETS else "held-out data"
    notes = {}
    if account.setting("loss.label_smoothing"):
        notes["loss"] = "Training smooths the labels, so its loss stays higher."
    if (account.setting("eval.views") or 1) > 1:
        notes["accuracy"] = "Of one view of each picture. The final result takes several."
    charts = []
    for quantity in in_order(list(curves)):
        about = meaning(quantity)
        series = {side: curves[quantity].get(side, []) for side in (TRAINING, VALIDATION)}
        caption = f"{about.caption} {notes.get(quantity, '')}".strip()
        charts.append(
            line_chart(about.title, series, caption, about.percent, about.may_be_logarithmic)
        )
    return (
        f"<p>A step is one update of the weights. <b>Training</b> is measured on the examples of "
        f"that step, and <b>validation</b> on {held_out}.</p>"
        f'<div class="charts">{"".join(charts)}</div>'
    )


def _class_scores(per_class: Any) -> str:
    if not (isinstance(per_class, dict) and all(isinstance(s, dict) for s in per_class.values())):
        return ""
    rows = (
        [name, *(_score(scores.get(key), key) for key in _CLASS_SCORES)]
        for name, scores in per_class.items()
    )
    return (
        "<p>On the validation data. Precision is the share of a class's predictions that are "
        "right, and recall the share of its examples that are found.</p>"
        + table(["class", *_CLASS_SCORES.values()], rows)
    )


def _score(value: Any, key: str) -> str:
    if not isinstance(value, int | float):
        return ""
    return f"{value:,}" if key == "support" else f"{value:.1%}"
