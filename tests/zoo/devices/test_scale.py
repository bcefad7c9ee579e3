"""Meshes, experts and accumulated batches; checkpoints in parts; and what a rank holds."""

import json
import os
import shutil
from pathlib import Path

import pytest

import engine
from tests.zoo.devices.conftest import assert_same_losses, losses
from zoo import hub
from zoo.config.overrides import Overrides
from zoo.devices.placement import Placement
from zoo.models import Llama, LlamaConfig
from zoo.runs import checkpoint
from zoo.tokenizer import Tokenizer
from zoo.train.launch import plan

MESH = "--strategy=fsdp", "--tensor-parallel=2"


@pytest.mark.parametrize(
    "run",
    [
        "llama --strategy=fsdp --tensor-parallel=2 --devices=4",
        "llama --strategy=data --tensor-parallel=4 --devices=8",
        "gpt2 --strategy=fsdp --tensor-parallel=2 --devices=6",
        "mixtral --strategy=fsdp --tensor-parallel=2 --devices=4",
        "mixtral --strategy=fsdp --tensor-parallel=2 --devices=4 --expert-parallel",
        "mixtral --strategy=tensor --devices=2 --expert-parallel",
    ],
)
@pytest.mark.exhaustive
def test_a_mesh_has_one_devices_losses(trained, run):
    assert_same_losses(trained(*run.split())[0], trained(run.split()[0])[0])


@pytest.mark.exhaustive
def test_a_mesh_draws_one_devices_samples(trained):
    flags = "--steps=2", "--set=eval.samples=1"
    found = trained("llama", *flags, *MESH, "--devices=4")[1]
    assert found["sample"] == trained("llama", *flags)[1]["sample"]


def planned(zoo, recipes, recipe, *flags):
    return zoo("train", recipes / f"{recipe}.toml", *flags, "--dry-run", "--json").json


def test_whole_experts_cost_no_more_memory_or_traffic_than_parts_of_all(zoo, recipes):
    flags = *MESH, "--devices=4"
    parts, whole = (
        planned(zoo, recipes, "mixtral", *flags, *x) for x in ((), ["--expert-parallel"])
    )
    assert whole["memory_weights"] == parts["memory_weights"]
    assert whole["sent_bytes_per_step"] <= parts["sent_bytes_per_step"]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("llama --devices=4 --tensor-parallel=3", "does not divide the 4 devices"),
        ("llama --devices=4 --tensor-parallel=2 --strategy=tensor", "pass --strategy fsdp"),
        ("llama --devices=2 --tensor-parallel=2 --expert-parallel", "no experts"),
        ("mixtral --devices=2 --expert-parallel", "with --tensor-parallel"),
        ("mixtral --devices=3 --strategy=tensor --expert-parallel", "4 experts cannot be shared"),
    ],
)
def test_what_makes_no_mesh_is_refused(zoo, recipes, flags, phrase):
    recipe, *flags = flags.split()
    assert zoo("train", recipes / f"{recipe}.toml", *flags).refused(phrase)


def test_accumulated_batches_are_exchanged_once_if_they_fit(zoo, recipes, monkeypatch):
    once, often = (
        planned(zoo, recipes, "llama", "--devices=2", f"--accumulate={n}") for n in (1, 8)
    )
    assert often["sent_bytes_per_step"] < 1.01 * once["sent_bytes_per_step"]
    flags = "--devices=2", "--strategy=fsdp", "--accumulate=8"
    roomy = planned(zoo, recipes, "llama", *flags)
    monkeypatch.setattr(Placement, "memory", lambda _: [roomy["memory_total"]] * 2)
    tight = planned(zoo, recipes, "llama", *flags)
    assert tight["memory_gradients"] < 0.6 * roomy["memory_gradients"]
    assert tight["sent_bytes_per_step"] > 1.3 * roomy["sent_bytes_per_step"]


