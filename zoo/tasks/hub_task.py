"""What the tasks of ResNet, BERT and U-Net share: a model that is fitted to the data, described
beside its weights, and run without gradients."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import engine
from engine import Tensor, nn
from zoo.config.schema import Config
from zoo.data.workers import Workers, shared_workers
from zoo.devices.hardware import precision
from zoo.devices.placement import Placement
from zoo.errors import NotFiniteError, ZooError
from zoo.tasks.blueprint import Blueprint
from zoo.tasks.task import Batch

Item = TypeVar("Item")


class HubTask:
    """A subclass defines `_fit` and `_outputs`, and the rest of `Task`."""

    def __init__(self, config: Config, home: Path | None, placement: Placement) -> None:
        self._config, self._blueprint = config, Blueprint(config, home, self._fit)
        self._placement = placement
        self._jitted = engine.jit(self._without_gradients)

    def _fit(self, architecture: Any) -> Any:
        """A new run's settings, from those of the recipe or of the model that it starts from."""
        raise NotImplementedError

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """What scoring and predicting need from the device. Runs inside `engine.jit`."""
        raise NotImplementedError

    def build_model(self) -> nn.Module:
        return self._blueprint.build()

    def initialize(self, model: nn.Module) -> None:
        pass

    def describe(self, folder: Path) -> None:
        self._blueprint.describe(folder)

    def _infer(
        self, model: nn.Module, arrays: Mapping[str, NDArray[Any]], size: int = 0
    ) -> NDArray[np.float32]:
        """With the batch's `size`, the arrays hold only this process's rows of it."""
        outputs = self._jitted(model, self._placement.batch(arrays, size)).numpy()
        if not np.isfinite(outputs).all():
            dtype = self._config.train.dtype
            raise NotFiniteError(f"the model gives NaN or infinite outputs in {dtype}.")
        return np.asarray(outputs)

    def _without_gradients(self, model: nn.Module, batch: Batch) -> Tensor:
        with engine.no_grad(), precision(self._config.train.device, self._config.train.dtype):
            return self._outputs(model, batch).float()

    @property
    def _workers(self) -> Workers:
        return shared_workers(self._config.data.workers, self._placement.core_sharers)

    def _refuse_smoothing(self) -> None:
        if self._config.loss.label_smoothing:
            raise ZooError(
                f"loss.label_smoothing is not for {self._config.data.name}. Leave it out."
            )

    def _data_path(self) -> str:
        if not self._config.data.path:
            raise ZooError(f"pass --data with {self._config.data.kind.wanted}.")
        return self._config.data.path


def scoring(items: Iterable[Item], count: int | None = None) -> Iterator[Item]:
    """With a progress bar, if it takes long."""
    pause = 0.1 if sys.stderr.isatty() else 30.0
    return iter(tqdm(items, "scoring", count, leave=False, delay=5, mininterval=pause))
