"""A task: the model, data, loss and scores of one kind of training. See docs/own-models.md."""

import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from tqdm import tqdm

import engine
from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.config.code import not_named
from zoo.config.schema import Config, TaskForm
from zoo.data.layout import some
from zoo.data.order import filled
from zoo.devices.hardware import precision
from zoo.devices.placement import Placement
from zoo.tasks import examples
from zoo.tasks.examples import Examples
from zoo.tasks.losses import Loss, summed
from zoo.tasks.model_builder import ModelBuilder
from zoo.tasks.predictions import Prediction
from zoo.tokenizer import Tokenizer

Batch = dict[str, Tensor]  # Each has a row for each example.
Item = TypeVar("Item")

_ATTACHED = ("config", "settings", "home", "placement", "frozen", "progress")
_TRAINERS_LOGS = ("step", "epoch", "loss", "train_loss", "val_loss", "lr", "grad_norm")


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    examples: int
    sections: dict[str, str] = field(default_factory=dict)  # For the report: HTML by heading.
    sample: str = ""  # Of what the model writes.
    details: dict[str, Any] = field(default_factory=dict)  # For the results, and not the curves.


@dataclass(frozen=True)
class Progress:
    step: int = 0  # Those taken.
    steps: int = 1  # Of the whole run.
    epoch: float = 0.0


@dataclass(frozen=True)
class NamedModel:
    """For the trainer to load, as `zoo.load` does."""

    name: str
    dtype: str


@dataclass(frozen=True)
class Query:
    """What `zoo predict` was given."""

    inputs: Sequence[str]
    seconds: Sequence[str] = ()  # For each input: its passage, or the second text of its pair.
    out: Path | None = None  # The folder for predictions that are files.
    words: Sequence[Sequence[str]] = ()  # For each input: its words, if they came as a list.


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


