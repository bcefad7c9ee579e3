"""One training step as jitted plans: forward, backward, loss scaling, clipping and the update."""

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import engine
from engine import Tensor, distributed, nn
from zoo.base.errors import ZooError
from zoo.config.sections import TrainConfig
from zoo.data.layout import some
from zoo.devices.hardware import precision
from zoo.devices.placement import Placement
from zoo.optim import Optimizer
from zoo.tasks.losses import Loss
from zoo.train.float8 import check_float8, float8_blocks
from zoo.train.memory import held_bytes
from zoo.train.recompute import blocks_of, recomputing_blocks

MAX_LOSS_SCALE = 2.0**24
SHARE_OF_MEMORY = 0.9  # That a step may plan on. NCCL and the driver take some too.
_RECOMPUTING = "Activations are computed again in the backward pass, to fit the memory."
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

Logs = Mapping[str, Tensor]

log = logging.getLogger(__name__)


class MemoryMode(NamedTuple):
    """How a step trades memory for time."""

    recomputes: bool  # Each block, in the backward pass.
    exchanges_once: bool = False  # Each device sums its own batches' whole gradients first.


class StepBytes(NamedTuple):
    """The bytes of a step, on the fullest device."""

    gradients: int  # That are kept from batch to batch.
    activations: int  # And all else that a step makes or reads, gradients too.
    sent: int
    recomputes: bool


