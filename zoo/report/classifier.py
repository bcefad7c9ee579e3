"""A classifier's part of the report: the confusion matrix and the worst mistakes."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Sequence
from html import escape

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.files.text import printable
from zoo.report.guesses import Guesses

MISTAKES_SHOWN = 24
MAX_MATRIX_CLASSES = 24  # Beyond this, only the commonest confusions are listed.
QUOTED_CHARACTERS = 160


def classifier_sections(
    guesses: Guesses, classes: Sequence[str], show: Callable[[int], str]
) -> dict[str, str]:
    """`show` gives an example's HTML by its number."""
    names = [_as_html(name) for name in classes]
    if len(names) <= MAX_MATRIX_CLASSES:
        confusion = {"Confusion matrix": _confusion(guesses.labels, guesses.guesses, names)}
    else:
        confusion = {"Commonest confusions": _confusions(guesses, names)}
    return {**confusion, "Worst mistakes": _mistakes(guesses, names, show)}


def picture(pixels: NDArray[np.uint8], title: str) -> str:
    """From [height, width, channels]."""
    buffer, title = io.BytesIO(), _as_html(title)
    Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).save(buffer, "PNG")
    address = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return f'<img src="{address}" alt="{title}" title="{title}">'


def quotation(text: str) -> str:
    return f"<p>{_as_html(text[:QUOTED_CHARACTERS])}{'…' * (len(text) > QUOTED_CHARACTERS)}</p>"


def _as_html(text: str) -> str:
    """A file's name need not be Unicode."""
    return escape(printable(text).encode(errors="replace").decode())


def _confusion(labels: NDArray[np.int64], guesses: NDArray[np.intp], names: list[str]) -> str:
    counts = np.zeros((len(names), len(names)), np.int64)
    np.add.at(counts, (labels, guesses), 1)
    worst = max((counts - np.diag(counts.diagonal())).max(), 1)
    header = "".join(f'<th scope="col">{name}</th>' for name in names)
    rows = [f'<tr><td></td>{header}<th scope="col">recall</th></tr>']
    for label, row in enumerate(counts):
        cells = "".join(
            f'<td class="right">{count}</td>'
            if guess == label
            else f'<td style="--heat:{count / worst:.2f}">{count or ""}</td>'
            for guess, count in enumerate(row)
        )
        recall = f"{row[label] / row.sum():.1%}" if row.sum() else ""
        rows.append(f'<tr><th scope="row">{names[label]}</th>{cells}<td>{recall}</td></tr>')
    return (
        "<p>A row is the true class, and a column the prediction.</p>"
        f'<div class="scroll"><table class="confusion">{"".join(rows)}</table></div>'
    )


def _confusions(guesses: Guesses, names: list[str]) -> str:
    pairs = Counter(zip(guesses.labels.tolist(), guesses.guesses.tolist(), strict=True))
    items = [
        f"<li>{names[label]} taken for {names[guess]}: {count:,}</li>"
        for (label, guess), count in pairs.most_common()
        if label != guess
    ]
    return f"<ol>{''.join(items[:MISTAKES_SHOWN])}</ol>" if items else "<p>There are none.</p>"


def _mistakes(guesses: Guesses, names: list[str], show: Callable[[int], str]) -> str:
    wrong = np.flatnonzero(guesses.guesses != guesses.labels)
    if not len(wrong):
        return "<p>Every test example is classified correctly.</p>"
    order = np.argsort(-guesses.losses[wrong], kind="stable")
    figures = [
        f"<figure>{show(index)}<figcaption><b>{names[guesses.guesses[index]]}</b> "
        f"{guesses.confidences[index]:.0%}<br>label: {names[guesses.labels[index]]}"
        "</figcaption></figure>"
        for index in wrong[order[:MISTAKES_SHOWN]].tolist()
    ]
    return (
        f"<p>Of {len(wrong):,} mistakes in {len(guesses.labels):,} test examples, these gave the "
        f'label the least probability.</p><div class="mistakes">{"".join(figures)}</div>'
    )
