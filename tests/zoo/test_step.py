"""The training step: accumulation, precision, loss scaling and clipping."""

import numpy as np
import pytest

import engine
from engine import nn
from zoo import optim
from zoo.config.schema import TrainConfig
from zoo.train.step import TrainStep


def masked_outputs(model, batch):
    """With a weight of 1, each input is its own loss, and the loss's gradient as well."""
    inputs, mask = batch
    return (model(inputs).float() * mask).sum(), mask.sum()


def batch(*values):
    inputs, mask = np.zeros((2, 4, 1), np.float32)
    inputs[: len(values), 0], mask[: len(values)] = values, 1
    return engine.tensor(inputs), engine.tensor(mask)


def make(lr=1.0, reduction="mean", kind=optim.SGD, **train):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    config = TrainConfig(device="cpu", **train)
    optimizer = kind(model.parameters(), lr=lr)
    return model.weight, TrainStep(model, masked_outputs, [optimizer], config, reduction)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_accumulation_weighs_items_not_batches(dtype):
    weight, step = make(lr=0.25, accumulate=2, dtype=dtype)
    if step.scaler:
        step.scaler.tensors()["scale"].fill_(64)
    assert step([batch(1, 1, 1), batch(4)]).item() == pytest.approx(1.75)
    assert weight.item() == pytest.approx(1 - 0.25 * 1.75, rel=1e-3)
    before = weight.item()  # The next step starts from empty sums.
    assert step([batch(2), batch(2, 2)]).item() == pytest.approx(2 * before, rel=1e-3)


def test_a_summed_loss_moves_the_weights_by_the_sum_and_is_reported_as_a_mean():
    weight, step = make(reduction="sum")
    assert step([batch(1, 2)]).item() == 1.5
    assert weight.item() == 1 - 3


def test_a_batch_with_no_items_changes_nothing():
    weight, step = make()
    assert (step([batch()]).item(), weight.item()) == (0, 1)


def test_clipping_bounds_the_gradient():
    weight, step = make(clip_norm=0.5)
    step([batch(100)])
    assert weight.item() == pytest.approx(0.5)


def test_bf16_moves_weights_at_a_rate_far_below_its_precision():
    weight, step = make(lr=1e-5, kind=optim.Adam, dtype="bf16")
    for _ in range(10):
        step([batch(1)])
    assert weight.dtype == engine.float32
    assert 1 - weight.item() == pytest.approx(1e-4, rel=1e-2)


def test_fp16_skips_overflows_until_the_scale_fits():
    weight, step = make(lr=0.125, dtype="fp16")
    for scale in (2**15, 2**14, 2**13):  # The gradient is 4 times the scale; fp16 ends below 2**16.
        assert step([batch(4)]).item() == 4
        assert (weight.item(), step.scaler.tensors()["scale"].item()) == (1, scale)
    step([batch(4)])
    assert (weight.item(), step.scaler.tensors()["scale"].item()) == (0.5, 2**13)


def test_fp16_keeps_gradients_that_would_round_to_zero_and_grows_the_scale():
    weight, step = make(lr=2.0**24, reduction="sum", dtype="fp16")
    step.scaler.tensors()["scale"].fill_(2**10)
    step.scaler.tensors()["clean_steps"].fill_(1998)
    inputs, mask = batch(2**-14)
    for _ in range(2):
        step([(inputs, (mask * 2**-14).realize())])  # A gradient of 2**-28.
    assert weight.item() == 1 - 2 / 16
    assert step.scaler.tensors()["scale"].item() == 2**11
