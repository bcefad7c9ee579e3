"""Makes the mistakes on some classes count for more."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from zoo.base.errors import ZooError, suggest
from zoo.config.sections import Amount, LossConfig, SmoothedLoss


@dataclass(frozen=True)
class WeightedLoss(LossConfig):
    #: A weight for each class, in order or by name.
    class_weights: Literal["none", "balanced"] | tuple[Amount, ...] | dict[str, Amount] = "none"

    def weights(self, classes: Sequence[str], balanced: NDArray[Any]) -> NDArray[np.float32] | None:
        """One for each class, or None if they all count alike."""
        given: Any = self.class_weights
        if isinstance(given, str):
            return balanced.astype(np.float32) if given == "balanced" else None
        if isinstance(given, dict):
            if unknown := [name for name in given if name not in classes]:
                offer = suggest(unknown[0], classes)
                raise ZooError(f"loss.class_weights has {unknown[0]!r}, which is no class. {offer}")
            given = [given.get(name, 1.0) for name in classes]
        if len(given) != len(classes) or not any(given):
            raise ZooError(
                f"--class-weights needs a number for each of {reprlib.repr(list(classes))}, in "
                "that order, and one above 0. Or pass --class-weights balanced."
            )
        return np.array(given, np.float32)


@dataclass(frozen=True)
class ClassLoss(WeightedLoss, SmoothedLoss):
    pass


def balanced(counts: NDArray[Any]) -> NDArray[Any]:
    """As scikit-learn's: each class that has examples gets an equal share of the loss."""
    return np.asarray(counts.sum() / (np.count_nonzero(counts) * counts).clip(min=1))


def described(classes: Sequence[str], weights: NDArray[Any] | None) -> dict[str, Any]:
    """For a run's first lines."""
    if weights is None:
        return {}
    return {"class_weights": dict(zip(classes, weights.tolist(), strict=True))}
