"""A jitted call's arguments: their key, and what a trace sees in their place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from engine.frontend import modes, tree
from engine.frontend.cell import Cell
from engine.frontend.kinds import argument_key


class Arguments:
    """A tensor that is given twice is one of `tensors`.

    One with attributes or hooks is among the `others`, as no stand-in could play its part.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_pure: bool) -> None:
        self._given = args, kwargs
        self._leaves: list[Any] = []
        self._structure = tree.flatten(self._given, self._leaves)
        cells = {id(x): x for x in self._leaves if isinstance(x, Cell)}.values()
        self.tensors = [x for x in cells if is_pure or not _has_state(x)]
        self._place = {id(tensor): n for n, tensor in enumerate(self.tensors)}

    @property
    def others(self) -> list[object]:
        return [*(x for x in self._leaves if id(x) not in self._place), *tree.classes(self._given)]

    def key(self) -> object:
        place = self._place
        pattern = [place[id(x)] if id(x) in place else argument_key(x) for x in self._leaves]
        forms = [(type(x), x._strides) for x in self.tensors]  # strides decide what aliases
        return self._structure, pattern, forms, modes.snapshot()

    def with_tensors(self, stand_ins: Sequence[Cell]) -> Any:
        """The positional and the named arguments."""
        place = self._place
        return tree.replaced(
            self._given, lambda x: stand_ins[place[id(x)]] if id(x) in place else x, {}
        )

    @contextlib.contextmanager
    def played_by(self, stand_ins: Sequence[Cell], changed: list[str]) -> Iterator[Any]:
        """As `with_tensors`. What is done to those reaches the real ones, and is listed by type."""
        with tree.writing_back(copy := self.with_tensors(stand_ins), self._given, changed):
            yield copy
        for real, stand_in in zip(self.tensors, stand_ins, strict=True):
            if vars(stand_in) or stand_in._hooks is not real._hooks:
                vars(real).update(vars(stand_in))
                real._hooks = stand_in._hooks
                changed.append("tensor")


def _has_state(tensor: Cell) -> bool:
    return bool(tensor.__dict__) or tensor._hooks is not None
