"""What a mixture of experts computes, and that its routing costs no compiling."""

import numpy as np
import pytest

import engine
import engine.nn.functional as F
from engine import nn
from tests.zoo.families.samples import each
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
