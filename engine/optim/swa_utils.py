"""Averages of a model's weights over training: plain ones (SWA) and exponential ones (EMA)."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from engine.autograd import no_grad
from engine.frontend.attributes import DeviceLike
from engine.frontend.ops.creation import tensor
from engine.frontend.tensor import Tensor
from engine.nn.layers.norms import _BatchNorm
from engine.nn.module import Module
from engine.optim.lr_scheduler import LRScheduler
from engine.optim.optimizer import Optimizer

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

# Each takes the average, the model's value and the number of values averaged so far.
Average = Callable[[Tensor, Tensor, Tensor], Tensor]
AverageAll = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], None]


def get_swa_avg_fn() -> Average:
    return lambda average, value, count: average + (value - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be from 0 to 1, not {decay}")
    return lambda average, value, count: average + (value - average) * (1 - decay)


def _for_all(rule: Average) -> AverageAll:
    def update(averages: Sequence[Tensor], values: Sequence[Tensor], count: Tensor) -> None:
        with no_grad():
            for average, value in zip(averages, values, strict=True):
                average.copy_(rule(average, value, count))

    return update


def get_swa_multi_avg_fn() -> AverageAll:
    return _for_all(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> AverageAll:
    return _for_all(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of a model. `update_parameters` reads no value, so it also works inside `jit`."""

    def __init__(
        self,
        model: Module,
        device: DeviceLike = None,
        avg_fn: Average | None = None,
        multi_avg_fn: AverageAll | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn and multi_avg_fn:
            raise ValueError("give avg_fn or multi_avg_fn, not both")
        self.module = copy.deepcopy(model).to(device)
        first = next(self.module.parameters(), None)
        self.register_buffer(
            "n_averaged", tensor(0, device=device if first is None else first.device)
        )
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def _averaged(self, model: Module) -> list[Tensor]:
        return [*model.parameters(), *(model.buffers() if self.use_buffers else ())]

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        own, count = self._averaged(self.module), self.n_averaged
        values = [x.to(y.device) for x, y in zip(self._averaged(model), own, strict=True)]
        averages = [x.clone() for x in own]
        (self.multi_avg_fn or _for_all(self.avg_fn or get_swa_avg_fn()))(averages, values, count)
        for target, average, value in zip(own, averages, values, strict=True):
            target.copy_(average.where(count > 0, value))
        if not self.use_buffers:
            for target, value in zip(self.module.buffers(), model.buffers(), strict=True):
                target.copy_(value)
        count.add_(1)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike = None) -> None:
    """Give the batch norms the statistics of one pass over the data."""
    momenta = {x: x.momentum for x in model.modules() if isinstance(x, _BatchNorm)}
    was_training = model.training
    try:
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None
        model.train()
        for batch in loader if momenta else ():
            input = batch[0] if isinstance(batch, list | tuple) else batch
            model(input if device is None else input.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Anneals from the present rate to `swa_lr`, and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        if anneal_strategy not in ("cos", "linear") or anneal_epochs < 0:
            raise ValueError('anneal_strategy must be "cos" or "linear", over 0 or more epochs')
        groups = optimizer.param_groups
        rates = swa_lr if isinstance(swa_lr, Sequence) else [swa_lr] * len(groups)
        for group, rate in zip(groups, rates, strict=True):
            group["swa_lr"] = rate
        self.anneal_epochs, self.anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _left(self, epoch: int) -> float:
        """The share of the way that is still to go."""
        done = min(max(epoch / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return (1 + math.cos(math.pi * done)) / 2 if self.anneal_strategy == "cos" else 1 - done

    def get_lr(self) -> list[float]:
        before = self._left(self.last_epoch - 1)
        kept = self._left(self.last_epoch) / before if before else 0
        return [x["swa_lr"] + (x["lr"] - x["swa_lr"]) * kept for x in self.optimizer.param_groups]
