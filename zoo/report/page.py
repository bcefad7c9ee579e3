"""Puts the report together: results, curves, the task's own sections, and the settings."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from zoo.config.schema import Config
from zoo.config.toml import format_toml
from zoo.data.images.standard import DATA_SETS
from zoo.report.chart import Points, line_chart
from zoo.report.summary import describe


def render_report(
    config: Config,
    results: Mapping[str, Any],
    records: Sequence[Mapping[str, float]],
    sections: Mapping[str, str],
    warning: str = "",
) -> str:
    """`sections` are HTML already. All other text is escaped here."""
    tiles = "".join(
        f"<div><dt>{escape(label)}</dt><dd>{escape(text)}</dd></div>"
        for label, text in describe(results).items()
    )
    sections = {
        "Curves": f'<div class="charts">{_curves(records, config, results)}</div>',
        **sections,
        "Settings": f"<details><summary>config.toml</summary>"
        f"<pre>{escape(format_toml(config.to_table()))}</pre></details>",
    }
    own = () if config.data.name in DATA_SETS else config.data.paths
    data = ", ".join(Path(path).name for path in own) or config.data.name
    page = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return page.substitute(
        title=escape(f"{config.model.name} on {data}"),
        description=escape(config.description and f"Recipe: {config.description}"),
        warning=f'<p class="warning">{escape(warning)}</p>' if warning else "",
        tiles=tiles,
        sections="\n".join(f"<h2>{escape(name)}</h2>\n{html}" for name, html in sections.items()),
    )


def _curves(
    records: Sequence[Mapping[str, float]], config: Config, results: Mapping[str, Any]
) -> str:
    def points(*names: str) -> Points:
        """Of each record, the first of these values that it has."""
        return [
            (record["step"], values[0])
            for record in records
            if (values := [record[name] for name in names if name in record])
            and math.isfinite(values[0])
        ]

    training = "training, smoothed labels" if config.loss.label_smoothing else "training"
    held_out = "test" if config.data.name in DATA_SETS else "validation"
    views = ", one view" if config.data.name in DATA_SETS else ""
    accuracy = {held_out + views: points("single_view_accuracy", "accuracy")}
    if top5 := points("top5_accuracy"):
        accuracy["top 5"] = top5
    initial = [(0, results["initial_val_loss"])] if "initial_val_loss" in results else []
    losses = {training: points("train_loss"), held_out: [*initial, *points("val_loss")]}
    return (
        line_chart("Loss", losses)
        + line_chart("Perplexity", {held_out: points("perplexity")})
        + line_chart("Accuracy", accuracy, percent=True)
        + line_chart(
            "Answers", {"exact match": points("exact_match"), "F1": points("f1")}, percent=True
        )
        + line_chart("Dice", {held_out: points("dice")})
        + line_chart("Learning rate", {next(iter(config.optimizer)): points("lr")})
    )
