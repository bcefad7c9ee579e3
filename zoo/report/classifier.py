"""A classifier's part of the report: the confusion matrix and the worst mistakes."""

import base64
import io
from collections.abc import Sequence
from html import escape

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.data.data_set import LabelledImages

MISTAKES_SHOWN = 24


def classifier_sections(
    examples: LabelledImages, probabilities: NDArray[np.float32], classes: Sequence[str]
) -> dict[str, str]:
    names = [escape(name) for name in classes]
    return {
        "Confusion matrix": _confusion(examples.labels, probabilities.argmax(1), names),
        "Worst mistakes": _mistakes(examples, probabilities, names),
    }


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


def _mistakes(
    examples: LabelledImages, probabilities: NDArray[np.float32], names: list[str]
) -> str:
    guesses = probabilities.argmax(1)
    wrong = np.flatnonzero(guesses != examples.labels)
    if not len(wrong):
        return "<p>Every test image is classified correctly.</p>"
    order = np.argsort(probabilities[wrong, examples.labels[wrong]], kind="stable")
    figures = [
        f'<figure><img src="{_data_address(examples.images[index])}" alt="Test image {index}" '
        f'title="Test image {index}"><figcaption><b>{names[guesses[index]]}</b> '
        f"{probabilities[index].max():.0%}<br>label: {names[examples.labels[index]]}"
        "</figcaption></figure>"
        for index in wrong[order[:MISTAKES_SHOWN]]
    ]
    return (
        f"<p>Of {len(wrong):,} mistakes in {len(examples):,} test images, these gave the label "
        f'the least probability.</p><div class="mistakes">{"".join(figures)}</div>'
    )


def _data_address(image: NDArray[np.uint8]) -> str:
    buffer = io.BytesIO()
    Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0)).save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
