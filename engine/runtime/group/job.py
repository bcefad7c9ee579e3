"""The job that this process was launched into, which it joins when that is first needed."""

from __future__ import annotations

import functools

from engine.base import launchers
from engine.runtime.group import mpi
from engine.runtime.group.world import World

_is_alone = False


def world() -> World | None:
    """None if this process is alone."""
    return None if _is_alone else _joined()


def stay_out() -> launchers.Launch:
    """From now on this process is alone, whatever it was launched as."""
    global _is_alone
    if (launch := launchers.launch()).size > 1:
        _is_alone = True
    return launch


@functools.cache
def _joined() -> World | None:
    rank, size, meeting = launchers.launch()
    if meeting and size > 1:
        from engine.runtime.group.tcp import TcpWorld  # few programs need sockets

        return TcpWorld(rank, size, meeting)
    return mpi.join(size) if size > 1 or (mpi.is_running() and not meeting) else None
