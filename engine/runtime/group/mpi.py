"""The processes of a job that mpirun or srun started, through mpi4py."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
import time
from typing import Any, NoReturn, TypeVar

from numpy.typing import NDArray

from engine.base.errors import DeviceError
from engine.runtime.group.world import World

T = TypeVar("T")
_MESSAGE_BYTES = 1 << 30  # counts are 32-bit before MPI 4
_BEAT, _LAST_BEAT = 0, 1  # tags
_RELAY_SECONDS = 0.3  # A launcher drops output that it has not passed on when a job is aborted.
_ABORT_SECONDS = 5  # MPI_Abort needs the network too.
_OTHER_WAYS = "Without MPI, use torchrun, or give srun's tasks MASTER_ADDR and MASTER_PORT"


def is_running() -> bool:
    """At any other time, a call to MPI ends the process."""
    module = sys.modules.get("mpi4py.MPI")
    return bool(module and module.Is_initialized() and not module.Is_finalized())


def join(launched: int) -> World | None:
    """None if MPI has just this process."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"running on several processes needs mpi4py and an MPI library ({error}); "
            "run `pip install mpi4py`, and install MPICH or Open MPI. Debian's MPICH also "
            "needs `ln -s libmpich.so.12 libmpi.so.12` in the folder of that library. "
            f"{_OTHER_WAYS}"
        ) from error
    if not is_running():
        raise DeviceError(
            "MPI has not been started, or has been ended; with mpi4py.rc.initialize off, call "
            "MPI.Init() before using several processes, and MPI.Finalize() only afterwards"
        )
    if MPI.COMM_WORLD.size > 1:
        return _MpiWorld(MPI)
    if launched > 1:
        raise DeviceError(
            f"{launched} processes were launched, but MPI sees 1; use the mpirun of the MPI "
            f"library that mpi4py loads, or srun with --mpi=pmi2 or pmix. {_OTHER_WAYS}"
        )
    return None


class _MpiWorld(World):
    """It has communicators of its own, so a program may use MPI beside it."""

    name = "MPI"

    def __init__(self, library: Any) -> None:
        self._mpi = library
        self._all, self._beats = library.COMM_WORLD.Dup(), library.COMM_WORLD.Dup()
        super().__init__(self._all.rank, self._all.size)
        self._ring = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        self._on_host = self._all.Split_type(library.COMM_TYPE_SHARED).allgather(self.rank)
        # MPI.Finalize() begins by deleting this attribute.
        ending = library.Comm.Create_keyval(delete_fn=lambda *_: self.end())
        library.COMM_SELF.Set_attr(ending, None)
        self.begin(watches=library.Query_thread() == library.THREAD_MULTIPLE)

    def neighbours(self) -> list[int]:
        return list(self._on_host)

    def _all_gather(self, value: T) -> list[T]:
        return list(self._all.allgather(value))

    def shift(self, outgoing: NDArray[Any], incoming: NDArray[Any], to: int, source: int) -> None:
        for start in range(0, len(outgoing), _MESSAGE_BYTES):
            part = slice(start, start + _MESSAGE_BYTES)
            self._all.Sendrecv(outgoing[part], to, recvbuf=incoming[part], source=source)

    def _beat(self, seconds: float) -> bool:
        (following, before), heard = self._ring, False
        self._stop.wait(seconds)
        with contextlib.suppress(self._mpi.Exception):  # which is as good as silence
            self._beats.Isend(b"", following, _BEAT).Free()
            while self._beats.Iprobe(before, _BEAT):
                self._beats.Recv(bytearray(), before, _BEAT)
                heard = True
        return heard

    def _disconnect(self) -> None:
        """MPI wants every message received before it ends."""
        (following, before), status = self._ring, self._mpi.Status()
        last = self._beats.Isend(b"", following, _LAST_BEAT)
        while status.tag != _LAST_BEAT:
            self._beats.Recv(bytearray(), before, self._mpi.ANY_TAG, status)
        last.Wait()

    def abort(self, status: int) -> NoReturn:
        """To abort any communicator but the world's, MPICH waits until each rank has heard."""
        time.sleep(_RELAY_SECONDS)
        nowhere = os.open(os.devnull, os.O_WRONLY)  # Abort keeps the GIL, which this does not need.
        faulthandler.dump_traceback_later(_ABORT_SECONDS, exit=True, file=nowhere)
        self._mpi.COMM_WORLD.Abort(status)
        os._exit(status)
