"""A seeded slice of PyTorch's operator database, and the manual's list of what it has beyond us."""

import random

import pytest
import torch

import engine
from tests.engine.ops import database


def _slice(count):
    names = sorted(database.operators())
    random.Random(0).shuffle(names)
    found = (x for x in names if database.function_in(engine, database.operators()[x].name))
    return [next(found) for _ in range(count)]


@pytest.mark.parametrize("count", [6, pytest.param(30, marks=pytest.mark.exhaustive)])
def test_a_slice_agrees(count):
    verdicts = {name: database.verdict(name, 1) for name in _slice(count)}
    assert {name: x for name, x in verdicts.items() if x[0] != "passed"} == {}


def test_a_wrong_value_and_a_wrong_gradient_are_found(monkeypatch):
    monkeypatch.setattr(engine, "neg", lambda x: x + 0)
    monkeypatch.setattr(engine, "square", lambda x: x * x.detach())
    assert [database.verdict(name, 1)[0] for name in ("neg", "square")] == ["wrong", "wrong"]


@pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="the list is of PyTorch 2.14")
def test_the_manual_lists_what_is_missing():
    assert database.MANUAL.read_text("utf-8") == database.missing_page()
