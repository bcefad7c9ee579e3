"""Several ranks through NCCL itself, on one card. Each says that it is a host of its own.

So they exchange over loopback sockets, and take turns on the card. No time means anything.
"""

import os
import re
from pathlib import Path

import pytest

import engine
from engine import distributed
from tests.engine.cluster.launching import launch
from tests.zoo.devices.conftest import assert_same_losses

pytestmark = pytest.mark.exhaustive

OWN_CARD = """
import os
from engine.targets.nvidia.runtime.device import CudaDevice
CudaDevice.uuid = lambda self: os.environ["RANK"].encode()
"""
OWN_HOST = f"{OWN_CARD}os.environ['NCCL_HOSTID'] = 'host' + os.environ['RANK']\n"
SUM = """
import time, engine
from engine import distributed
x = engine.ones(2, 5).shard(distributed.world_devices("cuda:0"), 0).realize()
print(x.sum().item(), flush=True)
"""
STALL = """
from engine.targets.nvidia.runtime.links import NcclLink
if distributed.get_rank():
    NcclLink.start = lambda *_: time.sleep(60)
os.environ["ENGINE_TIMEOUT"] = "2"
x.sum().item()
"""


@pytest.fixture(autouse=True)
def _over_loopback(monkeypatch):
    if not (engine.cuda.is_available() and re.match(r"NCCL \d", distributed.nccl_status())):
        pytest.skip("it needs an NVIDIA card and NCCL")
    settings = {"SOCKET_IFNAME": "lo", "NET": "Socket", "MAX_NCHANNELS": "2", "RAS_ENABLE": "0"}
    for name, value in settings.items():
        monkeypatch.setenv(f"NCCL_{name}", value)
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first)


def test_the_doctor_passes(on_ranks):
    small = "from zoo.devices import exchanges; exchanges.CARD_VALUES = 1 << 18"
    facts = on_ranks(2, "doctor", "--device=cuda", "--json", lines=OWN_HOST + small).json
    assert facts["link"] == distributed.nccl_status()
    assert [each["passed"] for each in facts["exchanges"].values()] == [True] * 4


def test_two_by_two_has_one_devices_losses(on_ranks, trained, recipes):
    step = "--steps=4", "--accumulate=2"
    mesh = "--strategy=fsdp", "--tensor-parallel=2", "--device=cuda"
    flags = *step, *mesh, "--dtype=fp32", "--set=train.peak_tflops=1", "--out=run", "--json"
    outcome = on_ranks(4, "train", recipes / "llama.toml", *flags, lines=OWN_HOST)
    assert outcome.json["link"] == distributed.nccl_status()
    assert_same_losses(Path("run"), trained("llama", *step)[0])


def test_a_set_up_that_nccl_refuses_is_an_error():
    ended = launch(2, OWN_CARD + SUM)
    assert ended.codes == [1, 1]
    assert re.search("rank . on .* cannot set up NCCL", ended.err), ended.err


def test_an_exchange_that_stands_still_is_aborted():
    ended = launch(2, OWN_HOST + SUM + STALL)
    assert (ended.codes, ended.out) == ([1, 1], "10.0\n" * 2), ended.err
    assert "with rank 1 has not ended within 2 s" in ended.err
