"""`zoo train` and `zoo doctor` as each launcher starts them."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import zoo as library
from engine.base.settings import cache_folder
from tests.engine.cluster.launching import ON_CARDS, free_port
from tests.zoo.conftest import Outcome
from tests.zoo.devices.conftest import RANK, assert_same_losses
from tests.zoo.text.texts import TEXT, write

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


@pytest.mark.exhaustive
def test_a_rank_opens_no_card_but_its_own(on_ranks, trained, hub_server, tmp_path):
    library.save(library.load(run := trained("llama")[0]), "base", library.load_tokenizer(run))
    hub_server.models["some/base"] = {x.name: x.read_bytes() for x in Path("base").iterdir()}
    write(Path("text.txt"), TEXT)
    lines = (
        on_cards(tmp_path, {})
        + "\nimport atexit; atexit.register(lambda: print(library._cuda.opened))"
    )
    flags = "--from=some/base", "--data=text.txt", "--steps=1", "--context=16", "--dtype=fp32"
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{hub_server.server_port}", "HF_HUB_OFFLINE": 0}
    hub |= {"HF_HOME": tmp_path / "home", "HF_HUB_DISABLE_TELEMETRY": 1}
    quick = "--set=train.peak_tflops=1", "--set=eval.samples=0", "--device=cuda"
    outcome = on_ranks(
        2, "train", "sft", *flags, *quick, lines=lines, HF_HUB_CACHE=tmp_path / "hub", **hub
    )
    assert (outcome.code, outcome.out.split()[-2:]) == (0, ["{0}", "{1}"]), outcome.err


@pytest.mark.exhaustive
def test_a_job_that_torchrun_restarts_resumes(trained, recipes):
    once = "os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and rank == 1"
    lines = f"{once} and after_step(12, lambda _: os.kill(os.getpid(), signal.SIGKILL))"
    write(Path("rank.py"), RANK.format(cache=str(recipes / "cache"), lines=lines))
    pytest.importorskip("torch")
    place = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    launcher = "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", *place
    flags = "--strategy=fsdp", "--checkpoint-every=10", "--out=run"
    command = [sys.executable, "-m", *launcher, "rank.py", "train", recipes / "llama.toml", *flags]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, "Resuming at step 1" in ended.stderr) == (0, True), ended.stderr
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
