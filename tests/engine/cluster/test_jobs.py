"""How processes find that they are a job, and what they do when one of them goes."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from engine import EngineError
from engine.base import launchers
from engine.runtime.group import rendezvous
from tests.engine.cluster.launching import free_port, launch

SRUN = "SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_ID=0 SLURM_PROCID="
MASTER = "MASTER_ADDR=first MASTER_PORT=29500"
TORCHRUN = f"TORCHELASTIC_RUN_ID=a {MASTER} RANK=9 WORLD_SIZE=16"


def launched(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(each.split("=") for each in variables.split()))
    rank, size, meeting = launchers.launch()
    return rank, size, meeting and meeting[:2]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, None)),
        ("SLURM_NTASKS=4 SLURM_PROCID=0", (0, 1, None)),  # sbatch
        (f"{SRUN}0 SLURM_PTY_PORT=1 PMI_SIZE=4", (0, 1, None)),  # srun --pty bash
        (f"{SRUN}0 SLURM_STEP_ID=4294967290 PMIX_RANK=0", (0, 1, None)),  # salloc
        (f"{SRUN}0 SLURM_PTY_PORT=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1", (1, 2, None)),
        (f"{SRUN}3 SLURM_PTY_PORT=1 PMIX_RANK=3", (3, 4, None)),  # srun, typed into such a shell
        (f"{SRUN}3 PMIX_RANK=3 RANK=3 WORLD_SIZE=4", (3, 4, None)),
        (f"{TORCHRUN} MASTER_ADDR=[fe80::1%ib0]", (9, 16, ("fe80::1%ib0", 29500))),
        (f"{SRUN}3 PMIX_RANK=3", (3, 4, None)),
        (f"{SRUN}3 {MASTER}", (3, 4, ("first", 29500))),
        (f"{SRUN}1 PMI_SIZE=4 {TORCHRUN}", (9, 16, ("first", 29500))),
        (f"{MASTER} RANK=0 WORLD_SIZE=1 MPI_LOCALNRANKS=2 PMI_RANK=1 PMI_SIZE=2", (1, 2, None)),
        ("WORLD_SIZE=8", (0, 1, None)),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, expected):
    assert launched(monkeypatch, variables) == expected


def test_of_tasks_that_cannot_meet_only_the_first_runs(monkeypatch):
    with pytest.warns(UserWarning, match="the first runs alone"):
        assert launched(monkeypatch, f"{SRUN}0") == (0, 1, None)
    with pytest.raises(EngineError, match=r"task 2 cannot reach.*--mpi=pmix"):
        launched(monkeypatch, f"{SRUN}2")


@pytest.mark.parametrize(
    ("task", "source", "size"), [(1, "/dev/pts/3", 1), (1, "pipe:[5]", 4), (0, "/dev/pts/3", 4)]
)
def test_a_shell_is_a_task_with_a_terminal_that_is_another_process(monkeypatch, task, source, size):
    monkeypatch.setattr(os, "readlink", lambda path: source)
    variables = f"{SRUN}0 PMIX_RANK=0 SLURM_PTY_PORT=1 SLURM_TASK_PID={os.getpid() + task}"
    assert launched(monkeypatch, variables) == (0, size, None)


def test_ranks_with_nowhere_to_meet_do_not_run_apart(monkeypatch):
    with pytest.raises(EngineError, match="WORLD_SIZE is 2, but MASTER_PORT is not set"):
        launched(monkeypatch, "RANK=1 WORLD_SIZE=2 MASTER_ADDR=first")


@pytest.mark.parametrize(
    "wrong",
    [
        *("RANK=16", "RANK=x", "MASTER_PORT=70000", "WORLD_SIZE=0", "MASTER_ADDR="),
        *("MASTER_ADDR=node[01-04]", "MASTER_ADDR=a,b", "MASTER_ADDR=first:29500"),
    ],
)
def test_a_variable_that_makes_no_sense_is_named(monkeypatch, wrong):
    with pytest.raises(EngineError, match=wrong.partition("=")[0]):
        launched(monkeypatch, f"{TORCHRUN} {wrong}")


BEGIN = """
import os, signal, sys, time
from engine import distributed
rank = distributed.get_rank()
distributed.barrier()
"""
GATHER = "print(distributed.all_gather_object(rank))"
FREEZE = f"rank == 1 and os.kill(os.getpid(), signal.SIGSTOP)\n{GATHER}"


def test_a_rank_that_dies_is_named_once():
    ended = launch(3, f"{BEGIN}rank == 1 and os.kill(os.getpid(), signal.SIGKILL)\n{GATHER}")
    assert (ended.codes, ended.out) == ([1, -9, 1], "")
    assert re.fullmatch(r"rank 1 on \S+ has died, so rank 2 on \S+ ends the job\n", ended.err)


def test_a_rank_of_another_job_is_told_so(monkeypatch):
    monkeypatch.setenv("ENGINE_TIMEOUT", "20")
    meeting = launchers.Meeting("127.0.0.1", free_port(), False, "ours", True)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(rendezvous.meet, meeting, 0, 2)
        with pytest.raises(EngineError, match=r"turned away.*a port of its own"):
            rendezvous.meet(meeting._replace(job="theirs"), 1, 2)
        for connection in (rendezvous.meet(meeting, 1, 2)[0], first.result()[1]):
            connection.close()


@pytest.mark.exhaustive
def test_ranks_meet_again_when_torchruns_hosts_count_restarts_differently():
    store = pytest.importorskip("torch.distributed").TCPStore("127.0.0.1", 0, is_master=True)
    torchrun = {"TORCHELASTIC_RUN_ID": "a", "TORCHELASTIC_USE_AGENT_STORE": True}
    apart = (
        "import os, time; rank = os.environ['RANK']; time.sleep(rank == '0')\n"
        "os.environ.update(TORCHELASTIC_RESTART_COUNT=rank, SLURM_JOB_ID=rank)"
    )
    for _ in range(2):  # The second time, the store has a port that is no longer open.
        ended = launch(2, apart + BEGIN + GATHER, MASTER_PORT=store.port, **torchrun)
        assert ended == ([0, 0], "[0, 1]\n" * 2, "")


@pytest.mark.exhaustive
def test_a_rank_that_is_only_busy_is_waited_for():
    ended = launch(2, f"{BEGIN}time.sleep(8 * rank)\n{GATHER}", ENGINE_TIMEOUT=5)
    assert ended == ([0, 0], "[0, 1]\n" * 2, "")


@pytest.mark.parametrize(
    ("lines", "setting", "message"),
    [
        (FREEZE, {"frozen": [1]}, r"rank 1 on \S+ has not been heard for 5 s"),
        (GATHER, {"absent": [1]}, "rank 1 of 3 did not join the job within 5 s"),
        (GATHER, {"absent": [0]}, "rank 2 cannot reach rank 0 within 5 s"),
        (f"rank == 1 and sys.exit(3)\n{GATHER}", {}, r"rank 1 on \S+ has ended, but"),
        (f"1 / (rank - 1)\n{GATHER}", {}, "ZeroDivisionError"),
    ],
    ids=["frozen", "absent", "no first", "exit", "error"],
)
@pytest.mark.exhaustive
def test_no_rank_waits_without_end(lines, setting, message):
    ended = launch(3, BEGIN + lines, ENGINE_TIMEOUT=5, **setting)
    assert all(ended.codes)
    assert re.search(message, ended.err), ended.err


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (FREEZE, "has not been heard for 5 s"),
        (f"rank and sys.exit(3)\n{GATHER}", "has ended, but"),
        ("from mpi4py import MPI; MPI.Finalize(); time.sleep(1)", ""),
    ],
    ids=["frozen", "exit", "finalize"],
)
@pytest.mark.exhaustive
def test_nor_does_one_under_mpi(lines, message):
    if not (shutil.which("mpirun") and find_spec("mpi4py")):
        pytest.skip("it needs mpirun and mpi4py")
    settings = {"ENGINE_TIMEOUT": "5", "MPIEXEC_TIMEOUT": "60"}
    command = ["mpirun", "-n", "2", sys.executable, "-c", BEGIN + lines]
    ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert (message in ended.stderr, bool(ended.returncode)) == (True, bool(message)), ended.stderr
    assert "TIMED OUT" not in ended.stdout + ended.stderr
