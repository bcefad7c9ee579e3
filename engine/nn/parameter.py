"""The tensors that a module trains."""

from __future__ import annotations

from typing import Any

from engine.frontend.history import detached
from engine.frontend.ops.creation import empty
from engine.frontend.tensor import Tensor


class Parameter(Tensor):
    """A leaf that a module registers when it becomes an attribute.

    It shares the values of `data`, but has a gradient of its own.
    """

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        data = empty(0) if data is None else data
        if not isinstance(data, Tensor):
            raise TypeError(
                f"Parameter expects a Tensor, but got {type(data).__name__}; "
                "make one with engine.tensor"
            )
        self._start(detached(data._outline))
        self._alias(data)
        self._set_requires_grad(requires_grad)

    def _copied_data(self, memo: dict[Any, Any]) -> Tensor:
        """As in PyTorch, a parameter's deep copy has no aliases."""
        return self.detach().clone()

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor that a module registers as a buffer when it becomes an attribute."""

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        data = empty(0) if data is None else data
        if not isinstance(data, Tensor):
            raise TypeError(f"Buffer expects a Tensor, but got {type(data).__name__}")
        self._start(detached(data._outline))
        self._alias(data)
        self.persistent = persistent
