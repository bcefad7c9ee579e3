"""Options and fixtures of the whole suite."""

import gc
import os
import zlib

import numpy as np
import pytest

import engine
from engine.frontend.repeats import forget_plans
from engine.frontend.tracer import Tracer

# Fixtures that give the devices whose drivers compile slowly, and their kinds.
_SLOW = {"opencl": ("opencl",), "vulkan": ("vulkan",), "portable": ("opencl", "vulkan")}


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        metavar="NAME",
        help="test only this device, such as cpu or opencl:0 (default: every usable one, but "
        "OpenCL and Vulkan only in the tests that ask for them, as their drivers compile slowly)",
    )
    parser.addoption(
        "--rounds",
        type=int,
        default=1,
        metavar="N",
        help="run each randomized test N times, with other shapes and values",
    )
    parser.addoption(
        "--hub", action="store_true", help="also test published models, which are downloaded"
    )
    parser.addoption("--exhaustive", action="store_true", help="also run the tests so marked")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[x for x in items if "exhaustive" in x.keywords])
        items[:] = [item for item in items if "exhaustive" not in item.keywords]


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: too slow for the default run")
    # Child processes import this checkout, from whatever folder.
    paths = str(config.rootpath), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # Workers fill the cores already, and threads that wait by spinning would take each other's.
    if "PYTEST_XDIST_WORKER" in os.environ:
        for name in ("ENGINE_THREADS", "OMP_NUM_THREADS"):
            os.environ.setdefault(name, "1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except engine.EngineError as error:
        if "has no float64" in str(error):  # as on a Mac
            pytest.skip(str(error))
        raise


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)  # Tracing makes many objects, and few that are in cycles.


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Or each collection would walk all of PyTorch, and all the plans of earlier modules."""
    yield
    forget_plans()  # The sizes that one module met must not decide which plans the next one gets.
    gc.collect()
    gc.freeze()


def _devices(config):
    chosen = config.getoption("device")
    if not chosen:
        return engine.devices()
    try:
        return [str(engine.empty(0, device=name).device) for name in chosen]
    except engine.DeviceError as error:
        raise pytest.UsageError(f"--device: {error}") from None


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    own = {name.strip() for mark in marks for name in _names(mark.args[0])}
    if "device" in metafunc.fixturenames and "device" not in own:
        names = _devices(metafunc.config)
        if not metafunc.config.getoption("device"):
            names = [name for name in names if not name.startswith(_SLOW["portable"])]
        metafunc.parametrize("device", names, indirect=True)
    for fixture in _SLOW.keys() & metafunc.fixturenames:
        names = [name for name in _devices(metafunc.config) if name.startswith(_SLOW[fixture])]
        metafunc.parametrize(fixture, names, indirect=True)
    if "rng" in metafunc.fixturenames and (rounds := metafunc.config.getoption("rounds")) > 1:
        metafunc.parametrize("round_number", range(rounds))


def _names(argument):
    return argument.split(",") if isinstance(argument, str) else argument


@pytest.fixture
def device(request):
    """The name of each device in turn."""
    return request.param


@pytest.fixture
def opencl(request):
    """The name of each OpenCL device. Tests that take this are the slice that a default run has."""
    return request.param


@pytest.fixture
def vulkan(request):
    """Likewise, of each Vulkan device."""
    return request.param


@pytest.fixture
def portable(request):
    """Likewise, of both kinds."""
    return request.param


@pytest.fixture
def cold(monkeypatch, tmp_path):
    """An empty disk cache. Without it, an earlier run's kernels would hide needless compiles."""
    monkeypatch.setenv("ENGINE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def round_number():
    return 0


@pytest.fixture
def rng(request, round_number):
    """A NumPy generator, seeded by the test's name and the round."""
    return np.random.default_rng([zlib.crc32(request.node.name.encode()), round_number])


@pytest.fixture
def traces(monkeypatch):
    """Gains an entry whenever `jit` runs a function's Python."""
    made, record = [], Tracer.record
    monkeypatch.setattr(Tracer, "record", lambda *given: made.append(None) or record(*given))
    return made
