"""What the processes of an MPI job settle between them. A process that is alone is rank 0 of 1.

Every rank must make the same calls to these functions, but for `is_first`, in the same order.
"""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import ParamSpec, TypeVar, cast

import engine
from engine import distributed
from zoo.base.errors import SharedError, ZooError

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def is_first() -> bool:
    """The first rank alone reports and writes."""
    return distributed.get_rank() == 0


def on_first(action: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """The other ranks skip the action, so it must not compute with sharded tensors."""

    @wraps(action)
    def guarded(*arguments: Arguments.args, **named: Arguments.kwargs) -> None:
        if is_first():
            action(*arguments, **named)

    return guarded


def from_first(value: Value) -> Value:
    return distributed.all_gather_object(value)[0]


def by_first(work: Callable[[], Value], failure: type[SharedError]) -> Value:
    """The first rank alone does the work. All get its result, or its ZooError as a `failure`."""
    try:
        result = work() if is_first() else None
    except ZooError as error:
        raise failure(from_any(str(error))) from error
    if (fault := from_any(None)) is not None:
        raise failure(fault)
    return cast(Value, from_first(result))


def from_any(value: Value | None) -> Value | None:
    """That of the lowest rank which has one."""
    return next((each for each in distributed.all_gather_object(value) if each is not None), None)


def check_alike(value: object, subject: str, remedy: str) -> None:
    found = distributed.all_gather_object((value, platform.node()))
    for rank, (other, host) in enumerate(found):
        if other != found[0][0]:
            raise SharedError(
                f"rank {rank} on {host} does not find the same {subject} as rank 0 on "
                f"{found[0][1]}. {remedy}"
            )


@contextmanager
def first_ahead() -> Iterator[None]:
    """The others enter once the first has left, and find what it has downloaded or cached."""
    if not is_first():
        distributed.barrier()
    yield
    if is_first():
        distributed.barrier()


@cache
def core_sharers() -> int:
    """How many ranks may run on this one's cores. It is 1 if the launcher gave each its own."""
    host = platform.node()
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    everyone = distributed.all_gather_object((host, cores))
    return sum(other == host and bool(theirs & cores) for other, theirs in everyone)


def share_cores() -> None:
    """Comes before the first computation, which starts the threads. ENGINE_THREADS wins."""
    if (sharers := core_sharers()) > 1 and not os.environ.get("ENGINE_THREADS"):
        threads = int(engine.device_info("cpu")["threads"])
        os.environ["ENGINE_THREADS"] = str(max(threads // sharers, 1))
