"""Finding the plan for a flat graph: in memory, on disk, or by compiling it.

A literal is compiled into the kernels until the same computation comes back with another value for
it. From then on it is a run-time scalar, so a changing rate or a moving slice compiles only twice.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.base import settings
from engine.base.dtypes import DType, Scalar, encode, int64, represent
from engine.base.expr import forget_divisions
from engine.base.opcodes import Op
from engine.graph.flat import FlatGraph
from engine.passes.options import Options
from engine.runtime import cache
from engine.runtime.plan import Plan, deserialize, serialize

_MAX_PLANS = 512


class Fixed(NamedTuple):
    value: Scalar


@dataclass(frozen=True)
class Scalars:
    """A plan's last input: its run-time scalars, in 8 bytes each."""

    sources: list[tuple[Any, DType]]  # each has a `value`

    def __bool__(self) -> bool:
        return bool(self.sources)

    def packed(self) -> NDArray[np.uint64]:
        return np.array([_bits(source.value, t) for source, t in self.sources], np.uint64)


def _bits(value: Scalar, dtype: DType) -> int:
    if not dtype.is_floating_point:
        return int(represent(value, dtype)) % (1 << dtype.bits)
    return _float_bits(float(value).hex(), dtype)


@functools.lru_cache(256)
def _float_bits(text: str, dtype: DType) -> int:
    return int.from_bytes(encode(float.fromhex(text), dtype).tobytes(), sys.byteorder)


class _Known(NamedTuple):
    compiled_in: dict[int, str]  # literals by line, as text, which tells 0.0 from -0.0
    plan: Plan


_known: OrderedDict[object, _Known] = OrderedDict()
_lock = threading.Lock()


def is_known(flat: FlatGraph, options: Options) -> bool:
    return (flat.lines, flat.outputs, options) in _known


def plan_for(
    flat: FlatGraph, options: Options, ready: Callable[[bytes], None] = lambda binary: None
) -> tuple[Plan, Scalars]:
    """`ready` gets each binary that has to be built, as soon as it is."""
    key = flat.lines, flat.outputs, options
    literals = {line: repr(value) for line, value in flat.literals.items()}
    with _lock:  # not while compiling: two threads that want one plan then each make it
        if known := _known.get(key):
            _known.move_to_end(key)
    if known:
        literals = {n: text for n, text in known.compiled_in.items() if literals[n] == text}
    varying = sorted({*flat.scalars, *flat.literals} - set(literals))
    if not known or len(literals) < len(known.compiled_in):
        name = cache.digest(cache.compiler_version(), key, literals)
        known = _Known(literals, _load_or_compile(name, flat, varying, options, ready))
        with _lock:
            _known[key] = known
            if len(_known) > _MAX_PLANS:
                _known.popitem(last=False)
    sources = [
        (
            flat.scalars.get(n) or Fixed(flat.literals[n]),
            int64 if flat.lines[n].op is Op.SLICE else flat.lines[n].dtype,
        )
        for n in varying
    ]
    return known.plan, Scalars(sources)


def forget() -> None:
    with _lock:
        _known.clear()


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For making many objects that live to the block's end, which the collector would all scan."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _load_or_compile(
    name: str,
    flat: FlatGraph,
    varying: list[int],
    options: Options,
    ready: Callable[[bytes], None],
) -> Plan:
    shows_source = settings.debug_level() >= 2  # which only compiling produces
    if not shows_source and (stored := cache.read("plans", name)) is not None:
        return deserialize(stored)
    from engine.passes.pipeline import compile_plan  # a warm start never needs the passes

    try:
        with uncollected():
            plan = compile_plan(flat, varying, options, ready)
    finally:
        forget_divisions()
    cache.write("plans", name, serialize(plan))
    return plan
