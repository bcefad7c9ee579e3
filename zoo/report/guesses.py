"""What is kept of a classifier's answers: a few numbers an example, whatever the classes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Guesses:
    labels: NDArray[np.int64]
    guesses: NDArray[np.int64]
    confidences: NDArray[np.float64]  # The guess's probability.
    losses: NDArray[np.float64]
    ranks: NDArray[np.int64]  # How many classes were likelier than the label.

    @classmethod
    def of(cls, labels: NDArray[np.int64], batches: Iterable[NDArray[Any]]) -> "Guesses":
        """From the log probabilities [example, class] of each batch in turn."""
        parts, done = [], 0
        for scores in batches:
            own = np.take_along_axis(scores, labels[done : done + len(scores), None], 1)
            parts.append(
                (scores.argmax(1), np.exp(scores.max(1)), -own[:, 0], (scores > own).sum(1))
            )
            done += len(scores)
        return cls(labels, *map(np.concatenate, zip(*parts, strict=True)))

    def metrics(self) -> dict[str, float]:
        return {
            "val_loss": float(self.losses.mean(dtype=np.float64)),
            "accuracy": float(np.mean(self.guesses == self.labels)),
        }
