"""A module's backward hooks, which run where gradients cross its outputs and its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from engine.base.errors import GradientError
from engine.frontend.history import distinct
from engine.frontend.hooks import replacement
from engine.frontend.tensor import Tensor
from engine.graph.node import Node
from engine.graph.primitives import call

Hook = Callable[..., Any]
Gradients = tuple[Tensor | None, ...]


def _is_tracked(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _tapped(values: Sequence[Any], change: Callable[[Gradients], Gradients]) -> tuple[Any, ...]:
    """The same values, whose gradients go through `change` together."""
    nodes = {place: x._node for place, x in enumerate(values) if _is_tracked(x)}
    count = len(values)

    def backward(gradients: list[Node | None]) -> list[Node | None]:
        given = {n: Tensor._of(distinct(x)) for n, x in zip(nodes, gradients, strict=True) if x}
        new = change(tuple(map(given.get, range(count))))
        return [None if new[n] is None else replacement(x, new[n]) for n, x in nodes.items()]

    tapped = call("hook", [*nodes.values()], [*nodes.values()], backward) if nodes else []
    tensors = dict(zip(nodes, map(Tensor._of, tapped), strict=True))
    return tuple(tensors.get(place, x) for place, x in enumerate(values))


def _through(hooks: Sequence[Hook], module: object, gradients: Gradients, *more: Any) -> Gradients:
    for hook in hooks:
        if (returned := hook(module, gradients, *more)) is not None:
            if not isinstance(returned, tuple | list) or len(returned) != len(gradients):
                raise GradientError(
                    f"a backward hook must return None or a tuple of {len(gradients)} gradients"
                )
            gradients = tuple(returned)
    return gradients


class Taps:
    """Those of one call of a module."""

    def __init__(self, module: object, before: Sequence[Hook], after: Sequence[Hook]) -> None:
        self._module, self._before, self._after = module, before, after
        self._of_outputs: Gradients = ()

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._count, self._has_gradients = len(args), any(map(_is_tracked, args))
        return _tapped(args, self._at_inputs)

    def outputs(self, output: Any) -> Any:
        if isinstance(output, Tensor):
            return _tapped([output], self._at_outputs)[0]
        if not isinstance(output, tuple):
            raise TypeError(
                "a backward hook needs a module that returns a tensor or a tuple, "
                f"not a {type(output).__name__}; use register_hook on the tensors in it"
            )
        return getattr(output, "_make", tuple)(_tapped(output, self._at_outputs))

    def _at_inputs(self, gradients: Gradients) -> Gradients:
        return _through(self._after, self._module, gradients, self._of_outputs)

    def _at_outputs(self, gradients: Gradients) -> Gradients:
        self._of_outputs = _through(self._before, self._module, gradients)
        if not self._has_gradients:
            self._at_inputs((None,) * self._count)
        return self._of_outputs