class Task(TaskForm):
    """A subclass needs `build_model`, `train_data` and `loss`. All else has a default.

    It may declare:

    - `Settings`, a dataclass of the keys in its recipe's [task], and `Recipe`, for other sections;
    - `kinds`, of the published models that it takes, which then need no `build_model`;
    - `models`, the other classes that a recipe's model.name may name.
    """

    monitor: ClassVar[str] = "val_loss"  # The score by which weights are the best.
    headline: ClassVar[str] = ""  # A further result that is also given as it was before training.
    is_pretrained: ClassVar[bool] = False  # Whether `build_model` gives weights worth scoring.
    may_join_batches: ClassVar[bool] = False  # Whether accumulated ones may be taken as one.

    def attach(self, config: Config, home: Path | None, placement: Placement) -> Self:
        """Called before all else. `home` is the folder of a run that has begun, or of a model."""
        if "_host_logs" not in vars(self) and (own := [n for n in _ATTACHED if n in vars(self)]):
            raise ZooError(f"the trainer sets a task's `{own[0]}`. Give yours another name.")
        self.config, self.home, self.placement = config, home, placement
        self.settings = self.Settings(**config.task.arguments)
        self.frozen: dict[str, nn.Module] = {}
        self.progress = Progress()  # Not for `loss`, whose plan would keep its first value.
        self._host_logs: dict[str, list[float]] = {}
        self._host_counts = Counter[str]()
        self._loss_logs: dict[str, Tensor] | None = None
        return self

    @classmethod
    def settle(cls, config: Any) -> Config:
        """A new run's config, with what follows from the data written out."""
        return config

    # The model

    def build_model(self) -> nn.Module:
        """With new weights. By default, what the recipe's [model] or --from names."""
        model = self.config.model
        if self.kinds:
            return self._builder.build()
        if not model.name:
            raise self._lacks("build_model", "or name a class in the recipe's [model]")
        if model.definition is None:
            raise not_named(model.name)
        return model.definition(**model.arguments)

    def fit_architecture(self, architecture: Any) -> Any:
        """For a task with `kinds`: the settings of a new run's model, such as its head."""
        return architecture

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """That of the model, for a task whose `kinds` read text."""
        return self._builder.tokenizer

    def frozen_models(self) -> Mapping[str, nn.Module | NamedModel]:
        """Such as a teacher. They are placed on the devices, as `self.frozen`, and not saved."""
        return {}

    def initialize(self, model: nn.Module) -> None:
        """Whatever a new model takes from the data. Not called when a run is resumed."""

    def begin(self, model: nn.Module) -> None:
        """Called once the weights are in place, new or resumed."""

    def state(self) -> dict[str, Tensor]:
        """Other tensors that steps change in place. Checkpoints hold them."""
        return {}

    def describe(self, folder: Path) -> None:
        """Writes what the model needs beside its weights and the config, such as a tokenizer."""
        if self.kinds:
            self._builder.describe(folder)

    # The data

    def train_data(self) -> Sequence[Any]:
        """Anything with a length and an index, whose examples `collate` takes."""
        raise self._lacks("train_data", "which gives the examples")

    def validation_data(self) -> Sequence[Any] | None:
        return None

    def collate(self, rows: list[Any]) -> Any:
        """Stacks arrays, tensors and numbers, in any tuples and dicts. Floats become float32."""
        return examples.collate(rows)

    def dataset_info(self, download: bool) -> DatasetInfo:
        """Checks and counts the data. Without `download`, takes missing data at its word."""
        train, validation = self._train_examples, self._validation_examples
        if not len(train):
            raise ZooError(f"{type(self).__name__}.train_data gave no examples.")
        is_unused = not len(validation) and type(self).evaluate is Task.evaluate
        if is_unused and self.config.data.validation_path:
            raise ZooError(
                f"{type(self).__name__} does not use --validation. Have its method validation_data "
                "give the examples in self.config.data.validation_paths."
            )
        return DatasetInfo(
            self.config.data.source or f"{type(self).__name__}'s own",
            len(train),
            len(validation),
            filled(len(train), self.config.train.examples_per_step),
            train.digest(),
            validation_digest=validation.digest(),
        )

    def batch(self, epoch: int, index: int) -> Any:
        """The argument for `loss`. It may depend only on the config, the position and weights."""
        train = self.config.train
        chosen = self._train_examples.chosen(train, epoch, index)
        return self._train_examples.batch(chosen, (train.seed, epoch, index))

    def example_batch(self) -> Any:
        """The batch that a dry run plans its step for. With None, it plans for the model alone."""
        return None if self.config.data.is_missing else self.batch(0, 0)

    def name_batch(self, epoch: int, index: int) -> str:
        """For the message of a run that diverges."""
        name = f"batch {index + 1:,} of epoch {epoch + 1:,}"
        if type(self).batch is not Task.batch:
            return name
        chosen = self._train_examples.chosen(self.config.train, epoch, index)
        return f"{name} (the examples at {some(sorted(chosen), 32)})"

    # The loss and the scores

    def loss(self, model: nn.Module, batch: Any) -> Tensor | tuple[Tensor, Tensor | int]:
        """The batch's mean loss, or each item's, or their sum and their number.

        It runs inside `engine.jit`, in the run's precision.
        """
        raise self._lacks("loss", "which takes the model and a batch")

    def log(self, **values: Tensor | float) -> None:
        """Adds to the step's record. In `loss`, each is a tensor, whose mean is logged."""
        for name, value in values.items():
            if name in _TRAINERS_LOGS:
                raise ZooError(f"the trainer logs {name} itself. Give that value another name.")
            if self._loss_logs is None:
                self._host_logs.setdefault(name, []).append(float(value))
            elif isinstance(value, Tensor):
                self._loss_logs[name] = value
            else:
                raise ZooError(f"in `loss`, log only tensors, and {name} is {value!r}.")

    def log_totals(self, **counts: int) -> None:
        """Adds to the run's totals, which each record has, if a step's batch is being made."""
        self._host_counts.update(counts)

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        """Scores a model in eval mode. Only the final evaluation need be thorough.

        By default, the means of the loss and of what it logs, with `val_` before their names.
        """
        validation, sums, count = self._validation_examples, dict[str, float](), 0.0
        size = self.config.eval.batch_size
        for start in scoring(range(0, len(validation), size)):
            batch = validation.batch(validation.indices[start : start + size], (0, start))
            total, items, logs = self._scoring_loss(model, batch)
            count += float(items)
            for name, value in {"loss": total, **logs}.items():
                sums[name] = sums.get(name, 0.0) + value.item()
        metrics = {f"val_{name}": total / (count or 1) for name, total in sums.items()}
        return Evaluation(metrics, len(validation))

    def predict(self, model: nn.Module, query: Query) -> Sequence[Prediction]:
        """One for each input. An input that cannot be read does not stop the others."""
        raise self._lacks("predict", "or load the model with zoo.load")

    @property
    def is_pure(self) -> bool:
        """The promise of `engine.jit(pure=True)`, for `loss`."""
        return False

    # For the trainer

    def summed_loss(self, model: nn.Module, batch: Any) -> Loss:
        self._loss_logs = logs = dict[str, Tensor]()
        try:
            return summed(self.loss(model, batch), batch, logs)
        finally:
            self._loss_logs = None

    def take_logs(self) -> dict[str, float]:
        """The mean of each value that has been logged outside `loss` since the last call."""
        means = {name: statistics.fmean(values) for name, values in self._host_logs.items()}
        self._host_logs.clear()
        return means

    def take_counts(self) -> Counter[str]:
        """What `log_totals` has been given since the last call."""
        counts, self._host_counts = self._host_counts, Counter()
        return counts

    @cached_property
    def _builder(self) -> ModelBuilder:
        return ModelBuilder(self.config, self.home, self.fit_architecture)

    @cached_property
    def _both_sides(self) -> tuple[Examples, Examples]:
        """Always read together and in this order, so that a random split comes out the same."""
        data, manner = self.config.data, (self.collate, self.placement)
        with examples.seeded([0]):
            train = Examples(self.train_data(), data.train_limit, *manner)
            return train, Examples(self.validation_data(), data.test_limit, *manner)

    @property
    def _train_examples(self) -> Examples:
        return self._both_sides[0]

    @property
    def _validation_examples(self) -> Examples:
        return self._both_sides[1]

    @cached_property
    def _scoring_loss(self) -> Callable[[nn.Module, Any], Loss]:
        def without_gradients(model: nn.Module, batch: Any) -> Loss:
            with engine.no_grad(), precision(self.config.train.device, self.config.train.dtype):
                return self.summed_loss(model, batch)

        return engine.jit(without_gradients, pure=self.is_pure, dynamic=False)

    def _lacks(self, method: str, more: str) -> ZooError:
        return ZooError(f"{type(self).__name__} has no method {method}. Add one, {more}.")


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
