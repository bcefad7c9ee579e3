"""Matrix products, at round sizes and at prime ones."""

from collections.abc import Sequence

import numpy as np
import torch

import engine
from benchmarks.race import Contender, Options, disagreement, race
from benchmarks.reference import TORCH_DTYPES
from benchmarks.tables import duration, print_table, verdict
from zoo.devices.hardware import DTYPES

CPU_SIZES = [(512,) * 3, (509,) * 3, (1024,) * 3, (1021, 1031, 1019), (2048,) * 3, (2039,) * 3]
GPU_SIZES = [(4096,) * 3, (4093, 4099, 4091), (32768, 3072, 768), (32768, 768, 3072)]
TOLERANCES = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 2e-3}


def contenders_for(size: Sequence[int], options: Options) -> list[Contender]:
    rows, columns, depth = size
    random = np.random.default_rng(0)
    arrays = [
        random.standard_normal(shape, np.float32) for shape in ((rows, depth), (depth, columns))
    ]
    ours = [engine.tensor(each, device=options.device).to(DTYPES[options.dtype]) for each in arrays]
    engine.realize(*ours)
    theirs = [torch.tensor(each).to(options.peer, TORCH_DTYPES[options.dtype]) for each in arrays]
    product = engine.jit(lambda left, right: left @ right, pure=True)
    contenders = [
        Contender("zoo", lambda: product(*ours)),
        Contender("torch (cuBLAS)" if options.on_gpu else "torch", lambda: torch.mm(*theirs)),
    ]
    if not options.on_gpu and options.dtype == "fp32":
        contenders.append(Contender("numpy", lambda: np.matmul(*arrays)))
    return contenders


def gemm(options: Options) -> bool:
    rows, errors, tolerance = [], [], TOLERANCES[options.dtype]
    for size in options.sizes or (GPU_SIZES if options.on_gpu else CPU_SIZES):
        ours, *others = contenders = contenders_for(size, options)
        race(contenders, options)
        errors.append(np.max([disagreement(ours, other) for other in others]))
        rows.append(
            [
                "x".join(map(str, size)),
                *(f"{2e-9 * np.prod(size) / each.seconds:,.0f}" for each in contenders),
                f"{min(other.seconds for other in others) / ours.seconds:.0%}",
                duration(ours.first_seconds),
                verdict(errors[-1], tolerance),
            ]
        )
    print("\nGEMM, median GFLOP/s")
    names = [each.name for each in contenders]
    print_table(["M x N x K", *names, "ours / best other", "first run", "difference"], rows)
    return all(error <= tolerance for error in errors)
