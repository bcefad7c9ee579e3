"""Pretraining, fine-tuning and scoring language models, through the `zoo` command."""

import functools
import math
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import engine
import zoo as library
from benchmarks import reference_gpt
from benchmarks.reference_steps import StepReference
from engine import nn
from tests.zoo.samples import metrics, weights
from tests.zoo.text import texts
from tests.zoo.text.texts import CONTEXT, SUMS, TEXT, json_lines, write
from zoo import lora
from zoo.config.overrides import Overrides, resolve
from zoo.config.recipes import find_recipe
from zoo.data.text.sequences import make_batch
from zoo.data.text.splits import whole
from zoo.devices.placement import Placement
from zoo.runs.folder import RunFolder
from zoo.tasks.perplexity import Scorer
from zoo.train.loop import Loop
from zoo.train.run import prepare


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    write(folder / "text.txt", TEXT)
    write(folder / "sums.jsonl", json_lines(SUMS))
    write(folder / "tiny.toml", f"{texts.RECIPE}\n[data]\npath = 'text.txt'\n")
    return folder


@pytest.fixture(scope="module")
def train(zoo, files):
    return functools.partial(zoo, "train", files / "tiny.toml")


@pytest.fixture(scope="module")
def pretrained(train, files):
    """A run on the text, and its results. Tests must not change the folder."""
    samples = (
        "--set",
        "eval.samples=1",
        "--set",
        "eval.prompts=<b>",
        "--set",
        "eval.sample_tokens=9",
    )
    return files / "pretrained", train("--out", files / "pretrained", *samples, "--json").json


@pytest.fixture(scope="module")
def adapted(train, files, pretrained):
    """A LoRA run on chats. It has been moved, and the model that it began from is gone."""
    source, out = shutil.copytree(pretrained[0], files / "source"), files / "first-place"
    arguments = "--from", source, "--lora", 2, "--data", files / "sums.jsonl", "--out", out
    results = train(*arguments, "--checkpoint-every", 6, "--json").json
    shutil.rmtree(source)
    return out.rename(files / "adapted"), results


def exported(zoo, run):
    assert zoo("export", run, "--out", "export").code == 0
    return transformers.AutoModelForCausalLM.from_pretrained("export").eval()


def test_pretraining_learns_and_reports_its_samples_as_text(pretrained):
    run, results = pretrained
    first, last = (record for record in metrics(run) if "val_loss" in record)
    assert results["val_loss"] == last["val_loss"] < first["val_loss"] < math.log(257)
    assert results["perplexity"] == pytest.approx(math.exp(results["val_loss"]))
    assert results["sample"].startswith("<b>")
    report = (run / "report.html").read_text()
    assert "<span>&lt;b&gt;</span>" in report
    assert "Perplexity" in report


def test_twenty_steps_follow_pytorch(files):
    config = resolve(files / "tiny.toml", Overrides(flags={"train.steps": 20}))
    trainer, _ = prepare(config)
    trainer.start()
    theirs = reference_gpt.GPT2(trainer.model.config)
    reference = StepReference(theirs, trainer.model.state_dict(), config, "cpu")
    for step in range(20):
        cosine = (1 + math.cos(math.pi * max(step - 1, 0) / 19)) / 2  # After a step of warm-up.
        for group in reference.optimizer.param_groups:
            group["lr"] = 0.02 * (0.1 + 0.9 * cosine)
        batch = trainer.task.batch(*trainer.schedule.batches(step)[0])
        wanted = reference.step(*(torch.tensor(each.numpy()).long() for each in batch.values()))
        assert trainer.advance().item() == pytest.approx(wanted.item(), abs=1e-3)


