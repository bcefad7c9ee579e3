"""The form in which the trainer takes a loss."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from engine import Tensor
from zoo.base.errors import ZooError


class Loss(NamedTuple):
    """Sums, and not means, so that an item counts alike in any batch and on any device."""

    total: Tensor
    items: Tensor | int  # What the sums are over, such as rows or tokens.
    logs: Mapping[str, Tensor] = {}


def summed(loss: Any, batch: Any, means: Mapping[str, Tensor]) -> Loss:
    """From any of the forms that `Task.loss` may give, and what it has logged."""
    items: Tensor | int
    match loss:
        case Tensor(ndim=0):
            items = next((len(each) for each in tensors_in(batch) if each.ndim), 1)
            total = loss.float() * items
        case Tensor():
            total, items = loss.float().sum(), loss.numel()
        case (Tensor(ndim=0) as total, Tensor(ndim=0) | int() as items):
            pass
        case _:
            raise ZooError(
                f"a loss must give a tensor, or a sum and a count, not {type(loss).__name__}."
            )
    logs = {name: each.detach().float().mean() * items for name, each in means.items()}
    return Loss(total, items, logs)


def weighted_sum(losses: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | int]:
    """As in PyTorch, the mean is over the weights."""
    if weights is None:
        return losses.sum(), losses.numel()
    return (losses * weights).sum(), weights.sum()


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Inside any tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)
