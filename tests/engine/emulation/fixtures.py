"""The emulated cards, for the length of one test."""

from collections import OrderedDict

import pytest

from engine.frontend import repeats
from engine.passes import plans
from engine.targets import registry
from tests.engine.emulation import device

CARDS = {"sm_80": "emulated:0", "sm_90": "emulated:1", "sm_75": "emulated:2", "sm_89": "emulated:3"}


def install(monkeypatch, cache_folder):
    """Plans name kernels that this process alone has, so they go to caches of their own."""
    monkeypatch.setitem(registry.BACKENDS, "emulated", "tests.engine.emulation")
    monkeypatch.setenv("ENGINE_CACHE", str(cache_folder))
    monkeypatch.setattr(plans, "_known", OrderedDict())
    monkeypatch.setattr(repeats, "_own", repeats._Known())
    monkeypatch.setattr(device, "kernels", {})


@pytest.fixture(params=["sm_80", "sm_90"])
def card(request, monkeypatch, tmp_path):
    """The name of each emulated card in turn. A test asks for Turing or Ada by name."""
    install(monkeypatch, tmp_path / "cache")
    yield CARDS[request.param]
    registry.canonical.cache_clear()