@pytest.mark.parametrize("room", [1 << 40, 1 << 19], ids=["once", "recomputing"])
@pytest.mark.exhaustive
def test_each_manner_of_a_step_has_one_devices_losses(zoo, trained, recipes, monkeypatch, room):
    flags = "--accumulate=3", "--steps=4"
    expected = trained("llama", *flags)[0]
    monkeypatch.setattr("zoo.train.step.SHARE_OF_MEMORY", room / (1 << 40))
    said = zoo("train", recipes / "llama.toml", *flags, *MESH, "--devices=4", "--out=run").err
    assert ("computed again" in said) == (room < 1 << 40)
    assert_same_losses(Path("run"), expected)


def test_accumulated_batches_are_joined_so_that_no_device_is_idle():
    Path("deep.toml").write_text('base = "llama"\ntrain = { batch_size = 1, accumulate = 12 }')

    def step(*flags):
        train = plan("deep.toml", None, Overrides(flags), False, dry_run=True).config.train
        return train.batch_size, train.accumulate

    assert [step(f"train.devices={n}") for n in (1, 4, 5, 16)] == [(1, 12), (4, 3), (6, 2), (12, 1)]
    assert step("train.devices=4", "train.tensor_parallel=2") == (2, 6)
    assert step("train.devices=4", "train.accumulate=12") == (1, 12)


@pytest.mark.parametrize(("width", "gib"), [(1, 32), (8, 60)])
@pytest.mark.exhaustive
def test_the_plan_of_llama_70b_on_64_cards(zoo, width, gib):
    flags = "--set=model.size=70b", "--device=cuda:90", "--devices=64", "--strategy=fsdp"
    facts = zoo("train", "llama", *flags, f"--tensor-parallel={width}", "--dry-run", "--json").json
    print({name: size for name, size in facts.items() if "memory" in name or "sent" in name})
    assert facts["parameters"] == 70_553_706_496
    assert facts["memory_weights"] == pytest.approx(4 * facts["parameters"] / 64, rel=0.001)
    assert facts["memory_total"] < gib << 30


# Rank 2 dies within its part of the second checkpoint, long after the others have written theirs.
KILL_WHILE_SAVING = """
import time
from zoo.runs import checksum
fill_in = checksum.fill_in
def dying(path):
    if rank == 2 and "step-00000010" in str(path):
        while len(list(path.parents[1].glob("rank-*"))) < 3:
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    return fill_in(path)
checksum.fill_in = dying
"""


