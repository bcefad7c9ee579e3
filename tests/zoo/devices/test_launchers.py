"""`zoo train` and `zoo doctor` as each launcher starts them."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from engine.base.settings import cache_folder
from tests.engine.cluster.launching import ON_CARDS, free_port
from tests.zoo.conftest import Outcome
from tests.zoo.devices.conftest import assert_same_losses

EXCHANGES = ["all-reduce", "reduce-scatter", "all-gather", "send and receive"]
SMALL = "from zoo.devices import exchanges; exchanges.CARD_VALUES = 1000"


def test_the_doctor_checks_and_times_each_exchange(zoo, monkeypatch):
    monkeypatch.setattr("zoo.devices.exchanges.HOST_VALUES", 1000)
    facts = zoo("doctor", "--devices=2", "--device=cpu", "--json").json
    assert (facts["link"], list(facts["exchanges"])) == ("copies within the process", EXCHANGES)
    assert all(x["passed"] and x["bytes_per_second"] > 0 for x in facts["exchanges"].values())
    assert zoo("doctor", "--devices=100000").refused("has only")


def on_cards(tmp_path, faults):
    return ON_CARDS.format(cards="range(2)", folder=repr(str(tmp_path)), faults=faults) + SMALL


@pytest.mark.exhaustive
def test_the_doctor_on_ranks_with_nccl(on_ranks, tmp_path):
    sound = on_ranks(2, "doctor", "--devices=2", lines=on_cards(tmp_path, {}))
    assert (sound.code, sound.out.count("NCCL 2.27.3"), sound.out.count("passed,")) == (0, 1, 4)
    faulty = on_ranks(2, "doctor", lines=on_cards(tmp_path, {1: "bits"}))
    assert (faulty.code, faulty.err.count("all-reduce gave wrong values on rank 1.")) == (1, 1)


@pytest.mark.exhaustive
def test_ranks_train_through_nccl(on_ranks, trained, recipes, tmp_path):
    flags = "--device=cuda", "--dtype=fp32", "--strategy=fsdp", "--out=run", "--json"
    lines = on_cards(tmp_path, {})
    outcome = on_ranks(
        2, "train", recipes / "llama.toml", *flags, "--set=train.peak_tflops=1", lines=lines
    )
    assert outcome.json["link"] == "NCCL 2.27.3"
    assert_same_losses(Path("run"), trained("llama")[0])


@pytest.mark.skipif(not find_spec("torch"), reason="torchrun comes with PyTorch")
@pytest.mark.exhaustive
def test_torchrun_starts_one_job(trained, recipes):
    launcher = "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    command = [
        sys.executable,
        "-m",
        *launcher,
        "-m",
        "zoo",
        "train",
        recipes / "llama.toml",
        "--json",
    ]
    settings = {"XDG_CACHE_HOME": str(recipes), "ENGINE_CACHE": str(cache_folder())}
    ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert (json.loads(ended.stdout)["devices"], os.listdir("runs")) == (2, ["llama"])
    assert_same_losses(Path("runs/llama"), trained("llama")[0])


def test_a_dry_run_under_srun_joins_no_job(zoo, recipes, monkeypatch):
    monkeypatch.setattr("engine.runtime.group.job._is_alone", False)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    for name, value in {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "PMI_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert zoo("train", recipes / "llama.toml", "--dry-run", "--json").json["devices"] == 2
    monkeypatch.setenv("SLURM_PROCID", "1")
    assert zoo("train", recipes / "llama.toml", "--dry-run") == Outcome(0, "", "")
