"""A user's own task and model: through zoo.Trainer, through the command, and from a run folder."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import engine
import engine.nn.functional as F
import zoo as library
from engine import nn
from tests.zoo.conftest import invoke
from tests.zoo.disturbances import after_step, posix
from tests.zoo.samples import metrics, weights
from zoo import Task, Trainer, ZooError
from zoo.tasks.predictions import Ranking
from zoo.train.launch import plan
from zoo.train.run import outline

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "docs/examples/spirals.py"
SPIRALS = f"{EXAMPLE}:Spirals", "--epochs=20", "--batch-size=100", "--lr=0.01"
POINTS = np.random.default_rng(0).normal(size=(22, 3))


class Line(Task):
    """Its batches all have one shape, so that few kernels compile."""

    def build_model(self):
        return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))

    def train_data(self):
        return [{"x": row[:2], "y": row[2:]} for row in POINTS[:16]]

    def validation_data(self):
        return [{"x": row[:2], "y": row[2:]} for row in POINTS[16:]]

    def loss(self, model, batch):
        errors = model(batch["x"]) - batch["y"]
        self.log(mae=errors.abs())
        return errors.square().mean()


def fit(task, out="run", resume=False, **flags):
    trainer = Trainer(
        task, out, **{"steps": 6, "batch_size": 4, "device": "cpu", "lr": 0.05} | flags
    )
    return trainer, trainer.fit(resume)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("spirals") / "run"
    return out, invoke("train", *SPIRALS, "--out", out, "--json").json


def test_the_manual_shows_the_example_whole():
    code = EXAMPLE.read_text("utf-8").split("\n", 2)[2]
    assert f"```python\n{code}```" in (ROOT / "docs/own-models.md").read_text("utf-8")


@posix
def test_the_manuals_program_is_killed_and_resumes_bit_for_bit(unbroken, tmp_path):
    killer = (
        "import os, runpy, sys; from zoo.train.loop import Loop; advance = Loop.advance\n"
        "Loop._is_save_due = lambda self: self.step == 200\n"
        "Loop.advance = lambda x: os.kill(os.getpid(), 9) if x.step == 255 else advance(x)\n"
        "runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    options = {"capture_output": True, "text": True}
    assert subprocess.run([sys.executable, "-c", killer, EXAMPLE], **options).returncode == -9
    again = subprocess.run([sys.executable, EXAMPLE], **options)
    assert "Resuming at step 200 of 600" in again.stderr
    run = tmp_path / "runs/spirals"
    for name in ("model.safetensors", "best.safetensors", "metrics.jsonl", "config.toml"):
        assert (run / name).read_bytes() == (unbroken[0] / name).read_bytes()
    assert unbroken[1]["val_accuracy"] > 0.95


@pytest.mark.parametrize("strategy", ["data", pytest.param("fsdp", marks=pytest.mark.exhaustive)])
def test_the_example_gives_one_devices_results_on_two(zoo, unbroken, strategy):
    flags = "--devices=2", f"--strategy={strategy}", "--steps=30", "--device=cpu"
    assert zoo("train", *SPIRALS, *flags, "--out=two", "--json").json["devices"] == 2
    for two, one in zip(metrics(Path("two")), metrics(unbroken[0])[:30], strict=True):
        assert two == pytest.approx(one, rel=1e-4)


def test_steps_logs_and_scores_are_pytorchs():
    task = Line()
    start = fit(task, "start", lr=0.0)[0].model.state_dict()
    theirs = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    theirs.load_state_dict({name: torch.tensor(each.numpy()) for name, each in start.items()})
    optimizer = torch.optim.AdamW(theirs.parameters(), lr=0.05)
    results = fit(task, accumulate=2, steps=2)[1]
    for step, record in enumerate(metrics(Path("run"))):
        parts = [task.batch(0, 2 * step + part) for part in range(2)]
        x, y = (torch.tensor(np.concatenate([each[k].numpy() for each in parts])) for k in "xy")
        optimizer.zero_grad()
        (errors := theirs(x) - y).square().mean().backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in theirs.parameters()])
        optimizer.step()
        expected = errors.square().mean().item(), errors.abs().mean().item(), norm.item()
        assert [record[key] for key in ("train_loss", "mae", "grad_norm")] == pytest.approx(
            expected, 1e-4
        )
    held = torch.tensor(POINTS[16:], dtype=torch.float32)  # A batch of 4 and one of 2.
    errors = theirs(held[:, :2]) - held[:, 2:]
    assert results["val_loss"] == pytest.approx(errors.square().mean().item(), 1e-4)
    assert results["val_mae"] == pytest.approx(errors.abs().mean().item(), 1e-4)


class Noisy:
    """It augments with every generator that a user might reach for."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + engine.rand(()).item()
        return {"x": POINTS[index, :2] + 0.1 * noise, "y": POINTS[index, 2:]}


