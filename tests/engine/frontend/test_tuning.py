"""Tuning picks by measurement, refuses wrong or slower templates, and measures only once."""

import itertools
import json

import pytest

import engine
import engine.nn.functional as F
from engine import nn
from engine.frontend import tuning
from engine.frontend.modes import modes
from engine.targets.cpu.kernels.gemm import Gemm


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Real trials with made-up times, which a test sets as a function of the options."""
    monkeypatch.setenv("ENGINE_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    trial, seen = tuning._trial, []

    def install(seconds):
        def timed(flat, options, *rest):
            seen.append(options)
            return seconds(options), trial(flat, options, *rest)[1]

        monkeypatch.setattr(tuning, "_trial", timed)
        return seen

    return install


def chosen(monkeypatch, rows=40):
    """The variants that a tuned update uses. It must also leave the state as a plain one does."""
    state, w = engine.ones(rows, 48).realize(), engine.full((48, 48), 1 / 24).realize()
    jobs, tune = [], tuning.tune_job
    monkeypatch.setattr(
        "engine.frontend.replay.tune_job", lambda job, x: (jobs.append(job), tune(job, x))
    )
    with engine.tune():
        engine.jit(lambda: state.add_(state @ w).sum())()
    return [choice for _, choice in jobs[0].planner.options.variants], state[0, 0].item()


def test_the_fastest_is_used_and_remembered(clock, monkeypatch):
    seen = clock(lambda options: 0.5 if options.variant == 1 or options.variants else 1)
    assert chosen(monkeypatch) == ([1], pytest.approx(3))
    seen.clear()
    assert (chosen(monkeypatch)[0], seen) == ([1], [])


def test_a_winner_that_slows_the_whole_step_is_dropped(clock, monkeypatch):
    clock(lambda options: 0.5 if options.variant == 1 else 2 if options.variants else 1)
    assert chosen(monkeypatch) == ([], pytest.approx(3))


def test_a_fast_but_wrong_template_is_refused(clock, monkeypatch):
    clock(lambda options: 0.5 if options.variant == 1 or options.variants else 1)
    emit, made = Gemm.emit, []

    def faulty(self, k, operands, epilogue):
        made.append(self.tile)
        factor = 1.0 if self.tile == made[0] else 1.01
        emit(
            self, k, operands, lambda row, column, sums, n: epilogue(row, column, sums * factor, n)
        )

    monkeypatch.setattr(Gemm, "emit", faulty)
    with pytest.warns(UserWarning, match="disagrees with the default"):
        assert chosen(monkeypatch, rows=41) == ([], pytest.approx(3))


def test_real_measurements_keep_the_result(device):
    x, w = engine.randn(8, 16, 9, 9, device=device), engine.randn(32, 16, 3, 3, device=device)
    with engine.tune():
        result = engine.jit(F.conv2d)(x, w)
    assert not modes.tuning
    assert engine.allclose(result, F.conv2d(x, w), atol=1e-4)


def test_a_trace_names_kernels_after_their_modules(device, tmp_path):
    model = nn.Sequential(nn.Linear(32, 32), nn.Sequential(nn.LayerNorm(32))).to(device)
    x = engine.randn(64, 32, device=device)
    with engine.profile(trace=tmp_path / "trace.json") as profile:
        engine.jit(lambda: model(x).square().sum().backward())()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert len(spans) == profile.kernels
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(spans))
    for name in ("Sequential.0:", "Sequential.1.0", "Sequential.0 backward"):
        assert any(name in span["name"] for span in spans), name


def test_debug_levels_show_rates_and_then_source(monkeypatch, capsys):
    for level, size in ((1, 77), (2, 78)):
        monkeypatch.setenv("ENGINE_DEBUG", str(level))
        engine.arange(size).sin().realize()
        shown = capsys.readouterr().err
        assert f"map {size}" in shown
        assert "GFLOP/s" in shown
        assert ("define" in shown) == (level == 2)
