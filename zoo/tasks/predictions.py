"""What a task's `predict` gives for an input, and how each kind is shown."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from zoo.base.errors import ZooError

Fields = dict[str, Any]


class Result(ABC):
    """`top` is how many of the likeliest classes are wanted."""

    @abstractmethod
    def fields(self, top: int) -> Fields:
        """For JSON."""

    @abstractmethod
    def cells(self, top: int) -> Fields:
        """For a table's row."""

    @abstractmethod
    def line(self, top: int) -> str:
        """For people."""


Prediction = Mapping[str, float] | Result | ZooError  # A mapping is a Ranking's probabilities.


@dataclass(frozen=True)
class Ranking(Result):
    probabilities: Mapping[str, float]

    def __post_init__(self) -> None:
        """A user's task may give NumPy's numbers, or tensors."""
        plain = {str(name): float(each) for name, each in self.probabilities.items()}
        object.__setattr__(self, "probabilities", plain)

    def likeliest(self, count: int) -> list[tuple[str, float]]:
        return sorted(self.probabilities.items(), key=lambda item: -item[1])[:count]

    def fields(self, top: int) -> Fields:
        return {"top": [{"class": name, "probability": p} for name, p in self.likeliest(top)]}

    def cells(self, top: int) -> Fields:
        return {
            column + (f"_{place}" if place > 1 else ""): value
            for place, pair in enumerate(self.likeliest(top), 1)
            for column, value in zip(("prediction", "probability"), pair, strict=True)
        }

    def line(self, top: int) -> str:
        return ", ".join(f"{name} {p:.1%}" for name, p in self.likeliest(top))


class Labels(Ranking):
    """Each class is there or not, whatever the others are."""

    @property
    def present(self) -> list[str]:
        return [name for name, p in self.likeliest(len(self.probabilities)) if p > 0.5]

    def fields(self, top: int) -> Fields:
        return {"labels": self.present} | super().fields(max(top, len(self.present)))

    def cells(self, top: int) -> Fields:
        each = {f"probability_{name}": p for name, p in self.probabilities.items()}
        return {"prediction": self.present} | each

    def line(self, top: int) -> str:
        return super().line(len(self.present)) or f"no label (likeliest: {super().line(top)})"


@dataclass(frozen=True)
class Scores(Result):
    values: Mapping[str, float]  # by the outputs' names

    def fields(self, top: int) -> Fields:
        first, *others = self.values.values()
        return {"scores": dict(self.values)} if others else {"score": first}

    def cells(self, top: int) -> Fields:
        first, *others = self.values.values()
        named = {f"prediction_{name}": value for name, value in self.values.items()}
        return named if others else {"prediction": first}

    def line(self, top: int) -> str:
        named = len(self.values) > 1
        return ", ".join(f"{name} " * named + f"{x:.5g}" for name, x in self.values.items())


@dataclass(frozen=True)
class Stretch:
    """Of the input's characters."""

    text: str
    label: str
    probability: float
    start: int
    end: int

    def fields(self) -> Fields:
        return {"class" if key == "label" else key: value for key, value in asdict(self).items()}


@dataclass(frozen=True)
class Tags(Result):
    words: Sequence[Stretch]
    entities: Sequence[Stretch] | None  # if the tags mark them, as B-PER and I-PER do

    def fields(self, top: int) -> Fields:
        parts = {"entities": self.entities, "words": self.words}
        return {key: [x.fields() for x in part] for key, part in parts.items() if part is not None}

    def cells(self, top: int) -> Fields:
        words = {"words": [x.text for x in self.words], "prediction": [x.label for x in self.words]}
        return words if self.entities is None else {"entities": self._listed()} | words

    def line(self, top: int) -> str:
        return self._listed() or "no entities"

    def _listed(self) -> str:
        found = self.words if self.entities is None else self.entities
        return ", ".join(f"{each.text} [{each.label}]" for each in found)
