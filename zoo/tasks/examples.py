"""Makes batches of a task's examples, so that each depends only on the seed and its position."""

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import engine
from engine import Tensor
from engine.utils.data import default_collate
from zoo.base.errors import ZooError
from zoo.config.sections import TrainConfig
from zoo.data.order import Indices, epoch_order, sample
from zoo.devices.placement import Placement
from zoo.tasks.losses import tensors_in

DIGESTED_EXAMPLES = 64  # Reading all could take as long as an epoch.


class Examples:
    def __init__(
        self,
        rows: Sequence[Any] | None,
        limit: int,
        join: Callable[[list[Any]], Any],
        placement: Placement,
    ) -> None:
        self._rows = () if rows is None else rows
        if not (hasattr(self._rows, "__len__") and hasattr(self._rows, "__getitem__")):
            raise ZooError(
                f"a task's data must be examples that have a length and an index, such as a "
                f"list, not a {type(rows).__name__}. A run could not resume in the middle of that."
            )
        self.indices = sample(len(self._rows), limit)
        self._join, self._placement = join, placement
        self._order: tuple[int, Indices] | None = None  # An epoch, and its batches' examples.

    def __len__(self) -> int:
        return len(self.indices)

    def chosen(self, train: TrainConfig, epoch: int, index: int) -> Indices:
        if self._order is None or self._order[0] != epoch:
            order = epoch_order(len(self), train.examples_per_step, train.seed, epoch)
            self._order = epoch, self.indices[order].reshape(-1, train.batch_size)
        chosen: Indices = self._order[1][index]
        return chosen

    def batch(self, indices: Indices, seed: Sequence[int]) -> Any:
        def place(tensor: Tensor) -> Tensor:
            if tensor.ndim == 0 and self._placement.count > 1:  # It has no rows to share out.
                return tensor.shard(self._placement.device).realize()
            return self._placement.split(tensor).realize()

        return _mapped(self._read(indices, seed), place)

    def digest(self) -> str:
        """Of their number, and of some from all over."""
        total = hashlib.sha256(str(len(self)).encode())
        if len(self):
            spread = self.indices[:: -(-len(self) // DIGESTED_EXAMPLES)]
            for tensor in tensors_in(_mapped(self._read(spread, [0]), lambda each: each)):
                wide = tensor.float() if tensor.dtype.is_floating_point else tensor
                total.update(wide.detach().cpu().numpy().tobytes())
        return total.hexdigest()

    def _read(self, indices: Indices, seed: Sequence[int]) -> Any:
        with seeded(seed):
            return self._join([self._rows[index] for index in indices.tolist()])


def collate(rows: list[Any]) -> Any:
    def narrow(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype == engine.float64 else tensor

    try:
        return _mapped(default_collate(rows), narrow)
    except (TypeError, engine.ShapeError) as error:
        cause = str(error).partition(";")[0]
        raise ZooError(
            f"{cause}. Give the task a `collate` method that makes the batch."
        ) from error


def _mapped(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(batch, np.ndarray):
        batch = engine.tensor(batch, device="cpu")
        batch = batch.float() if batch.dtype == engine.float64 else batch
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, str | bytes):
        raise ZooError(
            f"a batch holds the text {batch[:40]!r}, and a step takes only tensors and numbers. "
            "Turn it into tokens or leave it out, in the data or in the task's `collate` method."
        )
    if isinstance(batch, Mapping):
        return {name: _mapped(each, change) for name, each in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))(_mapped(each, change) for each in batch)
    return batch


@contextmanager
def seeded(seed: Sequence[int]) -> Iterator[None]:
    """Inside, Python's, NumPy's and the engine's own generators draw by `seed` alone."""
    states = random.getstate(), np.random.get_state(), engine.get_rng_state()
    number = int(np.random.SeedSequence(seed).generate_state(1)[0])
    for set_seed in (random.seed, np.random.seed, engine.manual_seed):
        set_seed(number)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        engine.set_rng_state(states[2])
