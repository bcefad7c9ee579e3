"""Groups of cards, through stand-ins for the driver and NCCL."""

import ctypes
import importlib.util
import itertools
import re
import threading
from pathlib import Path

import pytest

import engine
from engine import distributed
from engine.targets.nvidia.runtime.nccl import DTYPES, Config
from tests.engine.cluster import driver, nccl
from tests.engine.cluster.launching import ON_CARDS, launch
from tests.engine.test_sharding import train_beside_torch

_firsts = itertools.count(100, 4)


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """Gives the names of cards that no test has used, and NCCL. Faults go by their places."""

    def make(count, faults={}, has_nccl=True):  # noqa: B006
        first = next(_firsts)
        cuda = driver.install(range(first + count), monkeypatch.setattr)
        faults = {first + place: fault for place, fault in faults.items()}
        library = nccl.install(cuda, tmp_path if has_nccl else None, faults, monkeypatch.setattr)
        return [f"cuda:{first + n}" for n in range(count)], library

    yield make
    assert not driver.broken


def total(devices):
    return engine.ones(len(devices), 5).shard(devices, 0).realize().sum(0).tolist()


def test_every_exchange_along_both_axes(cluster):
    devices = distributed.mesh(cluster(4)[0], 2)
    whole = engine.arange(24.0).view(4, 6)
    x = whole.shard(devices, (0, 1)).realize()
    found = x.sum(), x.sum(0).shard(devices, 0), x.amax(1), x.shard(devices)
    engine.realize(*found)
    expected = whole.sum(), whole.sum(0), whole.amax(1), whole
    assert [y.tolist() for y in found] == [y.tolist() for y in expected]
    assert distributed.link_name(devices) == "NCCL 2.27.3"


@pytest.mark.parametrize("strategy", ["data", "fsdp"])
@pytest.mark.exhaustive
def test_training_while_exchanges_run(cluster, rng, monkeypatch, strategy):
    monkeypatch.setattr("engine.passes.sharding.localization.BUCKET_BYTES", 1)
    train_beside_torch(rng, cluster(2)[0], strategy, 6, timed=False)


def test_without_nccl_the_slow_link_is_named_with_the_remedy(cluster):
    devices, _ = cluster(2, has_nccl=False)
    with pytest.warns(UserWarning, match="far more slowly.*pip install nvidia-nccl"):
        assert total(devices) == [2] * 5
    assert distributed.link_name(devices) == "copies within the process"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("set-up", r"rank 1 \(cuda:\d+\) cannot set up NCCL: .*system error: as the stand-in"),
        ("silent set-up", r"rank 0 .* connecting to rank 1 has not ended within 1 s"),
        ("network", r"rank 1 \(cuda:\d+\): NCCL failed: remote process exited"),
        ("silent network", r"an exchange with rank \d has not ended within 1 s"),
    ],
)
def test_a_failure_is_an_error_that_names_the_rank(cluster, monkeypatch, fault, message):
    monkeypatch.setenv("ENGINE_TIMEOUT", "1" if "silent" in fault else "100")
    devices, library = cluster(2, {1: fault})
    before = set(threading.enumerate())
    with pytest.raises(engine.DeviceError, match=message):
        total(devices)
    for thread in set(threading.enumerate()) - before:  # the error may come before the abort ends
        if thread.name == "engine NCCL":
            thread.join()
    assert [each.is_aborted for each in library.communicators.values()] == [True, True]


