"""What the engine does with an mpi4py that the user's program controls."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import mpi4py
mpi4py.rc.initialize = False
try:
    from mpi4py import MPI
except (ImportError, RuntimeError):
    raise SystemExit(77)
import engine
from engine import distributed
try:
    print(distributed.get_world_size())
except engine.DeviceError as error:
    print(error)
"""


@pytest.mark.parametrize(("launched", "expected"), [("1", "1\n"), ("2", "call MPI.Init()")])
def test_an_mpi_that_is_imported_but_not_started_is_not_called(launched, expected):
    pytest.importorskip("mpi4py")
    environment = os.environ | {"OMPI_COMM_WORLD_SIZE": launched}
    ended = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    if ended.returncode == 77:
        pytest.skip("there is no MPI library")
    assert expected in ended.stdout, ended.stderr
