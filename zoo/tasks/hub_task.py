"""What the tasks share that train a family's model on the user's files."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

import engine
from engine import Tensor, nn
from zoo.base.errors import NotFiniteError, ZooError
from zoo.devices.hardware import precision
from zoo.tasks.task import Batch, Task


class HubTask(Task):
    @property
    def is_pure(self) -> bool:
        """Unless a subclass of the user's has a loss of its own."""
        return type(self).loss.__module__.startswith("zoo.")

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """What `_infer` gives, for a task that uses it. Runs inside `engine.jit`."""
        raise NotImplementedError

    @cached_property
    def _jitted(self) -> Callable[[nn.Module, Batch], Tensor]:
        return engine.jit(self._without_gradients, pure=True)

    def _infer(
        self, model: nn.Module, arrays: Mapping[str, NDArray[Any]], size: int = 0
    ) -> NDArray[np.float32]:
        """With the batch's `size`, the arrays hold only this process's rows of it."""
        outputs = self._jitted(model, self.placement.batch(arrays, size)).numpy()
        if not np.isfinite(outputs).all():
            dtype = self.config.train.dtype
            raise NotFiniteError(f"the model gives NaN or infinite outputs in {dtype}.")
        return np.asarray(outputs)

    def _without_gradients(self, model: nn.Module, batch: Batch) -> Tensor:
        with engine.no_grad(), precision(self.config.train.device, self.config.train.dtype):
            return self._outputs(model, batch).float()

    def _data_path(self) -> str:
        if not self.config.data.path:
            raise ZooError(f"pass --data with {self.config.data.WANTED}.")
        return self.config.data.source
