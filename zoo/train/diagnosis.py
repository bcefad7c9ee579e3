"""Finds the batch and the layer at which a run diverged, mostly by taking that step again."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import engine
from engine import Tensor, nn
from zoo.config.sections import TrainConfig
from zoo.devices.hardware import precision
from zoo.tasks.losses import tensors_in
from zoo.tasks.task import Task

Checks = list[tuple[str, Tensor]]  # In the order computed: a value's name, and if it is finite.


def diagnose(
    model: nn.Module, task: Task, train: TrainConfig, positions: Sequence[tuple[int, int]]
) -> str:
    """A sentence on the first of the batches, each an epoch and an index, that is at fault."""
    for epoch, index in positions:
        batch = task.name_batch(epoch, index)
        try:
            checks = _watch(model, task, train, task.batch(epoch, index))
            engine.realize(*(is_finite for _, is_finite in checks))
        except MemoryError:
            return f"There is no room to look into {batch}."
        if culprit := next((name for name, is_finite in checks if not is_finite.item()), None):
            return f"The first to be NaN or infinite is {culprit}, on {batch}."
    return f"Only the sum overflows, in the step that begins with {task.name_batch(*positions[0])}."


def diagnose_update(model: nn.Module, task: Task, positions: Sequence[tuple[int, int]]) -> str:
    """For a step whose gradients have reached the weights, and have left their mark there."""
    batch = task.name_batch(*positions[0])
    place = f"in the step that begins with {batch}" if positions[1:] else f"on {batch}"
    for name, weight in reversed(list(model.named_parameters())):
        if weight.requires_grad and not weight.detach().isfinite().all().item():
            return f"The first to be NaN or infinite is the gradient of {name}, {place}."
    return f"Only their norm overflows, {place}."


def _watch(model: nn.Module, task: Task, train: TrainConfig, batch: Any) -> Checks:
    checks: Checks = []

    def check(name: str, value: Any) -> None:
        floats = (each for each in tensors_in(value) if each.dtype.is_floating_point)
        checks.extend((name, each.detach().isfinite().all()) for each in floats)

    def check_layer(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        check(f"the output of {name or 'the model'} ({type(layer).__name__})", output)

    check("an input in the data itself", batch)
    with ExitStack() as hooks, precision(train.device, train.dtype):
        for name, layer in model.named_modules():
            hooks.callback(layer.register_forward_hook(partial(check_layer, name)).remove)
        total = task.summed_loss(model, batch).total
    check("the loss, of finite outputs", total)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    gradients = engine.autograd.grad(total, list(trained.values()), allow_unused=True)
    for name, gradient in reversed(list(zip(trained, gradients, strict=True))):
        check(f"the gradient of {name}", gradient)
    return checks
