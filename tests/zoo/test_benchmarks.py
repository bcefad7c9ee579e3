"""That scripts/bench runs, and notices when the contenders disagree. Its times are not judged."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.command import run_workload
from benchmarks.race import Contender, Options, race
from benchmarks.tables import print_race

OPTIONS = Options("cpu", "fp32", 1, compiled=False, batch_size=8, sizes=[(17, 9, 33)], kernels=0)


@pytest.mark.parametrize("name", ["gemm", "mnist"])
@pytest.mark.exhaustive
def test_a_workload_agrees_with_pytorch(name, capsys):
    assert run_workload(name, OPTIONS)
    assert " ok" in capsys.readouterr().out


@pytest.mark.parametrize("wrong", [1.1, np.nan])
def test_a_wrong_result_fails_the_race(wrong, capsys):
    contenders = [Contender("zoo", lambda: wrong), Contender("numpy", lambda: 1.0)]
    race(contenders, OPTIONS)
    assert not print_race("constants", contenders, tolerance=0.01)
    assert "DISAGREES" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_the_loader_agrees_with_pytorchs(capsys):
    assert run_workload("loader", replace(OPTIONS, batch_size=64))
    assert "10,240" in capsys.readouterr().out or sys.platform != "linux"
