"""A segmentation's part of the report: a slice of each case, with its labels and the model's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.report.classifier import picture

CASES_SHOWN = 8
_COLOURS = np.array([[58, 130, 230], [234, 108, 28], [46, 160, 67], [190, 80, 200]])


def slice_figure(
    name: str,
    image: NDArray[Any],
    labels: NDArray[Any],
    guesses: NDArray[Any],
    dice: Sequence[float],
) -> str:
    """Across the slice that has the most of the case's last class."""
    depth = int((labels == labels.max()).sum((1, 2)).argmax())
    grey = (image[depth, :, :, None] - image.min()) * 255 / max(np.ptp(image), 1e-6)
    halves = [
        np.where(part[:, :, None] > 0, (grey + _COLOURS[(part - 1) % len(_COLOURS)]) / 2, grey)
        for part in (labels[depth], guesses[depth])
    ]
    shown = picture(np.concatenate(halves).astype(np.uint8), f"{name}, slice {depth}")
    scores = "<br>".join(f"Dice of class {n}: {score:.2f}" for n, score in enumerate(dice, 1))
    return f"<figure>{shown}<figcaption>{scores}</figcaption></figure>"


def slice_section(figures: Sequence[str]) -> str:
    return (
        "<p>The given labels are above, and the model's below, with a colour for each class. Dice "
        "is their overlap in the whole case, from 0 to 1.</p>"
        f'<div class="mistakes">{"".join(figures)}</div>'
    )