def test_eval_gives_the_perplexity_of_transformers(zoo, files, pretrained):
    run, results = pretrained
    assert zoo("eval", run, "--json").json["val_loss"] == results["val_loss"]
    model, tokens, total = exported(zoo, run), torch.tensor(list(TEXT.encode())), 0.0
    for start in range(0, len(tokens) - 1, CONTEXT):
        window = tokens[start : start + CONTEXT + 1]
        logits = model(window[None, :-1]).logits[0]
        total += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    scored = zoo("eval", "export", "--data", files / "text.txt", "--device", "cpu", "--json").json
    assert scored["tokens"] == len(tokens) - 1
    assert scored["perplexity"] == pytest.approx(math.exp(total / (len(tokens) - 1)), rel=1e-4)
    assert zoo("eval", "export").refused("--data")
    assert zoo("eval", run, "--context", 8).refused("--data")
    assert zoo("eval", run, "--context", CONTEXT + 1).refused("beyond the model's context of 96")


def test_packed_chats_have_the_loss_that_each_has_alone(zoo, files, pretrained):
    split = whole(texts.read(files / "sums.jsonl"), CONTEXT, True, limit=4)
    assert len(split.sequences) == 2
    model, losses = exported(zoo, pretrained[0]), []
    batch = make_batch(split.sequences, [0, 1], (2, CONTEXT))
    for row, segment in np.ndindex(2, 2):
        own = batch["segments"][row] == segment + 1
        tokens, targets = (torch.tensor(batch[k][row, own]).long() for k in ("tokens", "targets"))
        each = torch.nn.functional.cross_entropy(
            model(tokens[None])[0][0], targets, reduction="none"
        )
        losses += each[targets >= 0].tolist()
    scorer = Scorer(library.load(pretrained[0], "cpu"), Placement("cpu"), "fp32")
    score = scorer.score(split, 2, CONTEXT)
    assert score["val_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_run_that_is_killed_resumes_bit_for_bit_on_the_same_text(train, pretrained, monkeypatch):
    def advance(self, original=Loop.advance):
        if self.step == 7:
            raise OSError("the power went")
        return original(self)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "advance", advance)
        assert train("--out", "run", "--checkpoint-every", 5).refused("the power went")
    other = write(Path("other.txt"), TEXT + "more")
    assert train("--out", "run", "--resume", "--data", other).refused("not what this run began")
    moved = write(Path("moved.txt"), TEXT, "utf-16")
    assert "Resuming at step 5" in train("--out", "run", "--resume", "--data", moved).err
    assert weights(Path("run")) == weights(pretrained[0])


def test_accumulating_and_recomputing_change_no_loss(train, files, traces):
    common = "--data", files / "sums.jsonl", "--steps", 3, "--set", "data.validation_share=0"
    assert train("--out", "plain", *common).code == 0
    plain = len(traces)
    lean = "--batch-size", 1, "--accumulate", 2, "--set", "train.checkpoint_activations=true"
    assert train("--out", "lean", *common, *lean).code == 0
    assert len(traces) - plain <= plain + 1
    losses = [[each["train_loss"] for each in metrics(Path(run))] for run in ("plain", "lean")]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert weights(Path("lean")).keys() == weights(Path("plain")).keys()


def test_a_text_shorter_than_the_context_trains(train):
    results = train("--out", "run", "--data", write(Path("a.txt"), "aaaaaaaa"), "--json").json
    assert results["val_loss"] < 2


def test_full_fine_tuning_starts_from_the_model_whatever_the_recipe_says(zoo, files, pretrained):
    arguments = "--from", pretrained[0], "--data", files / "text.txt", "--device", "cpu"
    quick = "--steps", 2, "--set", "eval.samples=0", "--set", "optimizer.all.weight_decay=0.1"
    results = zoo("train", "llama", *arguments, *quick, "--out", "run", "--json").json
    assert results["initial_val_loss"] == pretrained[1]["val_loss"]
    assert results["val_loss"] < results["initial_val_loss"]
    config = RunFolder(Path("run")).read_config()
    assert (config.model.name, config.optimizer["all"].arguments["lr"]) == ("GPT2", 3e-5)