def test_nothing_is_read_from_a_card_after_an_abort(cluster, monkeypatch):
    devices, library = cluster(2)
    x = engine.ones(2, 5).shard(devices, 0).realize()
    assert x.sum(0).tolist() == [2] * 5
    parts = x.shards()
    monkeypatch.setattr(engine.targets.registry.get(devices[1]), "run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.sum(0).tolist()
    assert all(each.is_aborted for each in library.communicators.values())
    with pytest.raises(engine.DeviceError, match=r"rank 1 .* division by zero"):
        parts[0].tolist()


def test_our_declarations_are_those_of_nccls_header():
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations if wheels else []
    headers = [x for folder in folders for x in Path(folder).glob("nccl/include/nccl.h")]
    text = re.sub(
        r"/\*.*?\*/", "", (headers or pytest.skip("NCCL is absent"))[0].read_text(), flags=re.S
    )
    body = re.search(r"struct ncclConfig_v\d+ \{(.*?)\}", text, re.S)[1]
    types = {"size_t": ctypes.c_size_t, "unsigned int": ctypes.c_uint, "int": ctypes.c_int}
    fields = [
        (name, types.get(kind, ctypes.c_char_p))
        for kind, name in re.findall(r"\s*(.*?) ?(\w+);", body)
    ]
    assert fields[: len(Config._fields_)] == list(Config._fields_)
    for name, number in DTYPES.items():
        assert re.search(rf"nccl{name.capitalize()}\s*= {number}\b", text)


SUM = """
import engine
from engine import distributed
devices = distributed.world_devices(f"cuda:{rank % len(library._cuda.cards)}")
x = engine.ones(2, 5).shard(devices, 0).realize()
"""


def on_ranks(tmp_path, lines, cards="range(2)", faults=None, folder="{!r}"):
    setting = {"cards": cards, "folder": folder.format(str(tmp_path)), "faults": faults or {}}
    return launch(2, ON_CARDS.format(**setting) + SUM + lines)


@pytest.mark.parametrize("cards", ["range(2)", "[rank]"])
@pytest.mark.exhaustive
def test_ranks_exchange_through_nccl(tmp_path, cards):
    lines = "print(x.sum().item(), distributed.link_name(devices), driver.broken)"
    assert on_ranks(tmp_path, lines, cards) == ([0, 0], "10.0 NCCL 2.27.3 []\n" * 2, "")


@pytest.mark.parametrize(
    ("lines", "setting", "message"),
    [
        ("(x.sum(0) if rank else x.sum()).tolist()", {}, "ranks 0 and 1 are computing different"),
        ("x.sum().item()", {"faults": {1: "set-up"}}, "rank 1 on .* cannot set up NCCL"),
        ("x.sum().item()", {"faults": {1: "network"}}, "rank 1 on .*: NCCL failed"),
        (
            "x.sum().item()",
            {"cards": "[rank]", "faults": dict.fromkeys((0, 1), "hidden cards")},
            "sees only its own cards.*srun --ntasks-per-node 2 --gpus-per-node 2",
        ),
    ],
    ids=["different", "set-up", "network", "hidden cards"],
)
@pytest.mark.exhaustive
def test_a_failure_ends_all_ranks(tmp_path, lines, setting, message):
    ended = on_ranks(tmp_path, lines, **setting)
    assert ended.codes == [1, 1]
    assert re.search(message, ended.err), ended.err


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.exhaustive
def test_an_abort_that_hangs_ends_the_process(tmp_path, count):
    faults = dict.fromkeys((0, 1), "endless abort")
    script = ON_CARDS.format(cards="range(2)", folder=repr(str(tmp_path)), faults=faults)
    script += SUM if count == 2 else "import engine\nx = engine.ones(2).shard('cuda:0,cuda:1', 0)\n"
    script += "engine.targets.nvidia.runtime.links._ABORT_SECONDS = 0.3\n"
    script = f"import engine.targets.nvidia.runtime.links\n{script}"
    ended = launch(count, f"{script}x.realize().sum().item()", ENGINE_TIMEOUT=4)
    assert ended.codes == [1] * count
    assert re.search("has not ended within 4 s.*does not let go", ended.err), ended.err


@pytest.mark.parametrize(
    ("setting", "lack"),
    [({"folder": "None if rank else {!r}"}, "no NCCL"), ({"cards": "[0]"}, "the same card as")],
)
@pytest.mark.exhaustive
def test_if_one_rank_cannot_use_nccl_all_go_without(tmp_path, setting, lack):
    lines = "print(x.sum().item(), distributed.link_name(devices))"
    ended = on_ranks(tmp_path, lines, **setting)
    assert ended.out == "10.0 TCP through host memory\n" * 2
    assert len(re.findall(f"rank 1 on .* has {lack}", ended.err)) == 1
