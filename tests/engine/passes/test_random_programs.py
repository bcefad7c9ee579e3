"""A seeded slice of scripts/fuzz, and proof that it sees faults."""

import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from engine.base.opcodes import Op
from engine.frontend.repeats import forget_plans
from engine.passes import graph
from fuzzing.checking import Checker, Outcome, trials
from fuzzing.loops import failing_modes
from fuzzing.native import Invalid, Native
from fuzzing.program import MODES, Input, Kind, Program, Setting, Step, script
from fuzzing.reference import Reference
from fuzzing.shrinking import shrink
from fuzzing.worker import Worker

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, on odd shapes


def assert_passes(seed, device, modes, max_elements):
    checker = Checker()
    program, _ = checker.generate(seed, max_elements)
    for setting, outcome in trials(program, device, modes, checker.check):
        assert not outcome.symptom, f"{setting}: {outcome.details}\n{script(program, setting)}"


@pytest.mark.parametrize("number", range(10))
def test_each_mode_and_variant(device, rng, number):
    assert_passes(int(rng.integers(10**9)), device, MODES, 150_000)


@pytest.mark.parametrize("number", range(2))
def test_on_opencl(opencl, rng, number):
    assert_passes(int(rng.integers(10**9)), opencl, ["jit"], 6000)


def test_a_loop_that_changes(rng):
    assert not failing_modes(int(rng.integers(10**9)), "cpu")


def test_a_stale_trace_is_a_finding(monkeypatch):
    monkeypatch.setattr("engine.frontend.snapshot.Snapshot.holds", lambda self: True)
    assert failing_modes(0, "cpu") == ["jit"]


@pytest.fixture
def wrong_maximum(monkeypatch, tmp_path):
    """The compiler takes the minimum where a reduction asks for the maximum."""
    rewrite = graph.simplified

    def faulty(node):
        if node.op is Op.REDUCE and node.arg.combine is Op.MAX:
            return node.sources[0].derive(Op.REDUCE, node.arg._replace(combine=Op.MIN), node.shape)
        return rewrite(node)

    monkeypatch.setenv("ENGINE_CACHE", str(tmp_path))
    monkeypatch.setattr(graph, "simplified", faulty)
    yield
    forget_plans()


def test_a_planted_fault_is_found_and_shrunk(wrong_maximum):
    checker, setting = Checker(), Setting("cpu")

    def fails(program):
        return checker.check(program, setting).symptom == "wrong result"

    programs = (checker.generate(seed, 600)[0] for seed in range(200))
    found = next(each for each in programs if len(each.steps) >= 6 and fails(each))
    small = shrink(found, fails, seconds=600)
    assert len(small.steps) <= 2 and len(small.turns) == 1 and fails(small)


def one_input(shape, *steps):
    steps = tuple(Step(f"v{n}", text, kind) for n, (text, kind) in enumerate(steps))
    return Program((Input("x0", shape, "float32", "uniform"),), steps, (steps[-1].name,))


def test_the_tolerance_is_tight_away_from_a_discontinuity():
    reference = Reference(one_input((50, 40), ("x0.sin()", Kind.APPROXIMATE)))
    (result,) = reference.native
    assert reference.difference([result * (1 + 2e-7)]) is None
    result = result.clone()
    result[7, 3] += 2e-5
    assert "wrong in 1 of 2000 elements: at (7, 3)" in reference.difference([result])


def test_either_side_of_a_discontinuity_is_right():
    ones = "x0.sin() ** 2 + x0.cos() ** 2", Kind.APPROXIMATE
    reference = Reference(one_input((500,), ones, ("v0.floor()", Kind.EXACT)))
    (result,) = reference.native
    assert reference.difference([1 - result]) is None
    assert reference.difference([result + 9])


@pytest.mark.exhaustive
def test_a_saved_script_runs(tmp_path):
    path = tmp_path / "failure.py"
    path.write_text(script(one_input((3,), ("x0 * 0 + 7", Kind.ROUNDED)), Setting("cpu", "jit")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([".", "scripts"])}
    printed = subprocess.check_output([sys.executable, path], cwd=ROOT, env=environment, text=True)
    assert printed.count("[7., 7., 7.]") == 2


class Fragile(Checker):
    def check(self, program, setting):
        if setting.variant == 1:
            os._exit(70)
        time.sleep(3600 * (setting.variant == 2))
        return Outcome()


@pytest.mark.exhaustive
def test_a_crash_and_a_hang_are_findings():
    with closing(Worker(2, Fragile)) as worker:
        symptoms = [worker.check(None, Setting("cpu", variant=n)).symptom for n in (1, 0, 2)]
    assert symptoms == ["died with status 70", "", "hung"]


def test_a_write_is_refused_where_only_a_layout_decides_whether_it_has_an_alias():
    native = Native(special=False)
    native.load(Input("x0", (2, 3), "float32", "uniform"), 0)
    native.execute(Step("v0", "x0.permute([1, 0])", Kind.VIEW))
    native.execute(Step("v1", "v0 + 1", Kind.ROUNDED))
    native.execute(Step("v2", "v1 + 1", Kind.ROUNDED))
    native.execute(Step("v3", "v2.reshape([6])", Kind.VIEW))
    with pytest.raises(Invalid, match="alias"):
        native.execute(Step(None, "v3.add_(1)", Kind.ROUNDED, target="v3"))