class Student(Line):
    def train_data(self):
        return Noisy()

    def frozen_models(self):
        return {"teacher": self.build_model()}

    def build_model(self):
        self.mean = engine.zeros(())
        return super().build_model()

    def state(self):
        return {"mean": self.mean}

    def batch(self, epoch, index):
        self.log(position=index)
        return super().batch(epoch, index)

    def loss(self, model, batch):
        loss = F.mse_loss(model(batch["x"]), self.frozen["teacher"](batch["x"]))
        if model.training:
            self.mean.copy_(0.5 * self.mean + loss.detach())
        return loss - self.mean


def test_random_data_frozen_models_and_a_tasks_state_resume_bit_for_bit(monkeypatch):
    fit(Student(), "whole")
    with monkeypatch.context() as patch, pytest.raises(ZooError, match=r"fit\(resume=True\)"):
        after_step(patch, 3, lambda loop: signal.raise_signal(signal.SIGTERM))
        fit(Student())
    fit(Student(), resume=True)
    assert weights(Path("run")) == weights(Path("whole"))
    assert metrics(Path("run")) == metrics(Path("whole"))
    assert [record["position"] for record in metrics(Path("run"))] == [0, 1, 2, 3, 0, 1]
    assert not any("teacher" in name for name in weights(Path("run")))


def test_data_that_is_drawn_at_random_is_the_same_each_time_and_not_on_both_sides():
    drawn = []

    class Drawn(Line):
        def train_data(self):
            drawn.append(random.random())
            return super().train_data()

        validation_data = train_data

    fit(Drawn(), steps=1)
    fit(Drawn(), steps=2, resume=True)
    assert drawn[:2] == drawn[2:] and drawn[0] != drawn[1]


def test_a_head_may_learn_faster():
    class Headed(Line):
        def build_model(self):
            model = super().build_model()
            model.head_layers = ("2",)
            return model

    start = fit(Headed(), "start", lr=0.0, steps=1)[0].model.state_dict()
    faster = {"optimizer.all.head_factor": 20, "optimizer.all.weight_decay": 0}
    after = fit(Headed(), lr=0.001, steps=1, settings=faster)[0].model.state_dict()
    moves = {name: (after[name] - start[name]).abs().max().item() for name in after}
    # Adam's first step moves each weight by its rate.
    assert moves == pytest.approx({name: 0.02 if name[0] == "2" else 0.001 for name in after}, 1e-2)


def test_a_bug_in_the_users_data_loses_no_step():
    class Buggy(Line):
        def batch(self, epoch, index):
            return super().batch(epoch, index) if index < 3 else {}["missing"]

    with pytest.raises(KeyError, match="missing"):
        fit(Buggy())
    assert os.listdir("run/checkpoints") == ["step-00000003.safetensors"]


def test_a_loss_sees_python_values_that_change():
    class Annealed(Line):
        def batch(self, epoch, index):
            self.offset = 100.0 * epoch
            return super().batch(epoch, index)

        def loss(self, model, batch):
            return super().loss(model, batch) + self.offset

    fit(Annealed())
    assert [record["train_loss"] > 100 for record in metrics(Path("run"))] == [False] * 4 + [
        True
    ] * 2


def test_a_steady_loss_is_traced_only_at_first_even_with_a_layer_that_it_leaves_out(caplog):
    class Spare(Line):
        def build_model(self):
            model = super().build_model().eval()
            model[0].spare = nn.Linear(1, 1)
            return model

        def begin(self, model):
            assert model.training

    calls = []
    sys.setprofile(
        lambda frame, event, _: (
            event == "call" and frame.f_code is Line.loss.__code__ and calls.append(1)
        )
    )
    try:
        fit(Spare(), steps=40, settings={"eval.every_epochs": 0})
    finally:
        sys.setprofile(None)
    assert len(calls) <= 6
    assert caplog.text.count("does not depend on 0.spare.weight") == 1


