"""Sets runs side by side: their results, the settings that differ, and their curves."""

import json
import os
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

from zoo.report.account import Account
from zoo.report.chart import line_chart
from zoo.report.curves import TRAINING, VALIDATION, blow_up, curves_of, in_order, meaning
from zoo.report.markup import as_html, page, table
from zoo.report.page import date, own_settings, what_it_is
from zoo.report.summary import describe, with_f1_alone

ABSENT = "-"
CELL_CHARACTERS = 36  # In the terminal, a longer text takes several lines.
_SETTINGS_TOO = ("device", "devices", "strategy", "tensor_parallel", "dtype", "steps")
_OTHER_DATA = "The runs differ in their data, so their scores may not compare."
# Settings that decide what is validated on, or in which units.
_OF_VALIDATION = (
    *("data.name", "data.path", "data.subset", "data.validation_", "data.test_limit"),
    *("data.tokenizer", "data.context", "data.columns", "data.template", "task.name"),
)

Rows = list[list[str]]


@dataclass(frozen=True)
class Comparison:
    runs: Sequence[Account]

    @property
    def names(self) -> list[str]:
        """The folders' own, with as much of their paths as tells them apart."""
        paths = [run.folder.resolve().parts for run in self.runs]
        for depth in range(1, max(map(len, paths))):
            if len(set(names := [os.path.join(*parts[-depth:]) for parts in paths])) == len(paths):
                return names
        return [os.path.join(*parts) for parts in paths]

    @property
    def differences(self) -> dict[str, list[Any]]:
        """Each run's value, or None, of every setting on which they do not all agree."""
        tables = [dict(_flat(own_settings(run))) for run in self.runs]
        sections = [section for run in self.runs for section in run.settings]
        keys = sorted(chain(*tables), key=lambda key: sections.index(key.partition(".")[0]))
        values = {key: [each.get(key) for each in tables] for key in keys}
        return {key: own for key, own in values.items() if any(each != own[0] for each in own)}

    @property
    def warnings(self) -> list[str]:
        found = zip(self.names, (blow_up(curves_of(run)) for run in self.runs), strict=True)
        is_unlike = any(key.startswith(_OF_VALIDATION) for key in self.differences)
        return [f"{name}: {text}" for name, text in found if text] + [_OTHER_DATA] * is_unlike

    def as_object(self) -> dict[str, Any]:
        runs = [
            {"name": name, "out": str(run.folder), "state": run.state, **run.results}
            for name, run in zip(self.names, self.runs, strict=True)
        ]
        return {"runs": runs, "settings": self.differences, "warnings": self.warnings}

    def as_text(self) -> str:
        blocks = [[["", *self.names], *self._results()], self._settings()]
        blocks = [[line for row in rows for line in _wrapped(row)] for rows in blocks]
        widths = [max(map(len, column)) for column in zip(*blocks[0], *blocks[1], strict=True)]
        results, settings = (
            "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
            for rows in blocks
        )
        differing = f"Settings that differ:\n{settings}" if settings else "No setting differs."
        return "\n\n".join([results, differing, *self.warnings])

    def as_page(self) -> str:
        header, settings = ["", *self.names], self._settings()
        about = (
            f"<div><dt>{as_html(name)}</dt><dd>{as_html(what_it_is(run))}</dd></div>"
            for name, run in zip(self.names, self.runs, strict=True)
        )
        top = (
            f"<p>As they were on {as_html(date(time.time()))}.</p>"
            f'<dl class="facts">{"".join(about)}</dl>'
            + "".join(f'<p class="warning">{as_html(each)}</p>' for each in self.warnings)
        )
        charts = f'<div class="charts">{self._charts()}</div>'
        sections = {
            "Results": table(header, self._results(), "runs"),
            "Settings that differ": table(header, settings, "runs") if settings else "<p>None.</p>",
            "Curves": "<p>Each colour is a run. <b>Training</b> is measured on a step's examples, "
            f"and <b>validation</b> on held-out data.</p>{charts}",
        }
        return page(
            f"{len(self.runs)} runs compared" if self.runs[1:] else header[1], top, sections
        )

    def _results(self) -> Rows:
        # Described together first, for the order of the rows.
        results = [with_f1_alone(run.results) for run in self.runs]
        every = {name: value for own in results for name, value in own.items()}
        described = list(map(describe, results))
        labels = [
            label
            for label in chain(describe(every), *described)
            if label not in _SETTINGS_TOO and any(label in each for each in described)
        ]
        return [
            ["state", *(run.state for run in self.runs)],
            ["step", *(run.progress.removeprefix("step ") for run in self.runs)],
            *([x, *(each.get(x, ABSENT) for each in described)] for x in dict.fromkeys(labels)),
        ]

    def _settings(self) -> Rows:
        return [[key, *map(_spelt, values)] for key, values in self.differences.items()]

    def _charts(self) -> str:
        every = dict(zip(self.names, map(curves_of, self.runs), strict=True))
        charts = []
        for quantity in in_order([quantity for curves in every.values() for quantity in curves]):
            about = meaning(quantity)
            for side in (VALIDATION, TRAINING):
                series = {name: own.get(quantity, {}).get(side, []) for name, own in every.items()}
                manner = about.caption, about.percent, about.may_be_logarithmic
                charts.append(line_chart(f"{about.title}, {side}", series, *manner))
        return "".join(charts)


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, list(value) if isinstance(value, tuple) else value


def _spelt(value: Any) -> str:
    if value is None:
        return ABSENT
    if isinstance(value, float):
        return f"{value:.12g}"
    is_plain = isinstance(value, str) and value.isprintable() and value
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def _wrapped(row: list[str]) -> Rows:
    cells = (textwrap.wrap(cell, CELL_CHARACTERS, break_on_hyphens=False) for cell in row)
    return [list(line) for line in zip_longest(*cells, fillvalue="")]
