"""Fits the rates of engine/targets/nvidia/kernels/cost.py to times measured on a card.

    python scripts/fit_cost_model.py measure TIMES.json [TILINGS FOR EACH PRODUCT]
    python scripts/fit_cost_model.py fit TIMES.json

Only measuring needs the card. Fitting prints the new rates, and how they and the present ones do
on products that the fit has not seen.
"""

import dataclasses
import json
import math
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

import engine
import engine.nn.functional as F
from engine.base.opcodes import Op
from engine.graph.flat import FlatGraph, storage_of
from engine.graph.node import Node
from engine.ir.target import Target
from engine.kernels.gemm import epilogues
from engine.kernels.gemm.epilogues import EpilogueCost
from engine.kernels.gemm.template import Template
from engine.passes.options import Options
from engine.passes.pipeline import compile_plan, run_passes
from engine.targets import registry
from engine.targets.nvidia import BACKEND, kernels
from engine.targets.nvidia.kernels.candidates import Candidate, candidates
from engine.targets.nvidia.kernels.cost import RATES, Rates, cycles
from engine.targets.nvidia.target import is_hopper, target_of

_RUNS = 7
_PULL = 0.05  # of each rate towards its present value, so that those the times do not show stay
Group = list[tuple[Candidate, EpilogueCost, float]]  # one product's tilings, with their seconds


def _operand(*shape: int) -> engine.Tensor:
    return engine.Tensor._of(Node(Op.INPUT, (), None, shape, engine.bfloat16, "cpu"))


def _layer(rows: int, inputs: int, outputs: int, is_fused: bool = False) -> engine.Tensor:
    y = F.linear(_operand(rows, inputs), _operand(outputs, inputs))
    return F.gelu(y + _operand(outputs)) + _operand(rows, outputs) if is_fused else y


def _weight_gradient(rows: int, inputs: int, outputs: int) -> engine.Tensor:
    return _operand(rows, outputs).T @ _operand(rows, inputs)


def _convolution(images: int, side: int, channels: int) -> engine.Tensor:
    x, weight = _operand(images, side, side, channels), _operand(channels, 3, 3, channels)
    return F.conv2d(x.movedim(-1, 1), weight.movedim(-1, 1), padding=1).movedim(1, -1)


_LAYERS = (
    (32768, 768, 2304),
    (8192, 2048, 8192),
    (16384, 3072, 768),
    (200704, 128, 512),
    (512, 1024, 1024),
)
_IMAGES = (256, 56, 64), (256, 28, 128), (256, 14, 256), (256, 7, 512), (1024, 15, 64)
PRODUCTS: list[Callable[[], engine.Tensor]] = [
    *(
        partial(make, *x)
        for x in _LAYERS
        for make in (_layer, partial(_layer, is_fused=True), _weight_gradient)
    ),
    *(partial(_convolution, *x) for x in _IMAGES),
]


def _graph_and_tilings(number: int, target: Target) -> tuple[FlatGraph, list[Candidate]]:
    flat = FlatGraph.of([storage_of(PRODUCTS[number]()._node)])
    nodes = run_passes(flat, [], Options(BACKEND, target)).nodes
    (product,) = (node.arg.product for node in nodes if node.op is Op.TEMPLATE)
    return flat, list(candidates(kernels.arranged(product, target), target))


class _Observed(Template):
    """One tiling, which notes what its epilogue costs."""

    def __init__(self, tiling: Candidate, product: Any, target: Target) -> None:
        problem = kernels.arranged(product, target)
        self._tiling, self.name, self.splits = tiling, tiling.name, tiling.splits
        self.operands, self.cost = problem.nodes, EpilogueCost()

    def emit(self, k: Any, operands: Any, epilogue: Any) -> None:
        self.cost = epilogues.measure(k, epilogue, self._tiling.pieces.lanes)
        self._tiling.emit(k, operands, epilogue)


def _time(device: Any, flat: FlatGraph, tiling: Candidate) -> tuple[EpilogueCost, float]:
    made: list[_Observed] = []

    def products(product: Any, target: Target) -> list[_Observed]:
        made.append(_Observed(tiling, product, target))
        return made[-1:]

    backend = dataclasses.replace(registry.backend(device.name), products=products)
    plan = compile_plan(flat, [], Options(backend, device.target))
    values = [
        engine.randn(x.shape, dtype=x.dtype, device=device.name).realize() for x in flat.inputs
    ]
    memory = [*(x._node.buffer.memory for x in values), device.allocate(plan.outputs[0].nbytes)]
    return made[0].cost, min(device.measure(plan, memory) for _ in range(_RUNS))


def measure(path: str, count: str = "40", device_name: str = "cuda:0") -> None:
    """Half of the tilings are those that the present rates like best, and half are drawn."""
    device, rows, draw = registry.get(device_name), [], random.Random(0)
    target, half = device.target, int(count) // 2
    for number in range(len(PRODUCTS)):
        flat, tilings = _graph_and_tilings(number, target)
        order = sorted(
            range(len(tilings)), key=lambda n: cycles(tilings[n], target, EpilogueCost())
        )
        for n in order[:half] + draw.sample(order[half:], min(half, len(order[half:]))):
            rows.append([number, n, *_time(device, flat, tilings[n])])
    card = [90 if is_hopper(target) else 80, target.cores, target.shared_bytes]
    Path(path).write_text(json.dumps({"version": 1, "card": card, "times": rows}))


def _errors(groups: Sequence[Group], target: Target, rates: Rates) -> Iterator[np.ndarray]:
    """Logarithms. Only the order within a product counts, so each has a scale of its own."""
    for group in groups:
        logs = np.log([cycles(tiling, target, cost, rates) / time for tiling, cost, time in group])
        yield logs - logs.mean()


def fitted(groups: Sequence[Group], target: Target) -> Rates:
    present = np.array(dataclasses.astuple(RATES))

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [*_errors(groups, target, Rates(*present * np.exp(logs))), _PULL * logs]
        )

    found = least_squares(
        residuals, np.zeros(len(present)), bounds=(-1.5, 1.5), loss="soft_l1", f_scale=0.1
    )
    return Rates(*(float(f"{rate:.3g}") for rate in present * np.exp(found.x)))


def judged(groups: Sequence[Group], target: Target, rates: Rates) -> tuple[float, float]:
    """The typical error of an estimate, and how much slower the chosen tiling is than the best."""
    losses = []
    for group in groups:
        *_, chosen = min(group, key=lambda row: cycles(row[0], target, row[1], rates))
        losses.append(math.log(chosen / min(time for *_, time in group)))
    error = np.concatenate(list(_errors(groups, target, rates))).std()
    return math.expm1(error), math.expm1(np.mean(losses))


def fit(path: str) -> None:
    stored = json.loads(Path(path).read_text())
    target, groups = target_of(*stored["card"]), []
    for number in sorted({row[0] for row in stored["times"]}):
        _, tilings = _graph_and_tilings(number, target)
        own = (row[1:] for row in stored["times"] if row[0] == number)
        groups.append([(tilings[n], EpilogueCost(*cost), time) for n, cost, time in own])
    for name, rates in (("present", RATES), ("fitted", fitted(groups[::2], target))):
        error, loss = judged(groups[1::2], target, rates)
        print(
            f"{name} rates, on unseen products: error {error:.1%}, {loss:.1%} slower than the best"
        )
    for name, rate in dataclasses.asdict(fitted(groups, target)).items():
        print(f"    {name}: float = {rate:g}")


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"measure": measure, "fit": fit}
    if len(sys.argv) < 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
