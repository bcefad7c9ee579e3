"""The processes of an MPI job, through mpi4py, and the ring between them."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.base import settings
from engine.base.errors import DeviceError
from engine.runtime.device import Device, Span
from engine.runtime.group.link import Link

_MESSAGE_BYTES = 1 << 30  # counts are 32-bit before MPI 4
_TAGS = 32768  # that every MPI allows


def _is_running(module: Any | None) -> bool:
    """At any other time, a call to MPI ends the process."""
    return bool(module and module.Is_initialized() and not module.Is_finalized())


@functools.cache
def library() -> Any:
    """mpi4py's MPI, started. An error that ends this process then ends the whole job."""
    try:
        from mpi4py import MPI, run
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"running on several processes needs mpi4py and an MPI library ({error}); "
            "run `pip install mpi4py`, and install MPICH or Open MPI. Debian's MPICH also "
            "needs `ln -s libmpich.so.12 libmpi.so.12` in the folder of that library"
        ) from error
    if not _is_running(MPI):
        raise DeviceError(
            "MPI has not been started, or has been ended; with mpi4py.rc.initialize off, call "
            "MPI.Init() before using several processes, and MPI.Finalize() only afterwards"
        )
    if (found := MPI.COMM_WORLD.size) == 1 and settings.launched_processes() > 1:
        raise DeviceError(
            f"{settings.launched_processes()} processes were launched, but MPI sees {found}; "
            "use the mpirun of the MPI library that mpi4py loads, or srun with --mpi=pmi2 or pmix"
        )
    report = sys.excepthook

    def abort_at_exit(*exception: Any) -> None:
        run.set_abort_status(1)  # or this process would wait for the others, and they for it
        report(*exception)

    sys.excepthook = abort_at_exit
    return MPI


@functools.cache
def world() -> Any | None:
    """A communicator of the engine's own over the job. None if this process is alone."""
    if settings.launched_processes() == 1 and not _is_running(sys.modules.get("mpi4py.MPI")):
        return None
    return library().COMM_WORLD.Dup() if library().COMM_WORLD.size > 1 else None


@functools.cache
def place_on_host() -> tuple[int, int]:
    """This process's rank among those that share its memory, and their count. All must call it."""
    if (everyone := world()) is None:
        return 0, 1
    host = everyone.Split_type(library().COMM_TYPE_SHARED)
    return host.rank, host.size


class MpiLink(Link):
    """A bucket travels as one message, through the host's memory."""

    def __init__(self, device: Device, communicator: Any) -> None:
        super().__init__(device, communicator.rank, communicator.size)
        self._communicator = communicator

    def shift(self, sent: Sequence[Span], received: Sequence[Span]) -> None:
        ends = list(itertools.accumulate(span.nbytes for span in sent))
        outgoing, incoming = np.empty((2, ends[-1]), np.uint8)
        for span, piece in zip(sent, np.split(outgoing, ends[:-1]), strict=True):
            self.device.read(span.memory, piece, span.offset)
        mpi, tag = library(), self.stamp % _TAGS
        following, before = (self.rank + 1) % self.count, (self.rank - 1) % self.count
        for start in range(0, ends[-1], _MESSAGE_BYTES):
            part, status = np.s_[start : start + _MESSAGE_BYTES], mpi.Status()
            sending = self._communicator.Isend(outgoing[part], following, tag)
            self._communicator.Probe(before, mpi.ANY_TAG, status)
            if status.tag != tag:
                raise DeviceError(
                    f"ranks {before} and {self.rank} are computing different things; every rank "
                    "must run the same operations on sharded tensors, and read the same results"
                )
            self._communicator.Recv(incoming[part], before, tag)
            sending.Wait()
        for span, piece in zip(received, np.split(incoming, ends[:-1]), strict=True):
            self.device.write(span.memory, piece, span.offset)
