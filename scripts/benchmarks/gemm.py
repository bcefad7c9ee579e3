"""Matrix products, at round sizes and at prime ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import engine
from benchmarks.race import Contender, Options, disagreement, race
from benchmarks.reference import TORCH_DTYPES
from benchmarks.tables import duration, print_table, verdict
from zoo.devices.hardware import DTYPES

CPU_SIZES = [(512,) * 3, (509,) * 3, (1024,) * 3, (1021, 1031, 1019), (2048,) * 3, (2039,) * 3]
GPU_SIZES = [(4096,) * 3, (4093, 4099, 4091), (32768, 3072, 768), (32768, 768, 3072)]
TOLERANCES = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 2e-3, "fp8": 2e-2, "int8": 0, "tf32": 4e-3}
# cuBLAS takes 8-bit operands only if they are contiguous along the depth, in whole vectors.
BYTE_SIZES = [
    (4096,) * 3,
    (8192,) * 3,
    (16384, 8192, 2048),
    (16384, 2048, 8192),
    (8192, 2048, 16384),
]


def contenders_for(size: Sequence[int], options: Options) -> list[Contender]:
    rows, columns, depth = size
    random = np.random.default_rng(0)
    arrays = [
        random.standard_normal(shape, np.float32) for shape in ((rows, depth), (depth, columns))
    ]
    dtype = "fp32" if options.dtype == "tf32" else options.dtype
    ours = [engine.tensor(each, device=options.device).to(DTYPES[dtype]) for each in arrays]
    engine.realize(*ours)
    theirs = [torch.tensor(each).to(options.peer, TORCH_DTYPES[dtype]) for each in arrays]
    product = engine.jit(lambda left, right: left @ right, pure=True)
    contenders = [
        Contender("zoo", lambda: product(*ours)),
        Contender("torch (cuBLAS)" if options.on_gpu else "torch", lambda: torch.mm(*theirs)),
    ]
    if not options.on_gpu and options.dtype == "fp32":
        contenders.append(Contender("numpy", lambda: np.matmul(*arrays)))
    return contenders


def byte_contenders(size: Sequence[int], options: Options, fast: bool) -> list[Contender]:
    rows, columns, depth = size
    random, is_float = np.random.default_rng(0), options.dtype == "fp8"
    arrays = [
        30 * random.standard_normal((n, depth), np.float32).clip(-4, 4) for n in (rows, columns)
    ]

    def prepared(library: Any, device: str) -> tuple[Callable[..., Any], list[Any]]:
        dtype = library.float8_e4m3fn if is_float else library.int8
        operands = [library.tensor(each, device=device).to(dtype) for each in arrays]
        operands.append(library.tensor(1 / 30, device=device))

        def product(left: Any, right: Any, scale: Any) -> Any:
            if not is_float:
                return library._int_mm(left, right.T)
            settings = {"out_dtype": library.bfloat16, "use_fast_accum": fast}
            return library._scaled_mm(left, right.T, scale, scale, **settings)

        return product, operands

    (product, ours), (peer, theirs) = (
        prepared(engine, options.device),
        prepared(torch, options.peer),
    )
    engine.realize(*ours)
    return [
        Contender("zoo", partial(engine.jit(product, pure=True), *ours)),
        Contender("torch (cuBLAS)" if options.on_gpu else "torch", partial(peer, *theirs)),
    ]


def gemm(options: Options) -> bool:
    if options.dtype in ("fp8", "int8"):
        sizes = options.sizes or (BYTE_SIZES if options.on_gpu else CPU_SIZES[:1])
        titles = {False: "GEMM"} | ({True: "GEMM with fast sums"} if options.dtype == "fp8" else {})
        tables = [
            _table(title, sizes, partial(byte_contenders, fast=fast), options)
            for fast, title in titles.items()
        ]
        return all(tables)
    for library in (engine, torch):
        library.set_float32_matmul_precision("high" if options.dtype == "tf32" else "highest")
    sizes = options.sizes or (GPU_SIZES if options.on_gpu else CPU_SIZES)
    return _table("GEMM", sizes, contenders_for, options)


def _table(
    title: str,
    sizes: Sequence[Sequence[int]],
    make: Callable[[Sequence[int], Options], list[Contender]],
    options: Options,
) -> bool:
    rows, errors, tolerance = [], [], TOLERANCES[options.dtype]
    for size in sizes:
        ours, *others = contenders = make(size, options)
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
    print(f"\n{title}, median GFLOP/s")
    names = [each.name for each in contenders]
    print_table(["M x N x K", *names, "ours / best other", "first run", "difference"], rows)
    return all(error <= tolerance for error in errors)