def test_lora_trains_only_adapters_and_is_usable_as_it_is(zoo, adapted, pretrained):
    run, results = adapted
    assert results["val_loss"] < results["initial_val_loss"]
    assert all(map(lora.is_adapter, weights(run)))
    base = engine.load(run / "base.safetensors")
    assert all(engine.equal(base[name], each) for name, each in _state(pretrained[0]).items())
    assert zoo("eval", run, "--json").json["val_loss"] == results["val_loss"]
    tokens = [list(b"1+2 is three")]
    ours, before = (
        library.load(each, "cpu")(engine.tensor(tokens)).detach().numpy()
        for each in (run, pretrained[0])
    )
    assert np.abs(ours - before).max() > 0.1
    wanted = exported(zoo, run)(torch.tensor(tokens)).logits.detach().numpy()
    np.testing.assert_allclose(ours, wanted, atol=1e-4)


def _state(run):
    return engine.load(run / "model.safetensors")


def test_a_lora_run_resumes_without_the_model_that_it_began_from(zoo, adapted):
    run = shutil.copytree(adapted[0], Path("run"))
    (run / "model.safetensors").unlink()
    RunFolder(run).list_checkpoints()[0].unlink()
    results = zoo("train", "--resume", "--out", run, "--json").json
    assert weights(run) == weights(adapted[0])
    assert results["initial_val_loss"] == adapted[1]["initial_val_loss"]


def test_a_bf16_model_stays_bf16_under_its_adapters(zoo, train, files, pretrained):
    assert zoo("export", pretrained[0], "--out", "narrow", "--dtype", "bf16").code == 0
    arguments = "--from", "narrow", "--lora", 2, "--dtype", "bf16", "--data", files / "sums.jsonl"
    sample = "--set", "eval.samples=1", "--set", "eval.sample_tokens=2"
    results = train(*arguments, *sample, "--steps", 3, "--out", "run", "--json").json
    assert results["val_loss"] < results["initial_val_loss"]
    assert results["sample"].startswith("### User:")
    name = "blocks.0.feed_forward.up.weight"
    stored = engine.load("run/base/model.safetensors")["transformer.h.0.mlp.c_fc.weight"].t()
    loaded = library.load("run", "cpu")
    assert (stored.dtype, loaded.state_dict()[name].dtype) == (engine.bfloat16, engine.float32)
    assert engine.equal(stored, _state(pretrained[0])[name].to(engine.bfloat16))


def test_a_merge_into_bf16_is_summed_in_float32_and_rounded_once():
    model = nn.Sequential(nn.Linear(1, 1, bias=False)).to(engine.bfloat16)
    nn.init.ones_(model[0].weight)
    lora.adapt(model, rank=1, alpha=1, patterns=["*"])
    nn.init.ones_(model[0].lora_a)
    # Alone it would round to half of bf16's step at 1, and the tie would then go back to 1.
    nn.init.constant_(model[0].lora_b, 2**-8 + 2**-20)
    weight = lora.merge(model)[0].weight
    assert (weight.dtype, weight.item()) == (engine.bfloat16, 1 + 2**-7)


def test_an_empty_answer_is_told_from_one_beyond_the_context(train, pretrained):
    rows = [{"prompt": "long " * 30, "completion": "lost"}, {"prompt": "a", "completion": ""}]
    data = write(Path("a.jsonl"), json_lines([*rows, rows[1], *SUMS]))
    for _ in ("new", "cached"):
        said = train("--from", pretrained[0], "--data", data, "--dry-run").err
        assert "empty or weigh 0: 2, from " in said and "a.jsonl, line 2." in said
        assert "with no answer in 96 tokens: 1." in said