class TrainStep:
    """Calling it with a step's batches updates the model, and returns the mean loss of an item.

    Losses and gradients are summed over all items of all batches and divided once, so an item
    counts the same in whichever batch it falls. If a batch cannot be read, the model is left as
    it was before the step.

    Once a step is not finite no later one changes a weight, so the host may learn of it late. Nor
    does that step, unless only its gradients are at fault and they are not clipped.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[nn.Module, Any], Any],
        optimizers: Sequence[Optimizer],
        train: TrainConfig,
        reduction: str = "mean",
        pure: bool = True,
        placement: Placement | None = None,
    ) -> None:
        self._model, self._loss, self._optimizers = model, loss, optimizers
        self._train, self._reduction = train, reduction
        self._names = [name for name, each in model.named_parameters() if each.requires_grad]
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        self._unused: list[str] = []
        self._said: set[str] = set()
        self.logs: Logs = {}  # Of the last step: the gradients' norm, and what the loss logged.
        if train.checkpoint_activations and not blocks_of(model):
            raise ZooError(
                "train.checkpoint_activations computes the blocks of a model's nn.ModuleList or "
                "nn.Sequential again, and this model has none. Leave it out."
            )
        device = str(self._parameters[0].device)
        if train.dtype == "fp8":
            check_float8(model, device)
        self._placement = placement or Placement(device)
        is_scaled = train.dtype == "fp16"  # Its small gradients would round to zero.
        self.scaler = engine.amp.GradScaler(device, max_scale=MAX_LOSS_SCALE) if is_scaled else None
        self._halted = engine.zeros((), dtype=engine.bool, device=device)
        self._whole = engine.jit(
            lambda batch: self._apply(*self._differentiate(batch)), pure=pure, dynamic=False
        )
        self._add = engine.jit(self._add_to_sums, pure=pure, dynamic=False)
        self._finish = engine.jit(self._apply_sums, pure=True)
        # With the random state, these are all that a step changes before its last batch is read.
        self._statistics = [
            buffer for name, buffer in model.named_buffers() if name.endswith(_STATISTICS)
        ]
        self._copy_statistics = engine.jit(
            lambda: [each.clone() for each in self._statistics], pure=True
        )
        self._modes = self._list_modes()  # Those still open to it, the fastest first.
        # The loss, the number of items and the gradients, over the batches of a step so far.
        self._sums: list[Tensor] = []

    def __call__(self, batches: Iterable[Any]) -> Tensor:
        if self._modes[1:]:
            batches = iter(batches)
            self._choose_mode(first := next(batches))
            batches = itertools.chain([first], batches)
        self._make_sums()
        engine.realize(self._halted, *self._sums)
        loss: Tensor
        loss, self.logs = self._accumulate(batches) if self._sums else self._whole(*batches)
        if self._unused:  # Logging inside `jit` would stop it replaying.
            unused = f"The loss does not depend on {some(self._unused)}, which will not learn."
            self._say_once(logging.WARNING, unused)
        if self._whole.recomputes or self._add.recomputes:
            self._say_once(logging.INFO, _RECOMPUTING)
        return loss

    def _say_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message)

    def needs(self, batch: Any, loss: Callable[[nn.Module, Any], Any] | None = None) -> StepBytes:
        """From the plans of a step with such batches, perhaps with another loss. None is taken."""
        self._loss, count = loss or self._loss, self._train.accumulate
        step = self._choose_mode(batch) or self._estimate(batch)
        last = self._finish.estimate([]) if self._sums else step
        peak = max(each.output_bytes + each.workspace_bytes for each in (step, last))
        gradients = held_bytes(self._sums[2:])
        state = self._model_bytes() + (gradients if self._sums else self._optimizer_bytes())
        sent = count * step.sent_bytes + (last.sent_bytes if self._sums else 0)
        recomputes = step.recomputes or self._modes[0].recomputes
        return StepBytes(gradients, peak + max(step.input_bytes - state, 0), sent, recomputes)

    def _list_modes(self) -> list[MemoryMode]:
        """The engine recomputes by itself, but it cannot gather a weight again to do so."""
        train, is_shared_out = self._train, self._placement.batch_parts > 1
        asked = train.checkpoint_activations
        modes = [MemoryMode(asked, True)] * (is_shared_out and train.accumulate > 1) + [
            MemoryMode(asked)
        ]
        may_gather = is_shared_out and self._placement.strategy == "fsdp"
        return modes + [MemoryMode(True)] * bool(
            may_gather and not asked and blocks_of(self._model)
        )

    def _choose_mode(self, batch: Any) -> Any:
        """The first that fits, whose estimate it returns; or else the last."""
        while self._modes[1:]:
            if step := self._fitting(batch):
                del self._modes[1:]
                return step
            dropped, self._sums = self._modes.pop(0), []
            often = "Each batch's gradients are exchanged, as whole ones would not fit."
            self._say_once(logging.INFO, often if dropped.exchanges_once else _RECOMPUTING)
        return None

    def _fitting(self, batch: Any) -> Any:
        """The estimate for a batch in the present mode, if that fits on all ranks."""
        self._make_sums()
        room = SHARE_OF_MEMORY * self._placement.memory()[1]
        room -= self._optimizer_bytes() if self._sums else 0
        if not all(distributed.all_gather_object(held_bytes(self._sums) < room)):
            return None  # A large model's plan takes a minute to make.
        step = self._estimate(batch)
        is_worse = self._modes[0].exchanges_once and step.recomputes
        fits = step.total_bytes <= room and not is_worse
        return step if all(distributed.all_gather_object(fits)) else None

    def _estimate(self, batch: Any) -> Any:
        self._make_sums()
        return (self._add if self._sums else self._whole).estimate(batch)

    def _model_bytes(self) -> int:
        return held_bytes((*self._model.parameters(), *self._model.buffers()))

    def _optimizer_bytes(self) -> int:
        states = (state for each in self._optimizers for state in each.state.values())
        return held_bytes(tensor for state in states for tensor in state.values())

    def _make_sums(self) -> None:
        if self._train.accumulate > 1 and not self._sums:
            like = engine.zeros_like
            zeros_like = distributed.unreduced_zeros_like if self._modes[0].exchanges_once else like
            self._sums = [engine.zeros((), device=self._placement.device) for _ in range(2)]
            self._sums += [zeros_like(each, dtype=engine.float32) for each in self._parameters]

    def _accumulate(self, batches: Iterable[Any]) -> tuple[Tensor, Logs]:
        random, statistics = engine.get_rng_state(), self._statistics and self._copy_statistics()
        try:
            logs = [self._add(batch) for batch in batches]
        except Exception:
            engine.set_rng_state(random)
            for buffer, before in zip(self._statistics, statistics, strict=True):
                buffer.copy_(before)
            raise
        return self._finish(logs)

    def _differentiate(self, batch: Any) -> tuple[list[Any], Logs]:
        """The batch's summed loss, its number of items and the sum's gradients; and its logs."""
        recompute = self._modes[0].recomputes
        blocks = recomputing_blocks(self._model) if recompute else nullcontext()
        device, dtype = self._train.device, self._train.dtype
        narrow = float8_blocks(self._model, device) if dtype == "fp8" else nullcontext()
        with blocks, narrow, precision(device, dtype):
            total, items, logs = Loss(*self._loss(self._model, batch))
        if self.scaler is None:
            gradients = self._gradients(total)
        else:  # It is the mean that gets scaled, so that the scale does not depend on the batch.
            scale = self.scaler.tensors()["scale"] / _not_zero(items)
            gradients = [gradient / scale for gradient in self._gradients(total * scale)]
        return [total.detach(), items, *gradients], logs

    def _gradients(self, loss: Tensor) -> list[Tensor]:
        """Zeros for the parameters that the loss does not depend on."""
        found = engine.autograd.grad(loss, self._parameters, allow_unused=True)
        unused = [name for name, each in zip(self._names, found, strict=True) if each is None]
        if unused != self._unused:
            self._unused = unused
        pairs = zip(self._parameters, found, strict=True)
        return [engine.zeros_like(each) if grad is None else grad for each, grad in pairs]

    def _apply(self, sums: Sequence[Any], logs: Logs) -> tuple[Tensor, Logs]:
        total, items, *gradients = sums
        items = _not_zero(items)
        overflow = self.scaler.update_from(gradients) if self.scaler else None
        if self._reduction == "mean":
            share = 1 / items  # A division would cost more than a gradient's memory does.
            gradients = [gradient * share for gradient in gradients]
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        with engine.label("optimizer"):
            if self._train.clip_norm:
                norm = nn.utils.clip_grad_norm_(self._parameters, self._train.clip_norm)
            else:
                norm = nn.utils.get_total_norm(gradients)
            # Only clipping makes the updates wait for the last gradient.
            halts = self._halted | ~total.isfinite()
            halted = halts if self.scaler else halts | ~norm.isfinite()
            skip = halted if self._train.clip_norm else halts
            for optimizer in self._optimizers:
                optimizer.step(skip=skip if overflow is None else skip | overflow)
                optimizer.zero_grad()  # Gradients that outlived the step would have to be stored.
            self._halted.copy_(halted)
        means = {name: value / items for name, value in logs.items()}
        return total / items, {**means, "grad_norm": norm}

    def _add_to_sums(self, batch: Any) -> Logs:
        sums, logs = self._differentiate(batch)
        for running, part in zip(self._sums, sums, strict=True):
            running.add_(part)
        return logs

    def _apply_sums(self, logs: Sequence[Logs]) -> tuple[Tensor, Logs]:
        names = dict.fromkeys(name for each in logs for name in each)
        summed = {n: engine.stack([each[n] for each in logs if n in each]).sum() for n in names}
        likes = zip([*self._sums[:2], *self._parameters], self._sums, strict=True)
        sums = [engine.zeros_like(like, dtype=engine.float32).copy_(x) for like, x in likes]
        outcome = self._apply(sums, summed)
        for running in self._sums:
            running.zero_()
        return outcome


def _not_zero(items: Tensor | int) -> Tensor | int:
    """A batch with no items has a loss of 0, not NaN."""
    return items.masked_fill(items == 0, 1) if isinstance(items, Tensor) else items or 1
