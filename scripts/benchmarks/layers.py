"""The products of the models' linear layers and 1×1 convolutions: forward, and both gradients."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import engine
from benchmarks.gemm import TOLERANCES
from benchmarks.race import Contender, Options, race
from benchmarks.reference import TORCH_DTYPES
from benchmarks.tables import print_table, verdict
from zoo.base.errors import ZooError
from zoo.devices.hardware import DTYPES

# Rows, and (inputs, outputs) for each layer. Vocabularies are padded, as cuBLAS is slow otherwise.
LAYERS = {
    "GPT-2": {32768: [(768, 2304), (768, 768), (768, 3072), (3072, 768), (768, 50304)]},
    "BERT": {16384: [(768, 768), (768, 3072), (3072, 768)], 2432: [(768, 768), (768, 30528)]},
    "Llama": {8192: [(2048, 2048), (2048, 512), (2048, 8192), (8192, 2048), (2048, 128256)]},
    "ResNet-50": {
        802816: [(64, 64), (64, 256), (256, 64), (256, 128)],
        200704: [(128, 512), (512, 128), (256, 512), (512, 256)],
        50176: [(256, 1024), (1024, 256), (512, 1024), (1024, 512)],
        12544: [(512, 2048), (2048, 512), (1024, 2048)],
        256: [(2048, 1000)],
    },
}
# Of the input x, the weight w and the output's gradient g.
PASSES: dict[str, Callable[[Any, Any, Any], tuple[Any, Any]]] = {
    "forward": lambda x, w, g: (x, w.T),
    "to input": lambda x, w, g: (g, w),
    "to weight": lambda x, w, g: (g.T, x),
}
FLOPS_AT_ONCE, BYTES_AT_ONCE, MOST_COPIES = 2e11, 1e9, 64
CORNER = 32  # rows and columns that are checked


def layer_products(options: Options) -> bool:
    if not options.device.startswith("cuda"):
        raise ZooError("layers has the shapes of training on a GPU; use gemm for other devices.")
    rows, shares, errors = [], [], []
    for model, layers in LAYERS.items():
        for size in ((count, *layer) for count, some in layers.items() for layer in some):
            cells = []
            for ours, theirs, flops, error in _time_passes(size, options):
                shares.append(theirs / ours)
                errors.append(error)
                cells.append(f"{flops / ours / 1e12:.0f}, {shares[-1]:.0%}")
            rows.append([model, "{:,} × {} → {}".format(*size), *cells])
    print("\nTFLOP/s, and the share of cuBLAS's")
    print_table(["model", "layer", *PASSES], rows)
    tolerance = TOLERANCES[options.dtype]
    print(
        f"  geometric mean {statistics.geometric_mean(shares):.1%}, least {min(shares):.0%}; "
        f"difference {verdict(max(errors), tolerance)}"
    )
    return max(errors) <= tolerance


def _time_passes(size: tuple[int, int, int], options: Options) -> list[tuple[float, ...]]:
    """A short product takes less time than a call, so each side runs several in one CUDA graph."""
    (rows, inputs, outputs), flops = size, 2 * math.prod(size)
    shapes = (rows, inputs), (outputs, inputs), (rows, outputs)
    nbytes = 2 * sum(map(math.prod, shapes))
    copies = min(math.ceil(min(FLOPS_AT_ONCE / flops, BYTES_AT_ONCE / nbytes)), MOST_COPIES)

    def operands(library: Any, device: str, dtype: Any) -> list[list[Any]]:
        return [
            [library.randn(x, device=device, dtype=dtype) for x in shapes] for _ in range(copies)
        ]

    ours = operands(engine, options.device, DTYPES[options.dtype])
    engine.realize(*(x for copy in ours for x in copy))
    theirs = operands(torch, options.peer, TORCH_DTYPES[options.dtype])
    found = []
    for pair in PASSES.values():
        products = engine.jit(partial(_corners, pair, ours), pure=True)
        graph = _captured([pair(*copy) for copy in theirs])
        sides = [Contender("zoo", _unread(products)), Contender("torch", _unread(graph.replay))]
        race(sides, options)
        error = _corner_error(products()[0], *pair(*ours[0]))
        if _flops_of(products) < copies * flops:
            raise ZooError("the engine left out part of a product, so its time means nothing.")
        found.append((*(side.seconds / copies for side in sides), flops, error))
    return found


def _corners(pair: Callable[..., Any], copies: Sequence[Sequence[engine.Tensor]]) -> engine.Tensor:
    """The products stay in the plan's workspace, as PyTorch's do in its graph's."""
    return engine.stack([engine.matmul(*pair(*x))[-CORNER:, -CORNER:] for x in copies]).float()


def _flops_of(run: Callable[[], Any]) -> int:
    with engine.profile(timed=True) as profile:
        run()
    return sum(record.flops for record in profile.records)


def _unread(run: Callable[[], Any]) -> Callable[[], float]:
    return lambda: (run(), 0.0)[1]


def _captured(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> torch.cuda.CUDAGraph:
    """The products side by side, as the engine's graph has them."""
    graph, streams = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in pairs]
    for stream, pair in zip(streams, pairs, strict=True):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.mm(*pair)  # so that cuBLAS has its workspace
    with torch.cuda.graph(graph):
        results = []
        for stream, pair in zip(streams, pairs, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                results.append(torch.mm(*pair))
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
    return graph


def _corner_error(corner: engine.Tensor, left: engine.Tensor, right: engine.Tensor) -> float:
    parts = corner, left[-CORNER:], right[:, -CORNER:]
    found, rows, columns = (torch.tensor(x.float().numpy()) for x in parts)
    expected = rows @ columns
    return float((found - expected).abs().max() / expected.abs().max())