@pytest.mark.exhaustive
def test_two_by_two_ranks_lose_one_while_saving_and_resume_on_three(
    zoo, on_ranks, trained, recipes
):
    flags = *MESH, "--out=run", "--checkpoint-every=5"
    killed = on_ranks(4, "train", recipes / "llama.toml", *flags, lines=KILL_WHILE_SAVING)
    assert (killed.code, "4 cpu ranks (fsdp 2 × tensor 2)" in killed.err) == (-9, True)
    assert "rank 2 on" in killed.err
    first = ["step-00000005.parts", "step-00000005.safetensors"]
    assert sorted(os.listdir("run/checkpoints")) == [*first, "step-00000010.parts"]
    sizes = [part.stat().st_size for part in Path("run/checkpoints", first[0]).iterdir()]
    assert len(sizes) == 4 and max(sizes) < 0.35 * sum(sizes)
    one, expected = trained("llama")
    assert losses(Path("run")) == pytest.approx(losses(one)[:10], abs=1e-5)
    shutil.copytree("run", "alone")

    resumed = on_ranks(3, "train", "--resume", "--out=run", "--json")
    assert "Resuming at step 5" in resumed.err
    assert resumed.json["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)
    assert_same_losses(Path("run"), one)
    assert len(os.listdir("run/checkpoints")) == 4
    assert zoo("train", "--resume", "--out=alone", "--devices=1").code == 0
    assert_same_losses(Path("alone"), one)

    part = Path("run/checkpoints/step-00000020.parts/rank-00001.safetensors")
    part.write_bytes(part.read_bytes()[:-1] + b"?")
    again = on_ranks(3, "train", "--resume", "--out=run").err
    assert f"{part} is damaged" in again and "Resuming at step 15" in again


@pytest.mark.exhaustive
def test_a_quantized_run_of_the_first_release_resumes_on_ranks(on_ranks):
    run = shutil.copytree(Path(__file__).parents[1] / "releases/0.1.0", Path("stored")) / "run"
    expected = losses(run)
    for name in ("model.safetensors", "checkpoints/step-00000012.safetensors"):
        (run / name).unlink()
    outcome = on_ranks(2, "train", "--resume", "--out", run, "--strategy=fsdp")
    assert (outcome.code, "Resuming at step 6" in outcome.err) == (0, True), outcome.err
    assert losses(run) == pytest.approx(expected, abs=0.01)
    assert len(os.listdir(run / "checkpoints/step-00000012.parts")) == 2


@pytest.mark.exhaustive
def test_ranks_that_share_no_folder_save_through_the_first(on_ranks, recipes):
    Path("elsewhere").mkdir()
    flags = "--strategy=fsdp", "--steps=2", "--out=run"
    apart = "rank and os.chdir('elsewhere')"
    outcome = on_ranks(2, "train", recipes / "llama.toml", *flags, lines=apart)
    assert (outcome.code, "Not every rank sees run" in outcome.err) == (0, True)
    assert os.listdir("run/checkpoints") == ["step-00000002.safetensors"]
    assert not os.listdir("elsewhere")
    assert (
        "model.norm.weight" in checkpoint.load(Path("run/checkpoints/step-00000002.safetensors"))[0]
    )


# The most that the process has had in each phase, beyond what it had before it loaded anything.
MEASURE = """
import json, re
from zoo.runs import checkpoint

def status(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def measured(owner, name, phase):
    def call(*given, plain=getattr(owner, name), **named):
        peaks.setdefault("before", status("VmRSS"))
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        result = plain(*given, **named)
        peaks[phase] = max(peaks.get(phase, 0), status("VmHWM") - peaks["before"])
        pathlib.Path(f"peaks-{rank}.json").write_text(json.dumps(peaks))
        return result
    setattr(owner, name, call)

peaks = {}
measured(Loop, "start", "loading")
measured(Loop, "advance", "training")
measured(Loop, "_save", "saving")
measured(checkpoint, "save", "saving")
"""


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="it reads Linux's counters")
@pytest.mark.exhaustive
def test_a_ranks_memory_falls_with_the_ranks(on_ranks, recipes):
    model = Llama(
        LlamaConfig(
            vocabulary=257,
            context=16,
            layers=8,
            heads=16,
            key_value_heads=16,
            width=1024,
            hidden=2816,
        )
    )
    hub.write_model(model, Tokenizer.byte_level(), Path("model"))
    del model
    engine.empty_cache()
    Path("big.toml").write_text(f'base = "llama"\ndata.path = "{recipes}/text.txt"\n')
    flags = "--from=model", "--strategy=fsdp", "--steps=2", "--batch-size=4", "--device=cpu"
    quick = "--set=eval.samples=0", "--set=data.test_limit=4", "--set=eval.batch_size=4"
    peaks = {}
    for count in (1, 2, 4):
        outcome = on_ranks(count, "train", "big.toml", *flags, *quick, "--out=run", lines=MEASURE)
        assert outcome.code == 0, outcome.err
        shutil.rmtree("run")
        found = [json.loads(Path(f"peaks-{rank}.json").read_text()) for rank in range(count)]
        peaks[count] = {phase: max(each[phase] for each in found) >> 20 for phase in found[0]}
    print(peaks)
    for phase in ("loading", "training", "saving"):
        for count in (2, 4):  # The compiler and the exchanges' buckets take the same on any number.
            assert peaks[count][phase] < peaks[1][phase] / count + 200
