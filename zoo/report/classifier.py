"""A classifier's part of the report: the confusion matrix and the worst mistakes."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.report.guesses import Guesses
from zoo.report.markup import as_html

MISTAKES_SHOWN = 24
MAX_MATRIX_CLASSES = 24  # Beyond this, only the commonest confusions are listed.
QUOTED_CHARACTERS = 160


def classifier_sections(
    guesses: Guesses, classes: Sequence[str], show: Callable[[int], str]
) -> dict[str, str]:
    """`show` gives an example's HTML by its number."""
    names = [as_html(name) for name in classes]
    if len(names) <= MAX_MATRIX_CLASSES:
        confusion = {"Confusion matrix": _confusion(guesses.labels, guesses.guesses, names)}
    else:
        confusion = {"Commonest confusions": _confusions(guesses, names)}
    return {**confusion, "Worst mistakes": _mistakes(guesses, names, show)}


def picture(pixels: NDArray[np.uint8], title: str) -> str:
    """From [height, width, channels]."""
    buffer, title = io.BytesIO(), as_html(title)
    Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).save(buffer, "PNG")
    address = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return f'<img src="{address}" alt="{title}"><small>{title}</small>'


def quotation(text: str) -> str:
    return f"<p>{as_html(text[:QUOTED_CHARACTERS])}{'…' * (len(text) > QUOTED_CHARACTERS)}</p>"


def _confusion(labels: NDArray[np.int64], guesses: NDArray[np.intp], names: list[str]) -> str:
    counts = np.zeros((len(names), len(names)), np.int64)
    np.add.at(counts, (labels, guesses), 1)
    worst = max((counts - np.diag(counts.diagonal())).max(), 1)
    upright = " upright" if len(names) > 3 and max(map(len, names)) > 4 else ""
    header = "".join(f'<th scope="col"><div>{name}</div></th>' for name in [*names, "recall"])
    rows = [f'<tr><th class="corner">label ↓<br>predicted →</th>{header}</tr>']
    for label, row in enumerate(counts):
        cells = "".join(
            f'<td class="right">{count}</td>'
            if guess == label
            else f'<td style="--heat:{count / worst:.2f}">{count or ""}</td>'
            for guess, count in enumerate(row)
        )
        recall = f"{row[label] / row.sum():.1%}" if row.sum() else ""
        name = f'<th scope="row"><div>{names[label]}</div></th>'
        rows.append(f"<tr>{name}{cells}<td>{recall}</td></tr>")
    return (
        "<p>A row counts the examples with one label, by the class that was predicted for them. "
        "Blue cells are right, and orange ones wrong. Recall is a row's share that is right.</p>"
        f'<div class="scroll"><table class="confusion{upright}">{"".join(rows)}</table></div>'
    )


def _confusions(guesses: Guesses, names: list[str]) -> str:
    pairs = Counter(zip(guesses.labels.tolist(), guesses.guesses.tolist(), strict=True))
    items = [
        f"<li>{count:,} labelled <b>{names[label]}</b>, predicted <b>{names[guess]}</b></li>"
        for (label, guess), count in pairs.most_common()
        if label != guess
    ]
    return f"<ol>{''.join(items[:MISTAKES_SHOWN])}</ol>" if items else "<p>There are none.</p>"


def _mistakes(guesses: Guesses, names: list[str], show: Callable[[int], str]) -> str:
    wrong = np.flatnonzero(guesses.guesses != guesses.labels)
    if not len(wrong):
        return "<p>Every validation example is classified correctly.</p>"
    order = np.argsort(-guesses.losses[wrong], kind="stable")
    figures = [
        f"<figure>{show(index)}<figcaption>label: <b>{names[guesses.labels[index]]}</b><br>"
        f"predicted: <b>{names[guesses.guesses[index]]}</b><br>"
        f"its probability: {guesses.confidences[index]:.0%}</figcaption></figure>"
        for index in wrong[order[:MISTAKES_SHOWN]].tolist()
    ]
    return (
        f"<p>Of {len(wrong):,} mistakes in {len(guesses.labels):,} validation examples, these gave "
        "the label the least probability. Each has its label, the class that the model predicted, "
        "and the probability that it gave that class.</p>"
        f'<div class="mistakes">{"".join(figures)}</div>'
    )
