"""`zoo train` on real MPI ranks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.zoo.devices.conftest import LATER, ROOT, assert_same_losses, losses, spread
from tests.zoo.images.conftest import write_photos
from zoo.base.errors import ZooError
from zoo.data.images.folders import list_images
from zoo.data.images.loader import Framing, TrainingImages
from zoo.data.workers import shared_workers
from zoo.devices import hardware, ranks


def agree(mpirun, trained, recipes, recipe, count, strategy):
    outcome = mpirun(count, "train", recipes / f"{recipe}.toml", "--strategy", strategy, "--json")
    one, expected = trained(recipe)
    assert (outcome.json["devices"], outcome.err.count("Training ")) == (count, 1)
    assert os.listdir("runs") == [recipe]
    assert_same_losses(Path("runs", recipe), one, LATER[recipe])
    assert outcome.json["val_loss"] == pytest.approx(expected["val_loss"], abs=LATER[recipe])


@pytest.fixture
def compiled(mpirun, trained):
    """Two devices of this process compile the ranks' kernels once, where each rank would."""
    return lambda recipe: trained(recipe, *spread("cpu", 2, "data"))


@pytest.mark.exhaustive
def test_ranks_have_one_devices_losses(mpirun, trained, recipes, compiled):
    compiled("cifar")
    agree(mpirun, trained, recipes, "cifar", 2, "data")


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    "run", ["cifar data", "cifar fsdp", "llama data", "llama fsdp", "llama tensor"]
)
@pytest.mark.exhaustive
def test_every_strategy_on_ranks(mpirun, trained, recipes, run, count):
    agree(mpirun, trained, recipes, run.split()[0], count, run.split()[1])


@pytest.mark.parametrize("strategy", ["fsdp", "tensor"])
@pytest.mark.exhaustive
def test_adapters_and_samples_on_ranks(mpirun, trained, recipes, strategy):
    flags = "--from", trained("llama")[0], "--lora=2", "--set=eval.samples=1"
    one, expected = trained("llama", *flags, "--steps=4")
    arguments = "train", recipes / "llama.toml", *flags, "--strategy", strategy, "--out=run"
    stop = "after_step(2, lambda _: signal.raise_signal(signal.SIGINT))"
    assert mpirun(2, *arguments, "--steps=4", "--profile", lines=stop).code == 130
    assert mpirun(2, *arguments, "--resume", "--json").json["sample"] == expected["sample"]
    assert_same_losses(Path("run"), one)


@pytest.mark.exhaustive
def test_a_signal_to_one_rank_stops_all_and_the_run_resumes(mpirun, trained, recipes, compiled):
    compiled("llama")
    lines = "rank and after_step(7, lambda _: [signal.raise_signal(signal.SIGTERM) for _ in 'ab'])"
    stopped = mpirun(2, "train", recipes / "llama.toml", "--out=run", lines=lines)
    assert stopped.code == 143
    assert stopped.err.count("stopped by SIGTERM at step 7") == 1
    assert "mpirun -n 2 zoo train --resume --out run" in stopped.err
    Path("elsewhere").mkdir()
    apart = mpirun(2, "train", "--resume", "--out=run", lines="rank and os.chdir('elsewhere')")
    assert apart.refused("rank 1 on", "shared file system")
    assert mpirun(2, "train", "--resume", "--out=run").code == 0
    assert_same_losses(Path("run"), trained("llama")[0])


