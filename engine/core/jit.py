"""`jit`: trace a function once for each kind of call, and replay it as one plan."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

from engine.core import modes, tracing, tree
from engine.core.cell import Cell
from engine.core.replay import Replay
from engine.core.tensor import Tensor
from engine.core.tracer import Tracer
from engine.errors import JitError

P = ParamSpec("P")
R = TypeVar("R")
MAX_TRACES = 64  # kept for one function; the one unused for longest goes first
_ESCAPES_BEFORE_WARNING = 3


class Jitted(Generic[P, R]):
    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._variables = _free_variables(function)
        self._traces: list[tuple[object, Replay, object]] = []  # latest use first
        self._escapes = 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if tracing.state.tracer:
            return self._function(*args, **kwargs)
        leaves: list[Any] = []
        structure = tree.flatten((args, kwargs), leaves)
        tensors = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Cell)}.values())
        position = {id(tensor): n for n, tensor in enumerate(tensors)}
        pattern = [position[id(x)] if isinstance(x, Cell) else static_key(x) for x in leaves]
        variables = [read() for read in self._variables]
        key = structure, pattern, modes.snapshot(), [_watched(value) for value in variables]
        result: R
        for index, (known, replay, _) in enumerate(self._traces):
            if known == key and replay.fits(tensors):
                self._traces.insert(0, self._traces.pop(index))
                replay.refresh_scalars()
                result = replay(tensors)
                return result

        def call(stand_ins: list[Cell]) -> R:
            swapped = (stand_ins[position[id(x)]] if isinstance(x, Cell) else x for x in leaves)
            positional, named = tree.unflatten(structure, swapped)
            return self._function(*positional, **named)

        recording = Tracer(Tensor).record(call, tensors)
        replay = Replay(recording, Tensor)
        if recording.escaped:
            self._note_escape()
        else:
            self._escapes = 0
            # The variables stay alive with the key, so that their ids stay theirs.
            self._traces = [(key, replay, variables), *self._traces[: MAX_TRACES - 1]]
        result = replay(tensors)
        return result

    def _note_escape(self) -> None:
        self._escapes += 1
        if self._escapes == _ESCAPES_BEFORE_WARNING:
            warnings.warn(
                f"{getattr(self, '__name__', 'a jitted function')} stores new tensors outside "
                "itself, so it is traced again on every call; return them, or write into an "
                "existing tensor with copy_",
                stacklevel=3,
            )


def jit(function: Callable[P, R]) -> Jitted[P, R]:
    """Give the same results as `function`, by replaying one compiled plan for each call.

    The function may run a whole training step. It is traced again when shapes, dtypes, Python
    arguments, modes or guarded values change. Its Python side effects happen only while tracing.
    """
    return Jitted(function)


def static_key(value: object) -> object:
    """A key for an argument that is no tensor. 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(value, float):
        return float, value.hex()
    try:
        hash(value)
    except TypeError:
        raise JitError(
            f"an argument of type {type(value).__name__} could change unnoticed between calls; "
            "pass tensors, hashable values, or lists, dicts and dataclasses of those"
        ) from None
    return type(value), value


def _watched(value: object) -> object:
    return static_key(value) if isinstance(value, int | float | str) else id(value)


def _free_variables(function: Callable[..., Any]) -> list[Callable[[], object]]:
    """Readers of the globals and enclosing variables that the function names."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not isinstance(function, types.FunctionType):
        return []
    names = sorted(set(_global_names(function.__code__)))
    return [
        *(functools.partial(function.__globals__.get, name) for name in names),
        *(functools.partial(_contents, cell) for cell in function.__closure__ or ()),
    ]


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _contents(cell: types.CellType) -> object:
    with contextlib.suppress(ValueError):  # not assigned yet
        return cell.cell_contents
    return None
