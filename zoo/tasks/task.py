"""What the trainer and the commands need from a task."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from tqdm import tqdm

from engine import Tensor, nn
from zoo.config.schema import Config
from zoo.devices.placement import Placement
from zoo.errors import ZooError

Batch = dict[str, Tensor]  # Each has a row for each example.
Prediction = dict[str, float] | ZooError  # The probability of each class, or why there are none.
Item = TypeVar("Item")


class Loss(NamedTuple):
    """Sums, and not means, so that an item counts alike in any batch and on any device."""

    total: Tensor
    items: Tensor | int  # What the sums are over: rows, or tokens.
    logs: Mapping[str, Tensor] = {}  # Each is logged as its sum over the step's items.


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    examples: int
    sections: dict[str, str] = field(default_factory=dict)  # For the report: HTML by heading.
    sample: str = ""  # Of what the model writes.
    details: dict[str, Any] = field(default_factory=dict)  # For the results, and not the curves.


@dataclass(frozen=True)
class Query:
    """What `zoo predict` was given."""

    inputs: Sequence[str]
    seconds: Sequence[str] = ()  # For each input: its passage, or the second text of its pair.
    out: Path | None = None  # The folder for predictions that are files.


@dataclass(frozen=True)
class DatasetInfo:
    """The data that a run would use."""

    source: str
    train_examples: int
    test_examples: int
    epoch_size: int = 0  # The rows of an epoch's batches, if they are not the examples themselves.
    digest: str = ""  # If given, a run can be resumed only on data that has the same one.
    details: dict[str, Any] = field(default_factory=dict)  # For the run's first lines.
    former_digest: str | None = None  # What checkpoints of format 1 hold, if that is another.
    # When the data last changed, for a task whose digest in zoo 0.1.0 can no longer be made.
    last_changed: float | None = None
    validation_digest: str = ""  # Like `digest`, unless data.validation_path names other data.
    example_tokens: int = 0  # If all examples have as many, for the speed.


class Task(ABC):
    """It reads its data only when it first needs it."""

    monitor: ClassVar[str] = "val_loss"
    is_pretrained: ClassVar[bool] = False

    def __init__(self, config: Config, home: Path | None, placement: Placement) -> None:
        """`home` is the folder of a run that has begun, or of a published model."""
        self._config, self._home, self._placement = config, home, placement
        self.frozen: dict[str, nn.Module] = {}

    def frozen_models(self) -> dict[str, nn.Module]:
        return {}

    def begin(self, model: nn.Module) -> None:  # noqa: B027
        """Once the weights are in place."""

    def state(self) -> dict[str, Tensor]:
        return {}

    def take_logs(self) -> dict[str, float]:
        return {}

    def name_batch(self, epoch: int, index: int) -> str:
        return f"batch {index + 1:,} of epoch {epoch + 1:,}"

    @abstractmethod
    def dataset_info(self, download: bool) -> DatasetInfo:
        """Checks and counts the data. Without `download`, takes missing data at its word."""

    @abstractmethod
    def build_model(self) -> nn.Module: ...

    def initialize(self, model: nn.Module) -> None:  # noqa: B027 (most models take nothing)
        """Whatever a new model takes from the data. Not called when a run is resumed."""

    def describe(self, folder: Path) -> None:  # noqa: B027 (some need nothing)
        """Writes what the model needs beside its weights and the config, such as a tokenizer."""

    @abstractmethod
    def batch(self, epoch: int, index: int) -> Any:
        """The argument for `loss`. It must depend only on the config, `epoch` and `index`."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor | int]:
        """The loss summed over the batch's items, and their number. Runs inside `engine.jit`."""

    @abstractmethod
    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        """Scores a model in eval mode. Only the final evaluation need be thorough."""

    @abstractmethod
    def predict(self, model: nn.Module, query: Query) -> Sequence[Prediction]:
        """One for each input. An input that cannot be read does not stop the others."""


def summed_loss(loss: Any, batch: Any) -> Loss:
    total, items, logs = Loss(*loss)
    return Loss(total, items, {name: each.detach().float() for name, each in logs.items()})


def around_faults(
    inputs: Sequence[str],
    fault_of: Callable[[str], ZooError | None],
    predict: Callable[[list[str]], Iterable[Prediction]],
) -> list[Prediction]:
    """Predicts for the sound inputs together, and gives each of the others its fault."""
    faults = list(map(fault_of, inputs))
    sound = [given for given, fault in zip(inputs, faults, strict=True) if not fault]
    predictions = iter(predict(sound) if sound else ())
    return [fault or next(predictions) for fault in faults]


def scoring(items: Iterable[Item], count: int | None = None) -> Iterator[Item]:
    """With a progress bar, if it takes long."""
    pause = 0.1 if sys.stderr.isatty() else 30.0
    return iter(tqdm(items, "scoring", count, leave=False, delay=5, mininterval=pause))
