"""`jit`: trace a function, and replay it as one plan for as long as it would do the same."""

from __future__ import annotations

import functools
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

from engine.base.errors import JitError
from engine.base.placement import is_group
from engine.frontend import modes, tracing
from engine.frontend.arguments import Arguments
from engine.frontend.cell import Cell
from engine.frontend.device_job import Estimate
from engine.frontend.observer import Observer, Usage
from engine.frontend.replay import Replay
from engine.frontend.snapshot import Snapshot
from engine.frontend.tracer import Alias, Recording, Tracer

P = ParamSpec("P")
R = TypeVar("R")
MAX_TRACES = 64  # kept for one function; the one unused for longest goes first
_PATIENCE = 6  # traces in a row that cannot be kept, after which it warns and observes less often
_OBSERVED_EVERY = 32
_OUTLINE = attrgetter("_value.shape", "_value.dtype", "_value.device")
_CHANGES = "changes Python state, or reads some that its last call did not"


class _Trace(NamedTuple):
    key: object
    replay: Replay
    state: Snapshot | None
    arguments: list[object]  # kept so that the ids in the key stay theirs


class Jitted(Generic[P, R]):
    # In slots, its bookkeeping is no part of the state that a caller's snapshot watches.
    __slots__ = ("__dict__", "__weakref__", "_misses", "_traces", "_usage")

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
        arguments = Arguments(args, kwargs, self._is_pure)

        def call(stand_ins: list[Cell]) -> Any:
            positional, named = arguments.with_tensors(stand_ins)
            return self._function(*positional, **named)

        recording = Tracer(draws=False).record(call, arguments.tensors)
        return Replay(recording, dynamic=False).estimate()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if tracing.state.tracer:
            return self._function(*args, **kwargs)
        arguments = Arguments(args, kwargs, self._is_pure)
        key, tensors = arguments.key(), arguments.tensors
        result: R
        for index, (known, replay, state, _) in enumerate(self._traces):
            if known == key and (state is None or _serves(state, tensors)) and replay.fits(tensors):
                self._traces.insert(0, self._traces.pop(index))
                self._misses = 0
                replay.refresh_scalars()
                result = replay(tensors)
                return result
        return self._trace_and_run(arguments, key)

    def _trace_and_run(self, arguments: Arguments, key: object) -> R:
        tensors, others = arguments.tensors, arguments.others
        changed: list[str] = []
        stopped: list[BaseException] = []

        def call(stand_ins: list[Cell]) -> Any:
            with arguments.played_by(stand_ins, changed) as (positional, named):
                try:
                    return self._function(*positional, **named)
                except JitError:
                    raise
                except Exception as error:  # what came before it still happens
                    stopped.append(_without_locals(error))
                finally:
                    del positional, named, stand_ins  # the error holds this frame

        settings = modes.snapshot()
        recording, state, doubt = self._record(call, tensors, others)
        if state and not state.recognized.isdisjoint(map(id, tensors)):
            raise JitError(
                "a jitted function may look an argument up in a dict, or compare it by `is`, but "
                "it sees a stand-in for that tensor; reach it through the state, and do not pass it"
            )
        replay = Replay(recording, self._is_dynamic)
        if recording.escaped:
            doubt = "stores new tensors outside itself"
        elif changed:
            doubt = f"changes a {changed[0]} that it is given"
        elif modes.snapshot() != settings:
            doubt = "leaves a mode changed"
        elif not doubt and any(f() != value for f, value in (*recording.guards, *recording.steady)):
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
        _guard_outlines(recording, state.tensors)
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


def _without_locals(error: BaseException) -> BaseException:
    """Or its frames' tensors would count as kept, and be computed."""
    traceback.clear_frames(error.__traceback__)
    if error.__context__:
        _without_locals(error.__context__)
    return error


def _serves(state: Snapshot, tensors: Sequence[Cell]) -> bool:
    return state.recognized.isdisjoint(map(id, tensors)) and state.holds()


def _guard_outlines(recording: Recording, tensors: Sequence[Cell]) -> None:
    """Of those whose values the trace did not read. It may have read their shapes."""
    known = {id(read.place.base) for read in recording.reads}
    if unread := [tensor for tensor in tensors if id(tensor) not in known]:
        recording.guards.append((read := lambda: list(map(_OUTLINE, unread)), read()))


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
