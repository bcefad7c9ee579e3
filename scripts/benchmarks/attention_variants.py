"""Each variant of attention, forward and backward, beside the causal kernel and PyTorch."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import engine
from benchmarks.race import Contender, Options, disagreement, race
from benchmarks.reference import TORCH_DTYPES
from benchmarks.tables import duration, print_table, verdict
from zoo.devices.hardware import DTYPES

GPU_SHAPE, CPU_SHAPE = (4, 4096, 16, 128), (2, 512, 4, 64)  # batch, tokens, heads, features
CAP, DROPOUT = 30.0, 0.1
BLOCK = 128  # queries and keys. A kernel computes the whole of one in which any pair is seen.


class Variant(NamedTuple):
    """All are causal. Windows and documents span a quarter of the tokens."""

    dropout: bool = False
    bias: bool = False
    narrow: bool = False  # whether the values have half the features
    window: bool = False
    documents: bool = False
    masked: bool = False  # whether those two are given as a mask
    cap: bool = False
    sinks: bool = False
    written_out: bool = False

    def seen(self, tokens: int) -> Any:
        query, key = np.arange(tokens)[:, None], np.arange(tokens)
        seen, span = key <= query, tokens // 4
        seen &= query - key < span if self.window else True
        return seen & (query // span == key // span) if self.documents else seen


VARIANTS = {
    "causal": Variant(),
    "dropout": Variant(dropout=True),
    "learned bias": Variant(bias=True),
    "narrow values": Variant(narrow=True),
    "window": Variant(window=True),
    "documents": Variant(documents=True),
    "documents as a mask": Variant(documents=True, masked=True),
    "capped scores": Variant(cap=True),
    "sinks": Variant(sinks=True),
    "written out": Variant(written_out=True),
}


def written_out(library: Any, variant: Variant, seen: Any, *tensors: Any) -> Any:
    query, key, value, _, sinks = tensors
    scores = query @ key.mT * query.shape[-1] ** -0.5
    scores = (scores / CAP).tanh() * CAP if variant.cap else scores
    scores = scores.masked_fill(~seen, -math.inf)
    if not variant.sinks:
        return scores.softmax(-1).to(value.dtype) @ value
    extra = sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)
    return library.cat([scores, extra], -1).softmax(-1)[..., :-1] @ value


def ours(variant: Variant, seen: Any, *tensors: Any) -> Any:
    if variant.written_out:
        return written_out(engine, variant, seen, *tensors)
    (query, key, value, bias, sinks), span = tensors, len(seen) // 4
    numbers = engine.arange(len(seen), device=seen.device) // span
    return engine.nn.functional.scaled_dot_product_attention(
        *(query, key, value, seen if variant.masked else bias if variant.bias else None),
        dropout_p=DROPOUT * variant.dropout,
        is_causal=True,
        window=span if variant.window else None,
        softcap=CAP if variant.cap else None,
        sinks=sinks if variant.sinks else None,
        documents=numbers if variant.documents and not variant.masked else None,
    )


def theirs(variant: Variant, seen: Any, *tensors: Any) -> Any:
    """PyTorch's own attention, wherever its arguments can say the same."""
    if variant.cap or variant.sinks or variant.written_out:
        return written_out(torch, variant, seen, *tensors)
    query, key, value, bias, _ = tensors
    mask = seen if variant.window or variant.documents else None
    mask = bias.masked_fill(~seen, -math.inf) if variant.bias else mask
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, mask, DROPOUT * variant.dropout, is_causal=mask is None)


def both_ways(library: Any, attend: Callable[..., Any], variant: Variant, *tensors: Any) -> Any:
    """A sample of the output and of three gradients, and then all the results."""
    seen, gradient, *operands = tensors
    leaves = [x.detach().requires_grad_() for x in operands]
    y = attend(variant, seen, *(x.transpose(1, 2) for x in leaves[:3]), *leaves[3:]).transpose(1, 2)
    trained = [*leaves[:3], *[leaves[3]] * variant.bias, *[leaves[4]] * variant.sinks]
    results = [y.detach(), *library.autograd.grad(y, trained, gradient)]
    return [library.cat([x[-1, ::61, -1] for x in results[:4]], -1), *results]


def contenders_for(variant: Variant, shape: tuple[int, ...], options: Options) -> list[Contender]:
    (_, tokens, heads, features), random = shape, np.random.default_rng(0)
    values = (*shape[:3], features // (1 + variant.narrow))
    shapes = (
        values,
        shape,
        shape,
        values,
        (heads, tokens, tokens) if variant.bias else (1,),
        (heads,),
    )
    arrays = [random.standard_normal(each, np.float32) for each in shapes]
    mine = [engine.tensor(x, device=options.device).to(DTYPES[options.dtype]) for x in arrays]
    engine.realize(*(mine := [engine.tensor(variant.seen(tokens), device=options.device), *mine]))
    its = [torch.tensor(variant.seen(tokens), device=options.peer)]
    its += [torch.tensor(x).to(options.peer, TORCH_DTYPES[options.dtype]) for x in arrays]
    step = engine.jit(lambda *tensors: both_ways(engine, ours, variant, *tensors), pure=True)
    return [
        Contender("zoo", lambda: step(*mine)[0]),
        Contender("torch", lambda: both_ways(torch, theirs, variant, *its)[0]),
    ]


def variants(options: Options, tolerance: float) -> bool:
    batch, tokens, heads, features = shape = GPU_SHAPE if options.on_gpu else CPU_SHAPE
    rows, rates, errors = [], [], []
    for name, variant in VARIANTS.items():
        mine, other = contenders = contenders_for(variant, shape, options)
        race(contenders, options)
        products = 4 * features + 3 * features // (1 + variant.narrow)
        rate, seen = 2 * batch * heads * products / mine.seconds, variant.seen(tokens)
        blocks = seen.reshape(tokens // BLOCK, BLOCK, -1, BLOCK).any((1, 3))
        rates.append(rate * np.array([seen.sum(), blocks.sum()]))
        errors += [] if variant.dropout else [disagreement(mine, other)]  # the draws differ
        rows.append(
            [
                name,
                f"{1e-9 * rates[-1][0]:,.0f}",
                *(f"{share:.0%}" for share in rates[-1] / rates[0]),
                f"{other.seconds / mine.seconds:.0%}",
                duration(mine.seconds),
                f"{(mine.peak_bytes or 0) / 2**20:,.0f}",
                "" if variant.dropout else verdict(errors[-1], tolerance),
            ]
        )
    print(f"\nVariants at {'x'.join(map(str, shape))}, counting only the pairs that are seen")
    speeds = ["GFLOP/s", "of causal", "by whole blocks", "ours / PyTorch", "our time"]
    print_table(["variant", *speeds, "peak MiB", "difference"], rows)
    return all(error <= tolerance for error in errors)
