"""Whole modules in a saved file, as their classes' names and their attributes.

Loading imports nothing and calls no constructor: a class must be a module that is defined already.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from engine.base import dtypes
from engine.base.errors import EngineError
from engine.frontend import attributes
from engine.frontend.nesting import Convert
from engine.frontend.tensor import Tensor
from engine.nn import functional
from engine.nn.module import Module
from engine.nn.parameter import Parameter

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")
_NAMED: dict[str, Any] = {
    **{f"functional.{name}": getattr(functional, name) for name in functional.__all__},
    **{dtype.name: dtype for dtype in dtypes.ALL},
}


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: type[Module]) -> Iterator[type[Module]]:
    yield kind
    for each in kind.__subclasses__():
        yield from _subclasses(each)


class Writer:
    """A module that is met again is written as its number."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def __call__(self, value: Any, describe: Convert) -> dict[str, Any] | None:
        """None for what it has no form for."""
        if isinstance(value, attributes.device):
            return {"device": str(value)}
        if not isinstance(value, Module):
            return next(({"named": name} for name, x in _NAMED.items() if x is value), None)
        if id(value) in self._numbers:
            return {"again": self._numbers[id(value)]}
        self._numbers[id(value)] = len(self._numbers)
        if any(vars(value)[table] for table in _HOOKS):
            raise TypeError(f"a {type(value).__name__} has hooks; save its state_dict()")
        own = {name: x for name, x in vars(value).items() if name not in (*_HOOKS, "_watch")}
        own |= {"_non_persistent": sorted(value._non_persistent), "training": bool(value.training)}
        frozen = [n for n, x in value._parameters.items() if x is not None and not x.requires_grad]
        return {"module": [_class_name(type(value)), frozen, describe(own)]}


def _is_sound(own: Any) -> bool:
    """Loading uses these parts. A module in the place of one could be called, with any data."""
    if type(own) is not dict or not own.keys().isdisjoint((*_HOOKS, "_watch")):
        return False
    tables = {"_parameters": Tensor, "_buffers": Tensor, "_modules": Module}
    kinds = {**dict.fromkeys(tables, dict), "_non_persistent": list, "training": bool}
    if any(type(own.get(name)) is not kind for name, kind in kinds.items()):
        return False
    entries = ((x, kind) for name, kind in tables.items() for x in own[name].values())
    names = (type(name) is str for name in own["_non_persistent"])
    return all(names) and all(x is None or isinstance(x, kind) for x, kind in entries)


class Reader:
    def __init__(self, file: object) -> None:
        self._file = file
        self._modules: list[Module] = []
        self._parameters: dict[Tensor, Parameter] = {}  # so that tied ones stay one

    def __call__(self, kind: str, content: Any, rebuild: Convert) -> Any:
        if kind == "module":
            name, frozen, own = content
            return self._module(name, frozen, lambda: rebuild(own))
        tables: dict[str, Any] = {"named": _NAMED, "again": self._modules}
        return attributes.device(content) if kind == "device" else tables[kind][content]

    def _module(self, name: str, frozen: list[str], read: Any) -> Module:
        if not (kinds := [each for each in _subclasses(Module) if _class_name(each) == name]):
            raise EngineError(
                f"{self._file} holds a {name}, and loading runs no code; import or define that "
                "class first"
            )
        self._modules.append(module := object.__new__(kinds[-1]))
        Module.__init__(module)
        if not _is_sound(own := read()):
            raise ValueError("a module's tables are not tables")
        module._watch.training = own.pop("training")
        vars(module).update(own, _non_persistent=set(own["_non_persistent"]))
        for key, tensor in module._parameters.items():
            if tensor is not None:
                made = Parameter(tensor, requires_grad=key not in frozen)
                module._parameters[key] = self._parameters.setdefault(tensor, made)
        return module