class OfArrays(Line):
    def collate(self, rows):
        return {key: np.stack([row[key] for row in rows]) for key in "xy"}


@pytest.mark.parametrize("kind", [Line, OfArrays])
def test_other_data_is_not_resumed_on(kind):
    fit(kind())

    class Changed(kind):
        def train_data(self):
            return super().train_data()[::-1]

    Changed.__name__ = kind.__name__
    with pytest.raises(ZooError, match=r"not what this run began with.* in a new run\.$"):
        fit(Changed(), resume=True, steps=8)
    with pytest.raises(ZooError, match="already holds a run"):
        fit(kind())


def test_a_wrong_monitor_stops_the_run_before_its_first_step():
    with pytest.raises(ZooError, match="Did you mean val_mae"):
        fit(Line(), monitor="mae")
    assert not any("train_loss" in each for each in metrics(Path("run")))
    fit(Line(), resume=True, monitor="val_mae")
    fit(Line(), "plain")
    assert weights(Path("run")) == weights(Path("plain"))


@pytest.mark.parametrize(
    ("name", "best"), [("nll", min), ("reward_loss", min), ("error_recall", max), ("power", None)]
)
def test_a_monitors_name_tells_its_goal_or_the_run_asks(name, best):
    class Named(Line):
        def loss(self, model, batch):
            self.log(**{name: (loss := super().loss(model, batch))})
            return loss

    flags = {"monitor": f"val_{name}", "eval_every": 2}
    if best is None:
        with pytest.raises(ZooError, match=r"eval\.goal=min"):
            fit(Named(), **flags)
        flags, best = flags | {"resume": True, "settings": {"eval.goal": "max"}}, max
    results = fit(Named(), **flags)[1]
    scores = {each["val_loss"] for each in metrics(Path("run")) if "val_loss" in each}
    assert len(scores) == 3 and results[f"best_val_{name}"] == pytest.approx(best(scores))


def test_predictions_may_be_numpys_numbers():
    fields = Ranking({np.int64(1): np.float32(0.75), 0: engine.tensor(0.25)}).fields(1)
    assert json.dumps(fields) == '{"top": [{"class": "1", "probability": 0.75}]}'


def test_a_resumed_run_scores_its_best_weights_anew_by_another_monitor():
    first = fit(Line(), eval_every=2, patience=5)[1]
    (best,) = (each for each in metrics(Path("run")) if each["step"] == first["best_step"])
    results = fit(Line(), resume=True, eval_every=2, patience=5, monitor="val_mae")[1]
    assert results["best_val_mae"] == pytest.approx(best["val_mae"])
    assert best["val_mae"] != pytest.approx(best["val_loss"])


def test_validation_data_that_the_task_does_not_read_is_refused():
    class Unvalidated(Line):
        def validation_data(self):
            return None

    with pytest.raises(ZooError, match="does not use --validation"):
        fit(Unvalidated(), validation="held.csv")


def test_a_dry_run_takes_the_tensors_that_a_task_makes_on_the_cpu(zoo):
    Path("own.py").write_text(
        "import engine, zoo\n"
        "SHARES = engine.tensor([0.1, 0.5, 0.9])\n"
        "class Own(zoo.Task):\n"
        "    def build_model(self): return engine.nn.Linear(2, 3)\n"
        "    def train_data(self): return list(engine.ones(64, 2))\n"
        "    def loss(self, model, x): return (model(x) * SHARES + engine.arange(3)).mean()\n"
    )
    flags = "--batch-size=8", "--device=cpu", "--dry-run", "--json"
    assert zoo("train", "own.py:Own", *flags).json["parameters"] == 9
    assert zoo("train", "own.py", *flags).refused("own.py:CLASS")


