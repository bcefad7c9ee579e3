"""What the tasks share whose model has a config.json: one that is fitted to the user's data,
described beside its weights, and run without gradients."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import engine
from engine import Tensor, nn
from zoo.data.workers import Workers, shared_workers
from zoo.devices.hardware import precision
from zoo.errors import NotFiniteError, ZooError
from zoo.tasks.model_builder import ModelBuilder
from zoo.tasks.task import Batch, Task


class HubTask(Task):
    def build_model(self) -> nn.Module:
        return self._builder.build()

    def describe(self, folder: Path) -> None:
        self._builder.describe(folder)

    def _fit(self, architecture: Any) -> Any:
        """A new run's settings, from those of the recipe or of the model that it starts from."""
        return architecture

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """What `_infer` gives, for a task that uses it. Runs inside `engine.jit`."""
        raise NotImplementedError

    @cached_property
    def _builder(self) -> ModelBuilder:
        return ModelBuilder(self._config, self._home, self._fit)

    @cached_property
    def _jitted(self) -> Callable[[nn.Module, Batch], Tensor]:
        return engine.jit(self._without_gradients, pure=True)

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
        return self._config.data.source
