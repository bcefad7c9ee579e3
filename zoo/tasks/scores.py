"""The scores of classifiers, as scikit-learn and seqeval define them."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.models.labels import told_apart
from zoo.report.guesses import Guesses
from zoo.tasks.task import Evaluation

_ENTITY_TAG = re.compile(r"O|[BIESLU]-.+")

Entity = tuple[str, int, int]  # Its kind, its first word, and the one after its last.


class Tally:
    """Of each class: how often it was predicted rightly, predicted at all, and the label."""

    def __init__(self, classes: Sequence[str], right: Any, predicted: Any, support: Any) -> None:
        self._classes = told_apart(classes)
        self._counts = np.array([right, predicted, support], np.int64)

    @classmethod
    def of(cls, classes: Sequence[str], labels: NDArray[Any], guesses: NDArray[Any]) -> "Tally":
        numbers = labels[labels == guesses], guesses, labels
        return cls(classes, *(np.bincount(each, minlength=len(classes)) for each in numbers))

    @property
    def per_class(self) -> dict[str, dict[str, Any]]:
        """Without the classes that are neither a label nor predicted."""
        pairs = zip(self._classes, self._counts.T.tolist(), strict=True)
        return {name: _scores(*each) | {"support": each[2]} for name, each in pairs if any(each)}

    @property
    def macro_f1(self) -> float:
        return float(np.mean([each["f1"] for each in self.per_class.values()] or [0.0]))

    @property
    def micro(self) -> dict[str, float]:
        return _scores(*self._counts.sum(1).tolist())


def _scores(right: int, predicted: int, support: int) -> dict[str, float]:
    return {
        "precision": right / max(predicted, 1),
        "recall": right / max(support, 1),
        "f1": 2 * right / max(predicted + support, 1),
    }


def classifier_evaluation(
    guesses: Guesses, classes: Sequence[str], show: Callable[[int], str] | None, **more: float
) -> Evaluation:
    """`show` gives an example's HTML by its number. Without it the report gets no sections."""
    tally = Tally.of(classes, guesses.labels, guesses.guesses)
    metrics, sections = {**guesses.metrics(), "f1": tally.macro_f1, **more}, {}
    if show:
        from zoo.report.classifier import classifier_sections  # Pillow is slow to import.

        sections = classifier_sections(guesses, classes, show)
    details = {"per_class": tally.per_class}
    return Evaluation(metrics, len(guesses.labels), sections, details=details)


def regression_scores(labels: NDArray[Any], guesses: NDArray[Any]) -> dict[str, float]:
    """Of [row, output]. A correlation is the outputs' mean, and needs both sides to vary."""
    labels, guesses = labels.astype(np.float64), guesses.astype(np.float64)
    errors = guesses - labels
    scores = {"mse": float(np.mean(errors**2)), "mae": float(np.mean(np.abs(errors)))}
    if np.ptp(labels, axis=0).all():
        pairs = list(zip(labels.T, guesses.T, strict=True))
        scores["pearson"] = float(np.mean([_correlation(*pair) for pair in pairs]))
        scores["spearman"] = float(np.mean([_correlation(*map(_ranks, pair)) for pair in pairs]))
    return scores


def _correlation(labels: NDArray[Any], guesses: NDArray[Any]) -> float:
    """0 for a model that always says the same."""
    return float(np.corrcoef(labels, guesses)[0, 1]) if np.ptp(guesses) else 0.0


def _ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[places])


def are_entities(tags: Iterable[str]) -> bool:
    return all(map(_ENTITY_TAG.fullmatch, tags))


def entities(tags: Sequence[str]) -> set[Entity]:
    """As CoNLL's script reads tags: an I- that continues nothing begins an entity."""
    found, start = set(), 0
    for number, (tag, following) in enumerate(zip(tags, [*tags[1:], "O"], strict=True)):
        if tag[0] in "BI" and following[0] in "IEL" and tag[2:] == following[2:]:
            continue
        if tag != "O":
            found.add((tag[2:], start, number + 1))
        start = number + 1
    return found
