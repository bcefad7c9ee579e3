"""Attention, forward and backward together, on views of [batch, position, head, feature]."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import engine
from benchmarks.attention_variants import variants
from benchmarks.race import Contender, Options, disagreement, race
from benchmarks.reference import TORCH_DTYPES
from benchmarks.tables import duration, print_table, verdict
from zoo.devices.hardware import DTYPES

TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 4e-3}


class Shape(NamedTuple):
    batch: int
    tokens: int
    heads: int
    features: int
    causal: bool

    @property
    def flops(self) -> int:
        """Of the two products forward and the five backward."""
        return 7 * math.prod(self[:4]) * self.tokens * (1 if self.causal else 2)


CPU_SHAPES = [Shape(2, 512, 6, 64, True)]
GPU_SHAPES = [
    *(Shape(4, 4096, 2048 // size, size, causal) for size in (64, 128) for causal in (False, True)),
    Shape(32, 1024, 12, 64, True),
]


def both_ways(library: Any, causal: bool, *tensors: Any) -> list[Any]:
    """A sample of all four results, and then the results."""
    *operands, gradient = tensors
    operands = [x.detach().requires_grad_() for x in operands]
    views = (x.transpose(1, 2) for x in operands)
    y = library.nn.functional.scaled_dot_product_attention(*views, is_causal=causal).transpose(1, 2)
    results = [y.detach(), *library.autograd.grad(y, operands, gradient)]
    return [library.stack([x[-1, ::61, -1] for x in results]), *results]


def torch_sample(backend: SDPBackend, causal: bool, tensors: Sequence[torch.Tensor]) -> Any:
    with sdpa_kernel(backend):
        return both_ways(torch, causal, *tensors)[0]


def contenders_for(shape: Shape, options: Options) -> list[Contender]:
    random, copies = np.random.default_rng(0), (shape.batch, 1, 1, 1)
    arrays = random.standard_normal((4, 1, *shape[1:4]), np.float32)
    ours = [engine.tensor(each, device=options.device) for each in arrays]
    engine.realize(*(ours := [each.to(DTYPES[options.dtype]).repeat(copies) for each in ours]))
    place = options.peer, TORCH_DTYPES[options.dtype]
    theirs = [torch.tensor(each).to(*place).repeat(copies) for each in arrays]
    backends = {"torch (flash)": SDPBackend.FLASH_ATTENTION}
    if options.on_gpu and options.dtype == "fp32":
        backends = {"torch (efficient)": SDPBackend.EFFICIENT_ATTENTION}
    elif options.on_gpu:
        backends["torch (cuDNN)"] = SDPBackend.CUDNN_ATTENTION
    step = engine.jit(lambda *tensors: both_ways(engine, shape.causal, *tensors), pure=True)
    return [
        Contender("zoo", lambda: step(*ours)[0]),
        *(
            Contender(name, partial(torch_sample, backend, shape.causal, theirs))
            for name, backend in backends.items()
        ),
    ]


def attention(options: Options) -> bool:
    rows, errors, tolerance = [], [], TOLERANCES[options.dtype]
    for shape in GPU_SHAPES if options.on_gpu else CPU_SHAPES:
        ours, *others = contenders = contenders_for(shape, options)
        race(contenders, options)
        errors.append(np.max([disagreement(ours, other) for other in others]))
        rows.append(
            [
                "x".join(map(str, shape[:4])) + " causal" * shape.causal,
                *(f"{1e-9 * shape.flops / each.seconds:,.0f}" for each in contenders),
                f"{min(other.seconds for other in others) / ours.seconds:.0%}",
                duration(ours.seconds),
                duration(ours.first_seconds),
                verdict(errors[-1], tolerance),
            ]
        )
    print("\nAttention forward and backward, median GFLOP/s")
    names = [each.name for each in contenders]
    columns = ["ours / best other", "our time", "first run", "difference"]
    print_table(["batch x tokens x heads x features", *names, *columns], rows)
    return variants(options, tolerance) and all(error <= tolerance for error in errors)
