"""Measured tuning: try each product's templates on the device, and keep the fastest right one."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from engine.base.dtypes import decode, encode
from engine.base.errors import JitError
from engine.base.opcodes import Op
from engine.frontend.device_job import DeviceJob
from engine.frontend.jobs import Job
from engine.frontend.modes import modes
from engine.frontend.realize import from_storage
from engine.graph.contraction import contract
from engine.graph.flat import FlatGraph
from engine.graph.node import Node
from engine.kernels.gemm.template import Product
from engine.passes.options import Options
from engine.passes.plans import plan_for
from engine.runtime import cache
from engine.runtime.device import Device, Memory
from engine.targets import registry

_ROUNDS = 5
_MARGIN = 0.97  # of the default's time, which a template must beat; less is noise
_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-11}  # by width: of the error's norm over the result's
_PATTERN = 100_003  # random numbers that fill an operand; a prime, so that no two rows are alike


@contextlib.contextmanager
def tune(enabled: bool = True) -> Iterator[None]:
    """Inside the block, jitted functions use the templates that measure fastest on their device.

    The first call measures, and the winners are cached on disk. A tuned plan is used only if it is
    faster as a whole. Templates sum in different orders, so the last bits of a result may differ.
    """
    before, modes.tuning = modes.tuning, enabled
    try:
        yield
    finally:
        modes.tuning = before


def tune_job(job: Job, inputs: Sequence[Memory]) -> None:
    """`inputs` are real ones. They are left as they are."""
    if not isinstance(job, DeviceJob):
        raise JitError("a function on sharded tensors cannot be tuned; leave tuning off")
    flat, options, device = job.planner.flat, job.planner.options, job.device

    def search() -> list[tuple[str, int]]:
        from engine.passes.pipeline import run_passes  # a warm start never needs them

        nodes = run_passes(flat, sorted(flat.scalars), options).nodes
        products = {x.arg.product.signature: x.arg.product for x in nodes if x.op is Op.TEMPLATE}
        winners = [
            (signature, _remembered(device, signature, lambda p=product: _fastest(p, device)))
            for signature, product in products.items()
        ]
        if not (changes := [(signature, choice) for signature, choice in winners if choice]):
            return []
        rivals = [options, replace(options, variants=tuple(changes))]
        default, changed = _race(flat, rivals, device, inputs)
        return changes if changed < default else []

    variants = _remembered(device, (flat.lines, flat.outputs, options), search)
    job.planner.compile(flat, replace(options, variants=tuple(map(tuple, variants))))


def _remembered(device: Device, subject: object, measure: Callable[..., Any]) -> Any:
    key = cache.digest(cache.compiler_version(), device.target, device.describe(), subject)
    if (stored := cache.read("tuning", key)) is None:
        cache.write("tuning", key, stored := json.dumps(measure()).encode())
    return json.loads(stored)


def _fastest(product: Product, device: Device) -> int:
    """Each template is timed with the copies that it needs of its operands, which must be plain."""
    backend = registry.backend(device.name)
    is_narrow = (
        product.packed
        or product.widens_to
        or product.tail
        or product.stored_right is not product.right
    )
    if is_narrow or product.bounds or (count := len(backend.templates(product, device.target))) < 2:
        return 0
    left, right = (_random_like(x, device) for x in (product.left, product.right))
    labels = (*product.batch, *product.rows, *product.columns)
    sizes = {label: product.sizes[label] for label in labels}
    result = contract(left, product.left_axes, right, product.right_labels, sizes, product.fast)
    flat, inputs = FlatGraph.of([result]), [left.buffer.memory, right.buffer.memory]
    rivals = [Options(backend, device.target, variant=choice) for choice in range(count)]

    def values(options: Options) -> Any:
        _, (output,) = _trial(flat, options, device, inputs)
        return decode(device.download(output, (result.numel,), result.dtype.storage), result.dtype)

    times, expected = _race(flat, rivals, device, inputs), values(rivals[0]).astype(np.float64)
    allowed = _TOLERANCES[result.dtype.itemsize] * np.linalg.norm(expected)
    for seconds, choice in sorted(zip(times, range(count), strict=True)):
        if seconds > _MARGIN * times[0]:
            break
        if np.linalg.norm(values(rivals[choice]) - expected) <= allowed:
            return choice
        warnings.warn(
            f"template {choice} for {product.signature} disagrees with the default and is not "
            "used; please report this",
            stacklevel=2,
        )
    return 0


def _random_like(node: Node, device: Device) -> Node:
    pattern = encode(np.random.default_rng(node.numel).uniform(-1, 1, _PATTERN), node.dtype)
    return from_storage(np.resize(pattern, node.shape), node.dtype, device.name)


def _race(
    flat: FlatGraph, rivals: Sequence[Options], device: Device, inputs: Sequence[Memory]
) -> list[float]:
    """Each rival's best time. They take turns, so that a busy moment slows them alike."""
    rounds = [[_trial(flat, x, device, inputs)[0] for x in rivals] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _trial(
    flat: FlatGraph, options: Options, device: Device, inputs: Sequence[Memory]
) -> tuple[float, list[Memory]]:
    plan, scalars = plan_for(flat, options)
    slots = [*inputs, *([device.upload(scalars.packed())] if scalars else [])]
    outputs = []
    for nbytes, reused in plan.outputs:
        if reused is not None:
            slots[reused] = slots[reused].copy()
        outputs.append(device.allocate(nbytes) if reused is None else slots[reused])
    return device.measure(plan, [*slots, *outputs]), outputs
