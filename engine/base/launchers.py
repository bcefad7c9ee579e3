"""What a launcher has told this process of its job, through the environment."""

from __future__ import annotations

import os
import re
import warnings
from typing import NamedTuple

from engine.base.errors import EngineError
from engine.base.settings import whole_number

_SPECIAL_STEPS = 0xFFFFFFF0  # and up are Slurm's ids of a batch script and of salloc's shell
_HOST = re.compile(
    r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|[\da-f.]*(:[\da-f.]*){2,}(%\w+)?", re.IGNORECASE
)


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
    is_counted = "RANK" in given and whole_number("WORLD_SIZE", 1, least=1) > 1
    if is_counted and (has_meeting or not ("PMI_RANK" in given or "PMIX_RANK" in given)):
        return _meeting("RANK", "WORLD_SIZE")
    if _is_in_a_shell():
        return Launch()  # what is typed there runs once, however many tasks the shell has
    if "SLURM_STEP_NUM_TASKS" in given:
        return _under_srun(has_meeting)
    return _counted("PMI_RANK", "PMI_SIZE")


def _is_in_a_shell() -> bool:
    """Of Slurm's. An srun that is typed there hands SLURM_PTY_PORT on, but not the terminal."""
    if whole_number("SLURM_STEP_ID", 0, least=0) >= _SPECIAL_STEPS:
        return True
    task = whole_number("SLURM_TASK_PID", 0, least=0)
    is_first = "SLURM_PTY_PORT" in os.environ and not whole_number("SLURM_PROCID", 0, least=0)
    if not is_first or task == os.getpid():
        return False
    try:
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:
        return True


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
    if (found := _counted(rank, size)).size == 1:
        return found._replace(meeting=Meeting("localhost", 0, False, "", True))
    host, port = _first_place(f"{size} is {found.size}")
    meeting = Meeting(
        host,
        port,
        is_store=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        job=_job_name(found.size),
        is_local=host in ("localhost", "127.0.0.1", "::1")
        or whole_number("LOCAL_WORLD_SIZE", 1, least=1) == found.size,
    )
    return found._replace(meeting=meeting)


def _first_place(reason: str) -> tuple[str, int]:
    if unset := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise EngineError(
            f"{reason}, but {unset[0]} is not set; give every rank the first one's host in "
            "MASTER_ADDR, and a free port of it in MASTER_PORT"
        )
    if not 0 < (port := whole_number("MASTER_PORT", 0, least=0)) < 1 << 16:
        raise EngineError(f"MASTER_PORT is {port}; set it to a free port, such as 29500")
    given = os.environ["MASTER_ADDR"]
    if not _HOST.fullmatch(host := given.strip().removeprefix("[").removesuffix("]")):
        raise EngineError(
            f"MASTER_ADDR is {given!r}; set it to one host's name or address, with no port. Under "
            "Slurm, that is the first line of `scontrol show hostnames`"
        )
    return host, port


def _job_name(size: int) -> str:
    """What all ranks have alike. Each of torchrun's hosts counts restarts for itself, and may be
    in an allocation of its own."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return os.environ["TORCHELASTIC_RUN_ID"]
    is_one_step = os.environ.get("SLURM_STEP_NUM_TASKS") == str(size)
    return os.environ.get("SLURM_JOB_ID", "") if is_one_step else ""