@pytest.mark.parametrize(
    ("methods", "phrase"),
    [
        ({"train_data": lambda self: iter([1])}, "a length and an index"),
        ({"train_data": lambda self: []}, "gave no examples"),
        ({"train_data": lambda self: [("a text", 1)]}, "holds the text 'a text'"),
        ({"train_data": lambda self: [np.ones(1), np.ones(2)]}, "`collate` method"),
        ({"train_data": Task.train_data}, "no method train_data"),
        ({"build_model": Task.build_model}, "no method build_model"),
        ({"loss": lambda self, model, batch: 1.0}, "must give a tensor"),
        ({"loss": lambda self, model, batch: self.log(lr=batch["x"])}, "logs lr itself"),
        ({"loss": lambda self, model, batch: self.log(n=1)}, "log only tensors"),
        ({"build_model": lambda self: nn.Tanh()}, "nothing can learn"),
        ({"__init__": lambda self: setattr(self, "config", 1)}, "Give yours another name"),
        ({"Settings": type("Settings", (), {})}, "must be a dataclass"),
    ],
)
def test_a_tasks_mistakes_are_named(methods, phrase):
    with pytest.raises(ZooError, match=phrase):
        fit(type("Mistaken", (Line,), methods)())


def test_a_misspelt_flag_or_setting_gets_the_nearest():
    with pytest.raises(ZooError, match="Did you mean batch_size"):
        Trainer(Line(), batchsize=4)
    with pytest.raises(ZooError, match=r"Did you mean train\.clip_norm"):
        fit(Line(), settings={"train.clipnorm": 1})
    assert invoke("train", *SPIRALS, "--set=task.widht=8").refused("Did you mean task.width")
    assert invoke("train", f"{EXAMPLE}:Spiral").refused("Did you mean Spirals")
    assert invoke("train", "absent.py:Spirals").refused("there is no file")
    assert invoke("train", *SPIRALS, "--from=gpt2").refused("leave out --from")


def test_the_trainer_takes_a_recipe_too(recipe, finished):
    Trainer(recipe, "run").fit()
    assert weights(Path("run")) == weights(finished[0])


def test_a_recipe_names_a_task_beside_it_and_a_stopped_run_says_how_to_go_on(zoo, monkeypatch):
    Path("mine").mkdir()
    shutil.copy(EXAMPLE, "mine/arms.py")
    Path("mine/arms.toml").write_text('task = { name = "arms.py:Spirals", width = 8 }')
    outline = zoo("train", "mine/arms.toml", "--dry-run", "--json").json
    assert (outline["parameters"], outline["train_examples"]) == (3 * 8 + 9 * 3, 3000)
    assert outline["memory_activations"] >= 4 * 128 * (8 + 3)
    after_step(monkeypatch, 2, lambda loop: signal.raise_signal(signal.SIGTERM))
    said = zoo("train", "mine/arms.toml", "--set=task.width=64", "--batch-size=100").err
    assert zoo(*shlex.split(said.splitlines()[-1])[1:], "--steps=3").code == 0
    assert zoo("train", "mine/arms.toml", "--out=runs/arms", "--resume", "--steps=4").code == 0
    assert len(metrics(Path("runs/arms"))) == 4


@pytest.mark.parametrize("name", ["spirals.py", "{run}/spirals.py", "run/spirals.py"])
def test_a_run_folder_runs_no_code_unless_it_is_named(zoo, unbroken, tmp_path, name):
    run = shutil.copytree(unbroken[0], tmp_path / "run")
    for folder in (run, tmp_path):
        (folder / "spirals.py").write_text(f"open('ran', 'w').close()\n{EXAMPLE.read_text()}")
    config = (run / "config.toml").read_text()
    (run / "config.toml").write_text(config.replace("spirals.py", name.format(run=run.as_posix())))
    for command in (
        ["eval", run],
        ["eval", run / "best.safetensors"],
        ["predict", run, "x"],
        ["export", run, "--out=export"],
        ["train", "--resume", "--out", run],
        ["train", "--resume", "--out", run, "--dry-run"],
        ["train", run / "config.toml"],
    ):
        assert zoo(*command).refused("the class Spirals", "--code")
    with pytest.raises(ZooError, match="--code"):
        library.load(run)
    assert (
        zoo("generate", run, "x").code == zoo("train", "sft", "--from", run, "--data=x").code == 1
    )
    assert zoo("report", run).code == zoo("compare", run, unbroken[0]).code == 0
    assert not Path("ran").exists()
    assert zoo("export", run, "--out=out", "--code", EXAMPLE).refused("model.safetensors")
    assert zoo("eval", run, "--code", EXAMPLE, "--json").json["val_loss"] == unbroken[1]["val_loss"]
    assert library.load(run, code=EXAMPLE)(engine.zeros(1, 2)).shape == (1, 3)
    assert not Path("ran").exists()
    assert zoo("eval", run, "--code=spirals.py").code == 0
    assert Path("ran").exists()


