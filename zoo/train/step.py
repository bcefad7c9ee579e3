"""One training step as jitted plans: forward, backward, loss scaling, clipping and the update."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import engine
from engine import Tensor, nn
from zoo.config.schema import TrainConfig
from zoo.devices.hardware import precision
from zoo.errors import ZooError
from zoo.optim import Optimizer
from zoo.train.recompute import recomputing_blocks

MAX_LOSS_SCALE = 2.0**24
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

Loss = Callable[[nn.Module, Any], tuple[Tensor, Tensor | int]]


class TrainStep:
    """Calling it with a step's batches updates the model, and returns the mean loss of an item.

    Losses and gradients are summed over all items of all batches and divided once, so an item
    counts the same in whichever batch it falls. If a batch cannot be read, the model is left as
    it was before the step.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        optimizers: Sequence[Optimizer],
        train: TrainConfig,
        reduction: str = "mean",
    ) -> None:
        self._model, self._loss, self._optimizers = model, loss, optimizers
        self._train, self._reduction = train, reduction
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        device = str(self._parameters[0].device)
        is_scaled = train.dtype == "fp16"  # Its small gradients would round to zero.
        self.scaler = engine.amp.GradScaler(device, max_scale=MAX_LOSS_SCALE) if is_scaled else None
        self._whole = engine.jit(lambda batch: self._apply(self._differentiate(batch)), pure=True)
        self._add = engine.jit(self._add_to_sums, pure=True)
        self._finish = engine.jit(self._apply_sums, pure=True)
        # With the random state, these are all that a step changes before its last batch is read.
        self._statistics = [
            buffer for name, buffer in model.named_buffers() if name.endswith(_STATISTICS)
        ]
        self._copy_statistics = engine.jit(
            lambda: [each.clone() for each in self._statistics], pure=True
        )
        # The loss, the number of items and the gradients, over the batches of a step so far.
        self._sums: list[Tensor] = []
        if train.accumulate > 1:
            self._sums = [engine.zeros((), device=device) for _ in range(2)]
            self._sums += [engine.zeros_like(p, dtype=engine.float32) for p in self._parameters]

    def __call__(self, batches: Iterable[Any]) -> Tensor:
        if not self._sums:
            (batch,) = batches
            return self._whole(batch)
        engine.realize(*self._sums)  # Not before the first step: a dry run takes no memory.
        random, statistics = engine.get_rng_state(), self._statistics and self._copy_statistics()
        try:
            for batch in batches:
                self._add(batch)
        except ZooError:
            engine.set_rng_state(random)
            for buffer, before in zip(self._statistics, statistics, strict=True):
                buffer.copy_(before)
            raise
        return self._finish()

    def _differentiate(self, batch: Any) -> list[Any]:
        """The batch's summed loss, its number of items, and the sum's gradients."""
        recompute = self._train.checkpoint_activations
        blocks = recomputing_blocks(self._model) if recompute else nullcontext()
        with blocks, precision(self._train.device, self._train.dtype):
            total, items = self._loss(self._model, batch)
        if self.scaler is None:
            return [total.detach(), items, *engine.autograd.grad(total, self._parameters)]
        # It is the mean that gets scaled, so that the scale does not depend on the batch's size.
        scale = self.scaler.tensors()["scale"] / _at_least_one(items)
        gradients = engine.autograd.grad(total * scale, self._parameters)
        return [total.detach(), items, *(gradient / scale for gradient in gradients)]

    def _apply(self, sums: Sequence[Any]) -> Tensor:
        total, items, *gradients = sums
        items = _at_least_one(items)
        overflow = self.scaler.update_from(gradients) if self.scaler else None
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient / items if self._reduction == "mean" else gradient
        with engine.label("optimizer"):
            if self._train.clip_norm:
                nn.utils.clip_grad_norm_(self._parameters, self._train.clip_norm)
            for optimizer in self._optimizers:
                optimizer.step(skip=overflow)
                optimizer.zero_grad()  # Gradients that outlived the step would have to be stored.
        return total / items

    def _add_to_sums(self, batch: Any) -> None:
        for running, part in zip(self._sums, self._differentiate(batch), strict=True):
            running.add_(part)

    def _apply_sums(self) -> Tensor:
        loss = self._apply([running.clone() for running in self._sums])
        for running in self._sums:
            running.zero_()
        return loss


def _at_least_one(items: Tensor | int) -> Tensor | int:
    """A batch with no items has a loss of 0, not NaN."""
    return items.clamp(min=1) if isinstance(items, Tensor) else max(items, 1)
