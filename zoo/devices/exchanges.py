"""Checks each kind of exchange between devices against NumPy, and measures its bandwidth."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import engine
from engine import Tensor, distributed
from zoo.devices.placement import Placement

CARD_VALUES, HOST_VALUES = 1 << 25, 1 << 20  # Of float32, in the tensor that is exchanged.
_REPEATS = 5


class Checked(NamedTuple):
    wrong_ranks: list[int]
    seconds: float
    sent_bytes: int  # By each device.


def check_exchanges(placement: Placement) -> dict[str, Checked]:
    """Every rank calls it. The values are small whole numbers, so sums are exact in any order."""
    devices, count = placement.device, placement.count
    size = HOST_VALUES if engine.device(devices).type == "cpu" else CARD_VALUES
    ramp, factors = np.arange(size, dtype=np.float32) % 251, np.arange(count) % 7 + 1.0
    own = (factors[list(rows), None] for rows in distributed.own_rows(count, devices))
    parts = [engine.tensor(each.astype(np.float32) * ramp, device="cpu") for each in own]
    rows, line = distributed.from_shards(parts, devices, count), engine.tensor(ramp, device="cpu")
    return {
        "all-reduce": _check(lambda x: x.sum(0), rows, factors.sum() * ramp),
        "reduce-scatter": _check(lambda x: x.sum(0).shard(devices, 0), rows, factors.sum() * ramp),
        "all-gather": _check(lambda x: x.shard(devices), line.shard(devices, 0).realize(), ramp),
        "send and receive": _check(lambda x: x.amax(0), rows, factors.max() * ramp),
    }


def _check(exchange: Callable[[Tensor], Tensor], given: Tensor, expected: NDArray[Any]) -> Checked:
    jitted = engine.jit(exchange, pure=True)
    for _ in range(2):  # The first compiles and connects, and the second records the launches.
        jitted(given)
    engine.synchronize(given.device)
    with engine.profile() as profile:
        distributed.barrier()
        start = time.perf_counter()
        for _ in range(_REPEATS):
            result = jitted(given)
        engine.synchronize(given.device)
        seconds = (time.perf_counter() - start) / _REPEATS
    held = zip(result.shards(), distributed.own_regions(result), strict=True)
    sound = [np.array_equal(x.numpy(), expected[distributed.region_index(at)]) for x, at in held]
    verdicts, times = zip(*distributed.all_gather_object((sound, seconds)), strict=True)
    wrong = [rank for rank, is_sound in enumerate(np.concatenate(verdicts)) if not is_sound]
    return Checked(wrong, max(times), max(profile.sent_bytes.values()) // _REPEATS)