@pytest.mark.exhaustive
def test_a_recipe_names_a_model_of_ones_own(zoo, digits):
    Path("net.py").write_text(
        "from engine import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, classes, bias=True, flatten=nn.Flatten):\n"
        "        super().__init__(flatten(), nn.Linear(784, classes, bias))\n"
    )
    Path("net.toml").write_text('base = "mnist"\nmodel = { name = "net.py:Net", bias = false }')
    flags = "--data", digits, "--batch-size=16", "--epochs=3", "--out=run", "--json"
    results = zoo("train", "net.toml", *flags).json
    assert results["accuracy"] > 0.9 and list(weights(Path("run"))) == ["1.weight"]
    assert zoo("eval", "run").refused("the class Net", "--code")
    assert zoo("train", "--resume", "--out=run").refused("the class Net", "--code")
    assert zoo("eval", "run", "--code=net.py", "--json").json["val_loss"] == results["val_loss"]


@pytest.mark.exhaustive
def test_a_task_of_ones_own_fine_tunes_a_published_model_that_needs_no_code(zoo):
    from tests.zoo.language import references

    references.save(references.CONFIGS["gpt2"](), Path("gpt2"))

    class Unlikely(Task):
        kinds = ("decoder",)

        def train_data(self):
            return [np.array(self.tokenizer.encode("abcdefgh"))] * 4

        def loss(self, model, tokens):
            logits = model(tokens[:, :-1]) * engine.ones(7, 1)  # On the default device.
            return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    trainer = fit(Unlikely(), from_model="gpt2", lora=2, steps=2)[0]
    planned = plan(None, None, trainer._overrides, resume=False, dry_run=True).config
    assert outline(planned)["trained_parameters"] == sum(
        each.numel() for each in trainer.model.parameters() if each.requires_grad
    )
    assert all("lora" in name for name in weights(Path("run")))
    assert zoo("export", "run", "--out=export").code == 0
    tokens = engine.arange(7)[None]
    expected = references.load("export")(torch.arange(7)[None]).logits.detach()
    np.testing.assert_allclose(trainer.model(tokens).detach().numpy(), expected, atol=1e-4)


class Root(nn.Module):
    def forward(self, x):
        return x.abs().sqrt()


@pytest.mark.parametrize(
    ("value", "layer", "culprit"),
    [
        (np.nan, nn.Tanh, "an input in the data itself"),
        (1e38, lambda: nn.Linear(2, 2), "the loss, of finite outputs"),
        (
            -9.0,
            lambda: type("Log", (nn.Module,), {"forward": lambda _, x: (x + 8).log()})(),
            r"the output of 1 \(Log\)",
        ),
        (0.0, Root, "the gradient of 0.weight"),
    ],
)
@pytest.mark.parametrize("clip", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_run_that_diverges_names_the_layer_and_the_batch(value, layer, culprit, clip):
    class Spoilt(Line):
        def build_model(self):
            first = nn.Linear(2, 2, bias=False)
            nn.init.eye_(first.weight)
            return nn.Sequential(first, layer(), nn.Linear(2, 1))

        def train_data(self):
            rows = super().train_data()
            rows[13] = {"x": np.full(2, value), "y": POINTS[0, 2:]}
            return rows

    batch = int(np.flatnonzero(np.random.default_rng([0, 0]).permutation(16) == 13)[0]) // 4 + 1
    place = rf"on batch {batch} of epoch 1 \(the examples at [\d, ]*13"
    with pytest.raises(ZooError, match=f"at step {batch}: .* is {culprit}, {place}"):
        fit(Spoilt(), lr=1e-3, settings={"train.clip_norm": clip})
    assert len(metrics(Path("run"))) == batch - 1
