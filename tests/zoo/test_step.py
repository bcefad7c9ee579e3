"""The training step: accumulation, precision, loss scaling and clipping."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import engine
from engine import nn
from zoo import optim
from zoo.base.errors import ZooError
from zoo.config.sections import TrainConfig
from zoo.runs import checkpoint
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


def resumed_fp16(path, scale, clean_steps):
    """From the scaler's tensors as zoo 0.1.0 stored them."""
    stored = {"scale": np.array(scale, np.float32), "clean_steps": np.array(clean_steps, np.int32)}
    save_file(checkpoint.with_prefix("loss_scale", stored), path)
    weight, step = make(lr=0.125, dtype="fp16")
    targets = checkpoint.with_prefix("loss_scale", step.scaler.tensors())
    checkpoint.restore(targets, checkpoint.load(path)[0], path)
    return step, lambda: (weight.item(), *(each.item() for each in targets.values()))


def test_fp16_resumes_the_first_releases_scale_bit_for_bit(tmp_path):
    step, state = resumed_fp16(tmp_path / "step.safetensors", 2**13, 1998)
    for value, weight, scale, clean_steps in [  # What zoo 0.1.0 went on to compute.
        (0.3, "0x1.ecccp-1", 2**13, 1999),
        (0.7, "0x1.bffcp-1", 2**14, 0),
        (5.1, "0x1.bffcp-1", 2**13, 0),
        (0.9, "0x1.8664p-1", 2**13, 1),
    ]:
        step([batch(value, value)])
        assert state() == (float.fromhex(weight), scale, clean_steps)


def test_fp16s_scale_stops_growing_at_its_limit(tmp_path):
    step, state = resumed_fp16(tmp_path / "step.safetensors", 2**24, 1999)
    step([batch()])
    assert state() == (1, 2**24, 0)


@pytest.mark.parametrize("recompute", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_fp8_narrows_the_blocks_and_not_the_head(recompute):
    """1 + 1/32 is a bfloat16, and as an 8-bit float it is 1."""
    model = nn.Sequential(nn.Sequential(nn.Linear(128, 128, False)), nn.Linear(128, 128, False))
    for weight in model.parameters():
        weight.data = engine.eye(128) * (1 + 1 / 32)
    config = TrainConfig(device="cpu", dtype="fp8", checkpoint_activations=recompute)
    step = TrainStep(model, masked_outputs, [optim.SGD(model.parameters(), lr=0.5)], config)
    assert step([(engine.ones(1, 128), engine.ones(1, 128))]).item() == 1 + 1 / 32
    assert [each[0, 1].item() for each in model.parameters()] == [-1 / 256] * 2


def test_fp8_refuses_a_model_that_it_would_not_change():
    with pytest.raises(ZooError, match="128 inputs and outputs or more"):
        make(dtype="fp8")
