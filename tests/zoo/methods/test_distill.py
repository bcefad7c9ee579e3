import copy
import json
from pathlib import Path

import pytest
import torch

from tests.zoo.families import samples
from tests.zoo.methods.conftest import (
    PLAIN_SGD,
    STRATEGIES,
    assert_devices_agree,
    assert_resumes,
    assert_same_update,
    decoder,
    logged,
    train,
    write_rows,
)

TEXTS = ["the river runs", "down to the sea", "and never back", "up to the hills"]
FLAGS = "--teacher=teacher", "--context=16", "--set=eval.samples=0"


@pytest.fixture
def models():
    write_rows({"prompt": text[:4], "completion": " " + text[4:-2]} for text in TEXTS)
    return decoder(), decoder("teacher", intermediate_size=32, vocab_size=264)


@pytest.mark.parametrize(
    "flags",
    [pytest.param(x, marks=pytest.mark.exhaustive) for x in ([], ["--lora=2", "--quantize=int8"])],
)
def test_it_nears_the_teacher_and_resumes(zoo, models, flags, monkeypatch):
    results = assert_resumes("distill", *FLAGS, "--lr=0.003", *flags)
    assert results["val_loss"] < results["initial_val_loss"]
    monkeypatch.chdir("whole")
    assert zoo("eval", ".", "--json").json["val_loss"] == pytest.approx(results["val_loss"])


@pytest.mark.exhaustive
def test_a_model_has_nothing_to_learn_from_itself(models):
    assert train("distill", "run", *FLAGS, "--teacher=base", "--steps=1", *PLAIN_SGD).code == 0
    assert logged("run", "train_loss") == [pytest.approx(0, abs=1e-6)]


def test_teachers_that_do_not_fit_are_refused(models):
    assert train("distill", "run").refused("--teacher")
    decoder("short", max_position_embeddings=8)
    assert train("distill", "run", *FLAGS, "--teacher=short").refused("Lower --context")
    table = json.loads((file := Path("teacher/tokenizer.json")).read_text())
    tokens = table["model"]["vocab"]
    tokens["a"], tokens["b"] = tokens["b"], tokens["a"]
    file.write_text(json.dumps(table))
    assert train("distill", "run", *FLAGS).refused("another vocabulary")
    assert not Path("run").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_devices_agree(models, strategy):
    assert_devices_agree("distill", strategy, *FLAGS)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", samples.SAMPLES)
def test_every_family_learns_from_another(models, name):
    samples.save(samples.configure(name), "student")
    flags = "--from=student", "--steps=2", "--batch-size=4", "--lr=0.01", *PLAIN_SGD
    assert train("distill", "run", *FLAGS, *flags).code == 0
    first, second = logged("run", "train_loss")
    assert second < first


@pytest.mark.exhaustive
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_loss_and_the_gradients_are_trls(models, beta):
    from trl.experimental.gkd import GKDTrainer

    (student, teacher), before = models, copy.deepcopy(models[0].state_dict())
    own = f"--set=task.beta={beta}", "--set=task.temperature=2", "--batch-size=4"
    assert train("distill", "run", *FLAGS, *own, "--steps=1", "--lr=1", *PLAIN_SGD).code == 0
    rows = [torch.tensor([[*f"{text[:4]} {text[4:-2]}".encode(), 256]]) for text in TEXTS]
    logits = (
        torch.cat([model(row).logits[0, 3:-1, :257] for row in rows])
        for model in (student, teacher)
    )
    loss = GKDTrainer.generalized_jsd_loss(*logits, beta=beta, temperature=2.0)
    loss.backward()
    torch.optim.SGD(student.parameters(), lr=1).step()
    assert logged("run", "train_loss") == [pytest.approx(loss.item(), rel=1e-4)]
    assert_same_update("run", before, student.state_dict())
