"""Lists a step's slowest kernels against what the machine is measured to reach."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import engine
from benchmarks.gemm import byte_contenders, contenders_for
from benchmarks.race import Contender, Options, race
from benchmarks.tables import duration, print_table

COPY_BYTES = 256 << 20  # More than any cache holds.


def measure_limits(options: Options) -> tuple[float, float]:
    """The best FLOP/s of any library on a large product, and the bytes/s of a large copy."""
    options = replace(options, rounds=3)
    size = 8192 if options.on_gpu else 1536
    make = partial(byte_contenders, fast=True) if options.dtype == "fp8" else contenders_for
    products = make((size,) * 3, options)
    source, target = torch.ones(2, COPY_BYTES, dtype=torch.uint8, device=options.peer)
    copy = Contender("torch", lambda: target.copy_(source)[0])
    race([*products, copy], options)
    return 2 * size**3 / min(min(each.samples) for each in products), (
        2 * COPY_BYTES / min(copy.samples)
    )


def print_slowest_kernels(run: Callable[[], Any], options: Options) -> None:
    with engine.profile(timed=True) as profile:
        run()
        engine.synchronize(options.device)
    launches = defaultdict(list)
    for record in profile.records:
        launches[record.name, record.flops, record.bytes].append(record.seconds)
    total = sum(record.seconds for record in profile.records)
    flop_limit, byte_limit = measure_limits(options)
    rows = []
    for (name, flops, moved), times in sorted(launches.items(), key=lambda item: -sum(item[1])):
        seconds = max(sum(times) / len(times), 1e-9)
        rows.append(
            [
                name,
                str(len(times)),
                duration(sum(times)),
                f"{sum(times) / total:.0%}",
                f"{flops / seconds / 1e9:,.0f}",
                f"{moved / seconds / 1e9:,.1f}",
                f"{max(flops / flop_limit, moved / byte_limit) / seconds:.0%}",
            ]
        )
    print(
        f"\nThe slowest of {len(profile.records)} kernels ({duration(total)} one by one). "
        f"Measured limits: {flop_limit / 1e9:,.0f} GFLOP/s, {byte_limit / 1e9:,.0f} GB/s"
    )
    header = ["kernel", "launches", "time", "share", "GFLOP/s", "GB/s", "of nearer limit"]
    print_table(header, rows[: options.kernels])
