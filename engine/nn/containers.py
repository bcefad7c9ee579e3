"""Modules that hold lists and dicts of other modules, or of parameters."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from engine.base.errors import OutOfRangeError
from engine.frontend.tensor import Tensor
from engine.nn.module import Module
from engine.nn.parameter import Parameter

Named = Mapping[str, Any] | Iterable[tuple[str, Any]]


class _Container(Module):
    """Its members are the entries of one of a module's registries."""

    _registry = "_modules"

    def _items(self) -> dict[str, Any]:
        self._watch.guard("version")
        items: dict[str, Any] = getattr(self, self._registry)
        return items

    def __len__(self) -> int:
        return len(self._items())


class _List(_Container):
    """Members in order. Adding or removing one numbers them all anew."""

    def _name(self, index: int) -> str:
        names = list(self._items())
        if not -len(names) <= operator.index(index) < len(names):
            raise OutOfRangeError(f"index {index} is out of range for {len(names)} members")
        return names[index]

    def _put(self, name: str, member: Any) -> None:
        self._register(self._registry, name, member)

    def _refill(self, members: Iterable[Any]) -> None:
        self._items().clear()
        self._watch.version += 1
        self.extend(members)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._items().values()))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._part(list(self._items().items())[index])
        return self._items()[self._name(index)]

    def _part(self, named: list[tuple[str, Any]]) -> _List:
        return type(self)().extend(member for _, member in named)

    def __setitem__(self, index: int, member: Any) -> None:
        self._put(self._name(index), member)

    def __delitem__(self, index: int | slice) -> None:
        members = list(self)
        del members[index]
        self._refill(members)

    def __add__(self, other: Iterable[Any]) -> Self:
        return type(self)().extend([*self, *other])

    def __iadd__(self, other: Iterable[Any]) -> Self:
        return self.extend(other)

    def append(self, member: Any) -> Self:
        names = map(str, itertools.count(len(self)))
        self._put(next(name for name in names if name not in self._items()), member)
        return self

    def extend(self, members: Iterable[Any]) -> Self:
        for member in list(members):
            self.append(member)
        return self

    def insert(self, index: int, member: Any) -> Self:
        members = list(self.append(member))
        members.insert(index, members.pop())
        self._refill(members)
        return self

    def pop(self, key: int | slice) -> Any:
        member = self[key]
        del self[key]
        return member


class Sequential(_List):
    """Calls its modules one after the other. A single dict of modules gives them their names."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def _part(self, named: list[tuple[str, Any]]) -> Sequential:
        return Sequential(dict(named))

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_List):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _child_lines(self) -> list[str]:
        """A run of modules that print alike takes one entry."""
        lines, first = [], 0
        for text, run in itertools.groupby(map(repr, self)):
            count = len(list(run))
            last = first + count - 1
            lines.append(
                f"({first}-{last}): {count} x {text}" if count > 1 else f"({first}): {text}"
            )
            first += count
        return lines


class ParameterList(_List):
    """A plain tensor that is added becomes a parameter."""

    _registry = "_parameters"

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)

    def _put(self, name: str, member: Any) -> None:
        super()._put(name, member if isinstance(member, Parameter) else Parameter(member))

    def _child_lines(self) -> list[str]:
        return [f"({n}): Parameter({p.dtype} {list(p.shape)})" for n, p in enumerate(self)]


class _Dict(_Container):
    """Members by name."""

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __contains__(self, key: str) -> bool:
        return key in self._items()

    def __getitem__(self, key: str) -> Any:
        return self._items()[key]

    def __setitem__(self, key: str, member: Any) -> None:
        self._register(self._registry, key, member)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> Iterable[str]:
        return self._items().keys()

    def values(self) -> Iterable[Any]:
        return self._items().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._items().items()

    def update(self, members: Named) -> None:
        for key, member in dict(members).items():
            self[key] = member

    def pop(self, key: str) -> Any:
        member = self[key]
        delattr(self, key)
        return member

    def clear(self) -> None:
        for key in list(self):
            self.pop(key)


class ModuleDict(_Dict):
    def __init__(self, modules: Named | None = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterDict(_Dict):
    """A plain tensor that is added becomes a parameter."""

    _registry = "_parameters"

    def __init__(self, parameters: Named | None = None) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)

    def __setitem__(self, key: str, member: Any) -> None:
        super().__setitem__(key, member if isinstance(member, Parameter) else Parameter(member))

    def update(self, members: Named) -> None:
        """As in PyTorch, a plain dict's keys are sorted."""
        super().update(sorted(members.items()) if type(members) is dict else members)
