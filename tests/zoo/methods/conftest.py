"""Tiny models, short runs, and comparisons of what they have learnt."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.zoo.conftest import invoke
from tests.zoo.families import samples

PLAIN_SGD = ["--set=optimizer.all.name=sgd", "--set=optimizer.all.schedule=constant"]
PLAIN_SGD += ["--set=train.clip_norm=0", "--set=data.validation_share=0"]
THEIR_SGD = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
THEIR_RUN = {"use_cpu": True, "bf16": False, "report_to": [], "logging_steps": 1}
THEIR_RUN |= {"save_strategy": "no", "disable_tqdm": True}
STRATEGIES = ("data", "fsdp", "tensor")


def decoder(folder="base", name="Llama", **changes):
    return samples.save(samples.configure(name, **{"num_hidden_layers": 1} | changes), folder)


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(recipe, out, *flags):
    return invoke("train", recipe, "--from=base", "--data=rows.jsonl", "--out", out, *flags)


def logged(run, name):
    records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [record[name] for record in records if name in record]


def assert_resumes(recipe, *flags, steps=4):
    """Returns the unbroken run's results."""
    flags = *flags, "--set=optimizer.all.schedule=constant", "--json"
    results = train(recipe, "whole", *flags, "--steps", steps).json
    assert train(recipe, "parts", *flags, "--steps=1").json["steps"] == 1
    assert train(recipe, "parts", *flags, "--steps", steps, "--resume").json["steps"] == steps
    ours, wanted = (load_file(f"{run}/model.safetensors") for run in ("parts", "whole"))
    assert all(np.array_equal(ours[name], wanted[name]) for name in wanted)
    assert logged("parts", "num_tokens") == logged("whole", "num_tokens")
    assert max(logged("whole", "grad_norm")[1:]) > 0
    return results


def assert_devices_agree(recipe, strategy, *flags):
    flags = *flags, "--steps=2", "--set=optimizer.all.name=sgd", "--lr=0.05", "--json"
    one = train(recipe, "one", *flags).json
    two = train(recipe, "two", *flags, "--devices=2", "--strategy", strategy).json
    assert logged("two", "grad_norm") == pytest.approx(logged("one", "grad_norm"), rel=2e-3)
    assert two["train_loss"] == pytest.approx(one["train_loss"], abs=1e-3)


def assert_same_update(run, before, after, load=samples.load):
    """`before` and `after` are the state dicts of another library's training."""
    assert invoke("export", run, "--out", "exported").code == 0
    changes = {
        n: (x - before[n], after[n] - before[n]) for n, x in load("exported").named_parameters()
    }
    largest = max(float(theirs.abs().max()) for _, theirs in changes.values())
    assert largest > 1e-4
    for name, (ours, theirs) in changes.items():
        assert float((ours.detach() - theirs).abs().max()) < 2e-3 * largest, name