FAULTS = {
    "error": (
        "def fail(trainer): raise ZooError('its disk is gone.')\n"
        "from zoo.train import job; job.DEFERENCE_SECONDS = 0\n"
        "rank == 1 and after_step(7, fail)",
        "its disk is gone",
    ),
    "full disk": (
        "full = lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))\n"
        "rank == 0 and after_step(7, full)",
        "cannot write run/checkpoints/step-",
    ),
    "NaN": (
        "after_step(7, lambda trainer: trainer.model.norm.weight.data.mul_(float('nan')))",
        "diverged at step 8",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.exhaustive
def test_a_fault_ends_the_whole_job_and_is_told_once(mpirun, recipes, fault):
    lines, phrase = FAULTS[fault]
    flags = "--out=run", "--checkpoint-every=5"
    ended = mpirun(2, "train", recipes / "llama.toml", *flags, lines=lines)
    assert (ended.code != 0, ended.err.count(phrase)) == (True, 1)
    assert "Traceback" not in ended.err
    assert os.listdir("run/checkpoints") == ["step-00000005.safetensors"]
    assert len(losses(Path("run"))) >= 5


def test_a_rank_decodes_only_its_own_pictures():
    workers = shared_workers(2)
    files = list_images(write_photos(Path("photos").absolute(), 2), workers)

    def batch(rows):
        return TrainingImages(files, Framing(8, least_area=0.3), workers, 0, 6, 1, rows).batch(0, 0)

    whole, shares = batch(None), [batch(rows) for rows in (range(4), range(4, 6), range(6, 6))]
    assert [len(pixels) for pixels, _ in shares] == [4, 2, 0]
    for expected, parts in zip(whole, zip(*shares, strict=True), strict=True):
        np.testing.assert_array_equal(np.concatenate(parts), expected)


@pytest.mark.parametrize(
    ("seen", "device", "expected"),
    [
        ("abcd abcd abcd", "auto", "cuda:2"),
        ("a b c", "auto", "cuda:0"),  # srun --gpus-per-task=1
        ("a a a", "auto", "cuda:0"),
        ("ab cd ab cd", "auto", "cuda:1"),  # srun --gpu-bind=closest
        ("abc bc abc", "cuda:2", "cuda:2"),  # --device cuda:$LOCAL_RANK
        ("ad abcd", "cuda:0,cuda:3", "cuda:3"),
        ("ab ab ab", "auto", "rank 2 on .* has only 2 devices"),
        ("a - b", "auto", "rank 1 on .* would compute on cpu, and rank 0 on cuda"),
    ],
)
def test_the_last_rank_takes_a_card_of_its_own(monkeypatch, seen, device, expected):
    *others, own = seen.split()
    facts = [("host", "cpu" if cards == "-" else "cuda", list(cards)) for cards in others]
    monkeypatch.setattr("engine.cuda.device_count", lambda: len(own))
    monkeypatch.setattr("engine.devices", lambda: [f"cuda:{n}" for n in range(len(own))])
    monkeypatch.setattr("engine.distributed.hardware_id", lambda name: own[int(name[-1])])
    monkeypatch.setattr("engine.distributed.all_gather_object", lambda last: [*facts, last])
    monkeypatch.setattr("engine.distributed.get_rank", lambda: len(others))
    monkeypatch.setattr("engine.distributed.world_devices", lambda name: [name])
    monkeypatch.setattr(ranks, "core_sharers", lambda: 1)
    if expected.startswith("cuda"):
        assert hardware.job_placement(device, "data").device == expected
    else:
        with pytest.raises(ZooError, match=expected):
            hardware.job_placement(device, "data")


@pytest.mark.parametrize(("given", "expected"), [("", "4"), ("5", "5")])
def test_a_hosts_ranks_share_its_cores(monkeypatch, given, expected):
    monkeypatch.setenv("ENGINE_THREADS", given)
    monkeypatch.setattr("engine.device_info", lambda _: {"threads": "13"})
    monkeypatch.setattr(ranks, "core_sharers", lambda: 3)
    ranks.share_cores()
    assert os.environ["ENGINE_THREADS"] == expected


@pytest.mark.exhaustive
def test_two_hosts_train_fail_and_resume(mpirun, recipes):
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("network namespaces need root and iproute2")
    command = [ROOT / "scripts" / "two-hosts", recipes / "cifar.toml", "--steps=400"]
    settings = {"PYTHON": sys.executable}
    ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    print(ended.stdout)
    assert ended.returncode == 0, ended.stderr