def test_a_dry_run_shows_the_trained_tokens_the_counts_and_the_memory(train, pretrained):
    rows = [*SUMS, {"prompt": "long " * 30, "completion": "lost"}]
    arguments = "--from", pretrained[0], "--data", write(Path("a.jsonl"), json_lines(rows))
    outcome = train(*arguments, "--lora", 2, "--dry-run")
    assert "#   ### Assistant:\n#   ⟦=" in outcome.out
    assert "<|endoftext|>⟧" in outcome.out
    assert "with no answer in 96 tokens: 1." in outcome.err
    assert tomllib.loads(outcome.out)["finetune"]["lora_rank"] == 2
    facts = train(*arguments, "--lora", 2, "--dry-run", "--json").json
    assert facts["train_examples"] + facts["test_examples"] == len(SUMS)
    assert facts["trained_parameters"] == 2 * (64 + 32 + 80 + 80)
    assert facts["memory_optimizer"] == 8 * facts["trained_parameters"]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "arguments, phrase",
    [
        (["--context", 97], "beyond the model's context of 96"),
        (["--set", "model.width=262144"], "Choose a smaller model"),
        (["--batch-size", 10**9], "Lower --batch-size"),
        (["--set", "model.heads=3"], "multiple of heads"),
        (["--set", "model.size=huge"], "Choose from: tiny"),
        (["--set", "model.vocabulary=100"], "the tokenizer has 257 tokens"),
        (["--set", "data.flip=true"], "not for language"),
        (["--lora", 4], "--from"),
        (["--from", "gpt3"], "Did you mean gpt2?"),
        (["--from", "gpt2", "--set", "model.layers=2"], "comes from the model"),
        (["--data", "absent.txt"], "absent.txt does not exist"),
        (["--data", "broken.jsonl"], "broken.jsonl, line 43"),
        (["--data", "long.jsonl"], "raise data.context"),
    ],
)
def test_a_mistake_is_explained_before_anything_is_written(train, arguments, phrase):
    write(Path("broken.jsonl"), json_lines(SUMS) + "{oops}\n")
    write(Path("long.jsonl"), json_lines([{"prompt": "long " * 30, "completion": "lost"}]))
    assert train("--out", "run", *arguments).refused(phrase)
    assert not Path("run").exists()


def test_a_models_folder_is_not_written_over(train):
    write(Path("model/tokenizer.json"), "{}")
    assert train("--out", "model").refused("tokenizer.json")


def test_recipes_adapt_to_the_size_and_to_fine_tuning_but_the_user_wins(files):
    def rate(path, *assignments):
        return resolve(path, Overrides(assignments)).optimizer["all"].arguments["lr"]

    recipe, adapters = find_recipe("gpt2"), ["finetune.model=gpt2", "finetune.lora_rank=4"]
    assert (rate(recipe), rate(recipe, "model.size=124m")) == (3e-3, 6e-4)
    assert (rate(recipe, adapters[0]), rate(recipe, *adapters)) == (3e-5, 3e-4)
    assert rate(recipe, *adapters, "optimizer.all.lr=0.5") == 0.5
    assert rate(files / "tiny.toml", *adapters) == 0.02
    with pytest.raises(library.ZooError, match=r"Did you mean when\.lora"):
        rate(write(Path("a.toml"), "base = 'gpt2'\n[when.lorra]\ntrain.steps = 1"))


def test_quickstart_reads_the_standard_library_and_prints_a_sample(zoo, monkeypatch):
    for name in ("os.py", "json/decoder.py", "test/test_os.py", "site-packages/six.py"):
        write(Path("lib", name), TEXT)
    monkeypatch.setattr("sysconfig.get_path", lambda name: "lib")
    shape = {"layers": 1, "heads": 2, "width": 16, "context": CONTEXT}
    settings = [f"--set=model.{key}={value}" for key, value in shape.items()]
    settings += ["--set=eval.batch_size=2", "--set=eval.sample_tokens=9", "--device=cpu"]
    facts = zoo("train", "quickstart", *settings, "--dry-run", "--json").json
    assert facts["train_tokens"] + facts["test_tokens"] == 2 * len(TEXT.encode()) + 1
    outcome = zoo("train", "quickstart", *settings, "--batch-size", 2, "--steps", 2)
    assert "A sample:\n\ndef " in outcome.out
    assert Path("runs/quickstart/report.html").exists()
