"""How `zoo train` fits a step into a device's memory."""

from pathlib import Path

import pytest

import engine
from tests.zoo.devices.conftest import assert_same_losses, losses
from zoo import hub
from zoo.models import LlamaConfig
from zoo.models.origin import Origin
from zoo.runs import checkpoint
from zoo.tokenizer import Tokenizer

pytestmark = pytest.mark.exhaustive


def test_a_run_that_would_not_fit_recomputes(zoo, recipes):
    flags = "--set=model.layers=8", "--batch-size=64", "--steps=3", "--device=cpu:5"
    command = "train", recipes / "llama.toml", *flags
    roomy = zoo(*command, "--dry-run", "--json").json
    assert "computed again" not in zoo(*command, "--out=roomy").err
    engine.set_memory_limit(roomy["memory_total"] * 0.6, "cpu:5")
    try:
        outcome = zoo(*command, "--out=tight")
    finally:
        engine.set_memory_limit(None, "cpu:5")
    assert (outcome.code, outcome.err.count("computed again")) == (0, 1)
    assert_same_losses(Path("tight"), Path("roomy"))


def test_16_bit_optimizer_state_is_planned_saved_and_split(zoo, trained, recipes):
    narrow = "--set=optimizer.all.state_dtype=bfloat16"
    facts = zoo("train", recipes / "llama.toml", narrow, "--dry-run", "--json").json
    assert facts["memory_optimizer"] == facts["memory_weights"]
    one = trained("llama", narrow)[0]
    assert_same_losses(one, trained("llama")[0], later=1e-2, close_steps=1)
    saved = checkpoint.load(one / "checkpoints/step-00000020.safetensors")[0]
    assert saved["optimizer.norm.weight.exp_avg"].dtype == "BF16"
    assert_same_losses(trained("llama", narrow, "--devices=2", "--strategy=fsdp")[0], one, 1e-3)


@pytest.mark.parametrize(("rows", "context", "gib"), [(2, 2048, 9), (1, 32768, 20)])
def test_qlora_on_the_8b_shape(zoo, rows, context, gib):
    (folder := Path("model")).mkdir()
    hub.describe_run(LlamaConfig.preset("8b"), Tokenizer.byte_level(), Origin(), folder)
    flags = "--from=model", "--lora=16", "--quantize=nf4", "--device=cuda:90", "--dry-run", "--json"
    facts = zoo("train", "sft", *flags, f"--batch-size={rows}", f"--context={context}").json
    assert facts["memory_total"] < gib << 30


@pytest.mark.parametrize("recipe", ["llama", "gpt2", "mixtral"])
def test_qlora_in_bf16_follows_float32_and_splits(trained, recipe):
    sizes = "--set=model.width=64", "--set=model.heads=2", "--steps=10"
    sizes += () if recipe == "gpt2" else ("--set=model.key_value_heads=2", "--set=model.hidden=64")
    flags = "--from", trained(recipe, *sizes)[0], "--lora=2", "--quantize=nf4", "--steps=4"
    flags += "--lr=0.01", "--set=eval.samples=1"
    mesh = "--devices=4", "--strategy=fsdp", "--tensor-parallel=2"
    wide = trained(recipe, *flags)[0]
    assert_same_losses(trained(recipe, *flags, *mesh)[0], wide)
    narrow = trained(recipe, *flags, "--dtype=bf16")[0]
    assert losses(narrow) == pytest.approx(losses(wide), abs=0.01)
