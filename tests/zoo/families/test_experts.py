"""What a mixture of experts computes, and that its routing costs no compiling."""

import copy

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file

import engine
import engine.nn.functional as F
import zoo
from engine import nn
from tests.zoo.families import samples
from tests.zoo.families.samples import each
from zoo import lora
from zoo.lora import switched
from zoo.models.decoders.experts import Experts, Mixture, balance_loss, sort_in_parts
from zoo.models.decoders.transformer_config import swiglu

COUNT, WIDTH, HIDDEN, TOKENS = 8, 16, 32, (2, 24)


@pytest.fixture
def experts():
    engine.manual_seed(0)
    layer = Experts(WIDTH, Mixture(COUNT, 2, HIDDEN), swiglu)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    engine.realize(*layer.parameters())
    return layer


def by_every_expert(experts, x, chosen, weights):
    layers = experts.gate, experts.up, experts.down
    gate, up, down = (
        layer.weight.detach().numpy().reshape(COUNT, -1, layer.weight.shape[1]) for layer in layers
    )
    gated = np.einsum("btw,ehw->bteh", x, gate)
    hidden = gated / (1 + np.exp(-gated)) * np.einsum("btw,ehw->bteh", x, up)
    outputs = np.einsum("bteh,ewh->btew", hidden, down)
    return (np.take_along_axis(outputs, chosen[..., None], 2) * weights[..., None]).sum(2)


@pytest.mark.parametrize("parts", each([1, 2], [2]))
@engine.no_grad()
def test_one_plan_serves_any_routing_and_computes_only_the_chosen(experts, parts, rng, cold):
    """In the last routing every token takes the same two experts, which drop none of them."""
    sort_in_parts(experts, parts)
    run, x = engine.jit(experts), rng.standard_normal((*TOKENS, WIDTH), np.float32)
    routings = [rng.random((*TOKENS, COUNT)).argsort()[..., :2] for _ in range(3)]
    for number, chosen in enumerate([*routings, np.tile([5, 2], (*TOKENS, 1))]):
        weights = rng.random(chosen.shape, np.float32)
        arguments = [engine.tensor(array) for array in (x, chosen, weights)]
        with engine.profile(timed=True) as profile:
            result = run(*arguments).numpy()
        np.testing.assert_allclose(result, by_every_expert(experts, x, chosen, weights), atol=1e-4)
        assert number == 0 or not profile.compiled
        products = sum(x.flops for x in profile.records if x.name.startswith("grouped"))
        assert products == 3 * 2 * chosen.size * WIDTH * HIDDEN


def test_padding_does_not_count_in_the_routers_loss(rng):
    logits = engine.tensor(rng.standard_normal((1, 10, COUNT), np.float32))
    padded = F.pad(logits, (0, 0, 0, 5), value=1.0)
    losses = [
        balance_loss([each], 2, engine.arange(each.shape[1])[None] < 10)
        for each in (logits, padded)
    ]
    assert losses[1].item() == pytest.approx(losses[0].item())


PROMPT = [list(b"The quick brown fox")]


@engine.no_grad()
def logits(model):
    return model(engine.tensor(PROMPT)).numpy()


@pytest.mark.parametrize(
    "name", each(["Qwen3Moe", "Mixtral", "GptOss", "Gemma4 experts"], ["GptOss"])
)
@pytest.mark.parametrize("targets", each(["gate_up_proj down_proj", "down_proj"], ["down_proj"]))
def test_adapters_of_experts_come_from_peft_and_go_back(name, targets, sample):
    folder, _ = sample(name)
    settings = peft.LoraConfig(
        **{"r": 2, "lora_alpha": 3, "use_rslora": True, "target_modules": ["q_proj"]},
        target_parameters=[f"experts.{each}" for each in targets.split()],
        init_lora_weights=False,
    )
    (theirs := peft.get_peft_model(samples.load(folder), settings)).save_pretrained("theirs")
    wanted, model = samples.logits_of(theirs, PROMPT), zoo.load("theirs")
    np.testing.assert_allclose(logits(model), wanted, atol=2e-4)
    zoo.save(model, "ours", adapter_of=folder)
    back = peft.PeftModel.from_pretrained(samples.load(folder), "ours")
    np.testing.assert_allclose(samples.logits_of(back, PROMPT), wanted, atol=2e-4)
    np.testing.assert_allclose(logits(lora.merge(model)), wanted, atol=2e-4)


@pytest.mark.exhaustive
def test_two_adapters_of_experts_stack_into_one(sample):
    def adapted(model, rank):
        for layer in lora.adapted_layers(lora.adapt(model, rank, 3)).values():
            engine.nn.init.normal_(layer.lora_b, std=0.1)
        return model

    folder, _ = sample("Qwen3Moe")
    earlier = adapted(zoo.load(folder), 2)
    later = adapted(lora.merge(copy.deepcopy(earlier)), 1)
    wanted = logits(later)
    assert lora.stack(later, earlier)
    zoo.save(later, "both", adapter_of=folder)
    back = peft.PeftModel.from_pretrained(samples.load(folder), "both")
    np.testing.assert_allclose(samples.logits_of(back, PROMPT), wanted, atol=2e-4)


@pytest.mark.exhaustive
def test_an_older_adapter_of_each_expert_merges_and_switches(sample):
    folder, _ = sample("Mixtral")
    settings = peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"])
    settings.base_model_name_or_path = str(folder)
    settings.save_pretrained("older")
    factors = {}
    for layer, expert, part in np.ndindex(2, 3, 3):
        name = (
            f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.w{part + 1}"
        )
        outputs, inputs = (32, 64) if part == 1 else (64, 32)
        factors[f"{name}.lora_A.weight"] = 0.1 * torch.randn(2, inputs)
        factors[f"{name}.lora_B.weight"] = 0.1 * torch.randn(outputs, 2)
    save_file(factors, "older/adapter_model.safetensors")
    theirs = peft.PeftModel.from_pretrained(samples.load(folder), "older")
    wanted = [samples.logits_of(x, PROMPT)[0] for x in (theirs, samples.load(folder))]
    layers = lora.adapted_layers(adapted := zoo.load("older"))
    np.testing.assert_allclose(logits(adapted)[0], wanted[0], atol=2e-4)
    own = {name: switched.Factors(x.lora_a, x.lora_b * x.scale) for name, x in layers.items()}
    switched.install(model := zoo.load(folder), [own])
    with engine.no_grad(), switched.choosing(model, engine.tensor([1, 0])):
        np.testing.assert_allclose(model(engine.tensor(PROMPT * 2)).numpy(), wanted, atol=2e-4)
