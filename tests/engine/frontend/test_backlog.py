"""What a loop keeps holds its own value, and not the batches that it came from."""

import gc

import numpy as np
import pytest

import engine
from engine import nn

STEPS, BATCH = 150, (256, 1024)
BATCH_BYTES = 4 * BATCH[0] * BATCH[1]


def losses(model, x, kept):
    with engine.no_grad():
        kept.append(model(x).square().mean())


def predictions(model, x, kept):
    with engine.no_grad():
        kept.append(model(x).argmax(1))


def total(model, x, kept):
    with engine.no_grad():
        kept[:] = [sum(kept) + model(x).square().mean()]


def detached_outputs(model, x, kept):
    output = model(x)
    output.square().mean().backward()
    kept.append(output.detach())


def total_of_trained_losses(model, x, kept):
    loss = model(x).square().mean()
    loss.backward()
    kept[:] = [sum(kept) + loss.detach()]


def loop(keep, is_eager):
    engine.manual_seed(0)
    model, kept = nn.Sequential(nn.Linear(BATCH[1], 8), nn.ReLU(), nn.Linear(8, 2)), []
    batch = np.random.default_rng(0).random(BATCH, np.float32)
    gc.collect()
    before = engine.memory_allocated("cpu")
    for step in range(STEPS):
        keep(model, engine.tensor(batch + step), kept)
        if is_eager:
            engine.realize(kept[-1])
    return engine.memory_allocated("cpu") - before, engine.stack(kept).numpy()


@pytest.mark.parametrize(
    "keep", [losses, predictions, total, detached_outputs, total_of_trained_losses]
)
def test_kept_results_let_go_of_their_batches(keep):
    held, values = loop(keep, is_eager=False)
    assert held < 30 * BATCH_BYTES
    np.testing.assert_allclose(values, loop(keep, is_eager=True)[1], rtol=1e-4)


def test_synchronize_leaves_no_work():
    x = engine.ones(64, 64).realize()
    y = (x @ x).relu()
    engine.synchronize("cpu")
    with engine.profile() as profile:
        assert y.numpy()[0, 0] == 64
    assert profile.kernels == 0


def test_weights_that_were_never_used_stay_uncomputed():
    unused = nn.Linear(4096, 4096)
    before = engine.memory_allocated("cpu")
    for _ in range(40):
        engine.tensor(np.zeros(BATCH, np.float32))
    assert engine.memory_allocated("cpu") - before < unused.weight.numel()
