"""One of each kind of GPU-shaped kernel, and what any runtime must do, on OpenCL and Vulkan."""

import numpy as np
import pytest
import torch

import engine
from engine.targets import registry

# Each takes the library, a [70, 132] matrix, and 70 indices below 132.
KERNELS = {
    "map": lambda lib, x, i: lib.nn.functional.gelu(x) * x[0] + lib.sin(x * 1e6),
    "ragged_map": lambda lib, x, i: lib.cat([x[:, 1:], x[:, :6].flip(0)], 1).t().contiguous(),
    "half_map": lambda lib, x, i: x.half().float() + x.bfloat16().float(),
    "row_reduction": lambda lib, x, i: x.sum(1),
    "column_reduction": lambda lib, x, i: x.amax(0),
    "split_reduction": lambda lib, x, i: (x[:, :, None] * x[:, None, :]).abs().mean(),
    "split_columns": lambda lib, x, i: (x[:, :, None] - x[:, None, :8]).abs().mean((0, 1)),
    "argmax": lambda lib, x, i: x.argmax(1),
    "softmax": lambda lib, x, i: x.softmax(1),
    "layer_norm": lambda lib, x, i: lib.nn.functional.layer_norm(x, (132,)),
    "cross_entropy": lambda lib, x, i: lib.nn.functional.cross_entropy(x, i),
    "scan": lambda lib, x, i: x.cumsum(1),
    "sort": lambda lib, x, i: x.sort(1).indices,
    "gather": lambda lib, x, i: x[:, i],
    "scatter": lambda lib, x, i: x.index_add(1, i, x[:, :70]),
    "pool": lambda lib, x, i: lib.nn.functional.max_pool2d(x[None], 3, 2, 1),
    "matrix_vector": lambda lib, x, i: x @ x[0],
    "template": lambda lib, x, i: (x @ x.t() + x[:, 0]).relu(),
}


@pytest.mark.parametrize("kind", KERNELS)
def test_each_kind_of_kernel(portable, kind):
    random = np.random.default_rng(0)
    arrays = random.standard_normal((70, 132), np.float32), random.integers(0, 132, 70)
    actual = KERNELS[kind](engine, *(engine.tensor(array, device=portable) for array in arrays))
    expected = KERNELS[kind](torch, *map(torch.tensor, arrays))
    np.testing.assert_allclose(actual.cpu().numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)


def test_replay_follows_new_inputs_and_a_moved_workspace(portable):
    step = engine.jit(lambda x: (x - x.mean(0)).cumsum(1).sum(0))
    for seed in range(4):
        x = np.random.default_rng(seed).standard_normal((33, 20), np.float32) + np.eye(33, 20)
        result = step(engine.tensor(x, device=portable)).cpu().numpy()
        np.testing.assert_allclose(result, (x - x.mean(0)).cumsum(1).sum(0), atol=1e-9)
        engine.empty_cache(portable)


def test_an_index_out_of_range_is_reported(portable):
    values = engine.tensor([1.0, 2.0, 3.0], device=portable)
    with pytest.raises(engine.OutOfRangeError, match="1000000"):
        values[engine.tensor([0, 1_000_000], device=portable)].tolist()


def test_a_profile_times_each_kernel(portable):
    x = engine.tensor(np.ones((70, 132), np.float32), device=portable)
    with engine.profile(timed=True) as profile:
        assert x.sum(1).tolist() == [132] * 70
    assert len(profile.records) == profile.kernels > 0
    assert all(record.seconds > 0 for record in profile.records)


def test_the_host_may_change_an_array_after_writing_it(portable):
    device, array = registry.get(portable), np.zeros(4, np.int64)
    blocks = []
    for number in range(200):
        array[:] = number
        blocks.append(device.upload(array))
    assert [device.download(block, (4,), array.dtype)[3] for block in blocks] == list(range(200))
