"""Every decoder in FAMILIES through every command. A new family is tested by being listed there."""

import json
import math
from pathlib import Path

import numpy as np
import peft
import pytest

import engine
from tests.zoo.conftest import invoke
from tests.zoo.families import samples
from tests.zoo.serve import servers
from zoo import load
from zoo.decoding.sizing import Wishes
from zoo.generate import generate
from zoo.loading import load_language
from zoo.models import FAMILIES, families_of, family_of
from zoo.serve.server import Server, Settings

TEXT = "The quick brown fox jumps over the lazy dog. " * 60
PROMPT = "The quick brown fox jumps"
SMALL = {"width": 64, "heads": 2, "hidden": 64, "layers": 2, "window": 8, "reusing_layers": 0}
SHORT = "--data", "text.txt", "--context", 32, "--batch-size", 2, "--set=eval.samples=0", "--json"


def train(recipe, out, *flags, steps=3):
    results = invoke("train", recipe, "--out", out, "--steps", steps, *SHORT, *flags).json
    assert math.isfinite(results["val_loss"])
    return results


def losses(run):
    return [
        json.loads(x)["train_loss"] for x in Path(run, "metrics.jsonl").read_text().splitlines()
    ]


def loss_of(model, *flags):
    arguments = "--data", "text.txt", "--context", 32, "--json"
    return math.log(invoke("eval", model, *arguments, *flags).json["perplexity"])


def assert_transformers_agrees(model, folder):
    tokens = [list(PROMPT.encode())]
    with engine.no_grad():
        ours = load(model)(engine.tensor(tokens)).numpy()
    np.testing.assert_allclose(ours, samples.logits_of(samples.load(folder), tokens), atol=2e-4)


@pytest.fixture(scope="module", params=samples.each(families_of("decoder"), ["Qwen3Moe"]))
def trained(request, tmp_path_factory):
    """A folder with the text, a run from scratch on it, and that run's export."""
    home, kind = tmp_path_factory.mktemp("family"), FAMILIES[request.param].config
    small = {key: value for key, value in SMALL.items() if kind.PRESETS["tiny"].get(key)}
    small |= {"period": 2} if "linear_attention" in kind.preset("tiny").layer_kinds() else {}
    settings = [f"--set=model.{k}={v}" for k, v in {"name": request.param, **small}.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        Path("text.txt").write_text(TEXT)
        results = train("llama", "run", *settings, steps=20)
        assert results["val_loss"] < losses("run")[0] - 1
        assert invoke("export", "run", "--out", "model").code == 0
    return home


@pytest.fixture(autouse=True)
def _at_home(private_cache, trained, monkeypatch):
    monkeypatch.chdir(trained)


def test_a_run_from_scratch_exports():
    assert_transformers_agrees("run", "model")


def test_it_generates_and_serves():
    wanted = samples.continuation(samples.load("model"), list(PROMPT.encode()), 12)
    flags = "--max-tokens", 12, "--temperature", 0, "--json"
    made = invoke("generate", "run", PROMPT, *flags).json
    assert made["tokens"] == wanted
    settings = Settings(wishes=Wishes(slots=1, context=64, chunks=(16,)), grace_seconds=0)
    with servers.running(Server("tiny", *load_language("model", "cpu"), settings)) as site:
        reply = site.client.completions.create(
            model="tiny", prompt=PROMPT, max_tokens=12, temperature=0
        )
    assert reply.choices[0].text == made["text"]


@pytest.mark.exhaustive
def test_it_evaluates_quantized_and_as_gguf():
    whole = loss_of("model")
    assert loss_of("model", "--quantize", "int8") == pytest.approx(whole, abs=0.02)
    if family_of(load("model").config).gguf:
        assert invoke("export", "run", "--out", "model.gguf").code == 0
        assert loss_of("model.gguf") == pytest.approx(whole, abs=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags",
    ["--dtype bf16", "--lora 4", "--lora 4 --quantize nf4 --set=train.checkpoint_activations=true"],
    ids=["whole", "lora", "qlora"],
)
def test_it_fine_tunes(flags, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    results = train("sft", run, "--from", "model", "--lr", 2e-3, *flags.split(), steps=6)
    assert results["val_loss"] < results["initial_val_loss"]
    assert invoke("export", run, "--out", out).code == 0
    assert loss_of(out) == pytest.approx(loss_of(run), abs=2e-3)
    assert_transformers_agrees(out, out)
    if flags == "--lora 4":
        assert invoke("export", run, "--adapter", "--out", tmp_path / "adapter").code == 0
        adapted = peft.PeftModel.from_pretrained(samples.load("model"), tmp_path / "adapter")
        tokens = [list(PROMPT.encode())]
        wanted = samples.logits_of(samples.load(out), tokens)
        np.testing.assert_allclose(samples.logits_of(adapted, tokens), wanted, atol=2e-4)
        assert_transformers_agrees(tmp_path / "adapter", out)


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor"])
def test_two_devices_train_as_one_does(strategy, tmp_path):
    train("sft", tmp_path / "one", "--from", "model", "--lr", 1e-3)
    spread = "--devices", 2, "--strategy", strategy
    train("sft", tmp_path / "two", "--from", "model", "--lr", 1e-3, *spread)
    np.testing.assert_allclose(losses(tmp_path / "two"), losses(tmp_path / "one"), atol=1e-4)


@pytest.mark.exhaustive
def test_two_devices_decode_as_one_does():
    (one, tokenizer), two = (
        load_language("model", "cpu"),
        load("model", ["cpu", "cpu:1"], strategy="tensor"),
    )
    texts = [
        "".join(generate(x, tokenizer, list(PROMPT.encode()), 12, 1.0, seed=1)) for x in (one, two)
    ]
    assert texts[0] == texts[1]
