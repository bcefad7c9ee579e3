"""`jit`: trace a function, and replay it as one plan for as long as it would do the same."""

from __future__ import annotations

import functools
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

from engine.base.placement import is_group
from engine.frontend import faults, modes, tracing, tree
from engine.frontend.cell import Cell
from engine.frontend.device_job import Estimate
from engine.frontend.observer import Observer, Usage
from engine.frontend.replay import Replay
from engine.frontend.snapshot import Snapshot, argument_key
from engine.frontend.tracer import Alias, Recording, Tracer

P = ParamSpec("P")
R = TypeVar("R")
MAX_TRACES = 64  # kept for one function; the one unused for longest goes first
_PATIENCE = 6  # traces in a row that cannot be kept, after which it warns and observes less often
_OBSERVED_EVERY = 32
_CHANGES = "changes Python state, or reads some that its last call did not"


class _Trace(NamedTuple):
    key: object
    replay: Replay
    state: Snapshot | None
    arguments: list[object]  # kept so that the ids in the key stay theirs


class _Arguments:
    """A call's arguments, flattened. A tensor that is given twice is one of `tensors`."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.given = args, kwargs
        self._leaves: list[Any] = []
        self._structure = tree.flatten(self.given, self._leaves)
        self.tensors = list({id(x): x for x in self._leaves if isinstance(x, Cell)}.values())
        self._place = {id(tensor): n for n, tensor in enumerate(self.tensors)}

    @property
    def others(self) -> list[object]:
        return [x for x in self._leaves if not isinstance(x, Cell)]

    def key(self) -> object:
        place = self._place
        pattern = [place[id(x)] if isinstance(x, Cell) else argument_key(x) for x in self._leaves]
        strides = [tensor._strides for tensor in self.tensors]  # they decide what a reshape aliases
        return self._structure, pattern, strides, modes.snapshot()

    def with_tensors(self, stand_ins: Sequence[Cell]) -> Any:
        """A copy of `given`."""
        leaves = (stand_ins[self._place[id(x)]] if isinstance(x, Cell) else x for x in self._leaves)
        return tree.unflatten(self._structure, leaves)


class Jitted(Generic[P, R]):
    def __init__(self, function: Callable[P, R], pure: bool, dynamic: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._is_pure, self._is_dynamic = function, pure, dynamic
        self._traces: list[_Trace] = []  # latest use first
        self._usage, self._misses = Usage(), 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method it keeps its traces in the instance, so that they end with it."""
        if instance is None:
            return self
        table, name = getattr(instance, "__dict__", {}), f"_traces_of_{id(self)}"
        if table.get(name) is None and hasattr(instance, "__dict__"):
            table[name] = _Unshared(self._function, self._is_pure, self._is_dynamic)
        return types.MethodType(table.get(name) or self, instance)

    def _calls(self) -> list[object]:
        return [self._function]

    @property
    def recomputes(self) -> bool:
        """Whether the latest call computed some values twice, for lack of memory."""
        return any(trace.replay.recomputes for trace in self._traces[:1])

    def estimate(self, *args: P.args, **kwargs: P.kwargs) -> Estimate:
        """Compile a call, but compute nothing and change no tensor. The function's Python runs."""
        arguments = _Arguments(args, kwargs)

        def call(stand_ins: list[Cell]) -> Any:
            positional, named = arguments.with_tensors(stand_ins)
            return self._function(*positional, **named)

        recording = Tracer(draws=False).record(call, arguments.tensors)
        return Replay(recording, dynamic=False).estimate()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if tracing.state.tracer:
            return self._function(*args, **kwargs)
        arguments = _Arguments(args, kwargs)
        key, tensors = arguments.key(), arguments.tensors
        result: R
        for index, (known, replay, state, _) in enumerate(self._traces):
            if known == key and (state is None or state.holds()) and replay.fits(tensors):
                self._traces.insert(0, self._traces.pop(index))
                self._misses = 0
                replay.refresh_scalars()
                result = replay(tensors)
                return result
        return self._trace_and_run(arguments, key)

    def _trace_and_run(self, arguments: _Arguments, key: object) -> R:
        tensors, others = arguments.tensors, arguments.others
        changed: list[str] = []
        stopped: list[BaseException] = []

        def call(stand_ins: list[Cell]) -> Any:
            positional, named = copy = arguments.with_tensors(stand_ins)
            with tree.writing_back(copy, arguments.given, changed):
                try:
                    return self._function(*positional, **named)
                except faults.ERRORS as error:  # what came before a failed check still happens
                    if not (tracing.state.tracer and tracing.state.tracer.has_failed_check):
                        raise
                    stopped.append(error.with_traceback(None))

        recording, state, doubt = self._record(call, tensors, others)
        replay = Replay(recording, self._is_dynamic)
        if recording.escaped:
            doubt = "stores new tensors outside itself"
        elif changed:
            doubt = f"changes a {changed[0]} that it is given"
        elif not doubt and any(read() != value for read, value in recording.guards):
            doubt = _CHANGES
        if doubt or any(x.key == key and x.state and not x.state.holds() for x in self._traces[:1]):
            self._note_miss(doubt or "reads Python state that keeps changing")
        if not doubt and not stopped:
            self._traces = [_Trace(key, replay, state, others), *self._traces[: MAX_TRACES - 1]]
        result: R = replay(tensors)
        if stopped:
            raise stopped.pop()
        return result

    def _record(
        self, call: Callable[[list[Cell]], R], tensors: Sequence[Cell], others: Sequence[object]
    ) -> tuple[Recording, Snapshot | None, str | None]:
        """Also the state that the trace holds for, and why it may not be replayed, if so."""
        if self._is_pure:
            return Tracer().record(call, tensors), None, None
        if sys.gettrace() or (self._misses > _PATIENCE and self._misses % _OBSERVED_EVERY > 1):
            return Tracer().record(call, tensors), None, "runs under a debugger or the like"
        roots, observer = [self._function, *others], Observer()
        before = Snapshot(self._usage, roots)
        recording = Tracer(observer).record(observer.observing()(call), tensors)
        usage = observer.usage()
        is_unchanged = self._usage.absorb(usage) and before.is_whole and before.holds()
        if not before.is_whole:
            self._usage = usage
        state = Snapshot(usage, roots)
        if not all(isinstance(x, Alias) or state.has(x) for x in recording.results):
            return recording, state, "returns a new object that is no tensor"
        return recording, state, state.doubt or (None if is_unchanged else _CHANGES)

    def _note_miss(self, doubt: str) -> None:
        self._misses += 1
        if self._misses == _PATIENCE:
            warnings.warn(
                f"{getattr(self, '__name__', 'a jitted function')} {doubt}, so it is traced again "
                "on every call; for full speed, do that outside it, or use runtime_scalar",
                stacklevel=4,
            )


class _Unshared(Jitted[P, R]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the instance starts with no traces."""
        return type(None), ()


def can_replay(tensors: Sequence[Cell]) -> bool:
    """Whether the engine may put its own work on them under `jit`, which would refuse nothing."""
    devices = {tensor._value.device for tensor in tensors}
    if tracing.state.tracer or len(devices) != 1 or is_group(*devices):
        return False
    is_apart = len(set(map(id, tensors))) == len(tensors)
    return is_apart and all(x._root is None and x._link is None for x in tensors)


@overload
def jit(
    function: Callable[P, R], *, pure: bool = False, dynamic: bool | None = None
) -> Jitted[P, R]: ...
@overload
def jit(
    *, pure: bool = False, dynamic: bool | None = None
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, *, pure: bool = False, dynamic: bool | None = None) -> Any:
    """Give the same results as `function`, which may run a whole training step, by replaying plans.

    Its Python is skipped only while the state that it reads is unchanged and it changes none.
    `pure` promises that this is so, but for tensors, arguments, modules and optimizers.
    Without `dynamic`, which is the default for a pure function, each shape gets a plan of its own.
    """
    make = functools.partial(Jitted, pure=pure, dynamic=not pure if dynamic is None else dynamic)
    return make if function is None else make(function)
