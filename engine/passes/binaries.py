"""From kernels' sources to their binaries, through the caches in memory and on disk."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator

from engine.ir.target import Target
from engine.passes.backend import Backend
from engine.runtime import cache, profiling

_MAX_RECENT = 4096
_recent: OrderedDict[str, bytes] = OrderedDict()


@contextlib.contextmanager
def building(
    backend: Backend, target: Target, ready: Callable[[bytes], None] = lambda binary: None
) -> Iterator[tuple[Callable[[str], int], list[bytes]]]:
    """Gives a function that takes a source, and the list in which its binary will have that place.

    Compiling starts at once, and `ready` gets each new binary, on any thread. The list is filled
    at the end of the block.
    """
    places: dict[str, int] = {}
    built: dict[str, bytes] = {}
    binaries: list[bytes] = []

    def keep(key: str, binary: bytes) -> None:
        built[key] = binary
        ready(binary)
        cache.write("kernels", key, binary)

    def add(source: str) -> int:
        key = cache.digest(cache.compiler_version(cache.FROM_SOURCE), backend, target, source)
        if key not in places:
            if (stored := _recent.get(key) or cache.read("kernels", key)) is not None:
                built[key] = stored
            else:
                compile_source(key, source)
                for profile in profiling.active:
                    profile.compiled += 1
        return places.setdefault(key, len(places))

    as_it_is = contextlib.nullcontext(lambda key, source: keep(key, source.encode()))
    with backend.compiler(target, keep) if backend.compiler else as_it_is as compile_source:
        yield add, binaries
    binaries += (built[key] for key in places)
    _recent.update(built)
    while len(_recent) > _MAX_RECENT:
        _recent.popitem(last=False)
