"""What a launcher has told this process of its job, through the environment."""

from __future__ import annotations

import os
import warnings
from typing import NamedTuple

from engine.base.errors import EngineError
from engine.base.settings import whole_number

_SPECIAL_STEPS = 0xFFFFFFF0  # and up are Slurm's ids of a batch script and of salloc's shell


class Meeting(NamedTuple):
    """Where the ranks of a job without MPI find the first."""

    host: str
    port: int
    is_store: bool  # whether torchrun listens there, and not the first rank
    job: str  # tells it from others that are given the same place
    is_local: bool  # whether all ranks are known to be on this host


class Launch(NamedTuple):
    rank: int = 0
    size: int = 1
    meeting: Meeting | None = None  # without one, it is MPI that connects them


def launch() -> Launch:
    """The innermost launcher counts, as torchrun and mpirun may run under srun."""
    given = os.environ
    if "TORCHELASTIC_RUN_ID" in given:
        return _meeting("RANK", "WORLD_SIZE")
    if "OMPI_COMM_WORLD_SIZE" in given:
        return _counted("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    if "MPI_LOCALNRANKS" in given:  # MPICH's mpirun
        return _counted("PMI_RANK", "PMI_SIZE")
    has_meeting = "MASTER_ADDR" in given and "MASTER_PORT" in given
    if has_meeting and "RANK" in given and whole_number("WORLD_SIZE", 1, least=1) > 1:
        return _meeting("RANK", "WORLD_SIZE")
    if "SLURM_PTY_PORT" in given or whole_number("SLURM_STEP_ID", 0, least=0) >= _SPECIAL_STEPS:
        return Launch()  # what is typed into a shell runs once, however many tasks that has
    if "SLURM_STEP_NUM_TASKS" in given:
        return _under_srun(has_meeting)
    return _counted("PMI_RANK", "PMI_SIZE")


def _under_srun(has_meeting: bool) -> Launch:
    """Tasks that have no means to meet are no job. The first may be all that runs this program."""
    names = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"
    if has_meeting:
        return _meeting(*names)
    if (found := _counted(*names)).size == 1 or any(x.startswith("PMI") for x in os.environ):
        return found
    remedy = "to make them one job, pass srun --mpi=pmix, or set MASTER_ADDR and MASTER_PORT"
    if found.rank:
        raise EngineError(
            f"task {found.rank} cannot reach the rest of srun's {found.size}; {remedy}"
        )
    warnings.warn(f"of srun's {found.size} tasks, the first runs alone; {remedy}", stacklevel=1)
    return Launch()


def _counted(rank: str, size: str) -> Launch:
    found = Launch(whole_number(rank, 0, least=0), whole_number(size, 1, least=1))
    if found.rank >= found.size:
        raise EngineError(f"{rank} is {found.rank}, but {size} only {found.size}; count from 0")
    return found


def _meeting(rank: str, size: str) -> Launch:
    given, found = os.environ, _counted(rank, size)
    if not 0 < (port := whole_number("MASTER_PORT", 0, least=0)) < 1 << 16 and found.size > 1:
        raise EngineError(f"MASTER_PORT is {port}; set it to a free port, such as 29500")
    names = "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID"
    host = given.get("MASTER_ADDR", "localhost")
    meeting = Meeting(
        host,
        port,
        is_store=given.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        job=" ".join(given.get(name, "") for name in names),
        is_local=host in ("localhost", "127.0.0.1")
        or whole_number("LOCAL_WORLD_SIZE", 1, least=1) == found.size,
    )
    return found._replace(meeting=meeting)
