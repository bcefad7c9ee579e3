"""Nodes to compute on one device: their plan, and what each run of it needs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from engine.base.errors import BlockSizeError, OutOfMemoryError
from engine.base.placement import is_dry
from engine.frontend.modes import modes
from engine.graph.flat import FlatGraph
from engine.graph.node import Node
from engine.passes import plans
from engine.passes.extents import families
from engine.passes.options import Options
from engine.runtime.device import Device, Memory, Span
from engine.targets import registry

_SHARE_OF_ROOM = 0.9  # for a workspace, as blocks are rounded up


class Estimate(NamedTuple):
    """What one call of a jitted function takes, on its device or on the fullest of its group."""

    input_bytes: int  # of the tensors that it reads, whether it overwrites them or not
    output_bytes: int  # of the new ones
    workspace_bytes: int
    kernels: int
    flops: int
    recomputes: bool  # whether it had to, for lack of memory
    sent_bytes: int = 0  # to the others of its group

    @property
    def total_bytes(self) -> int:
        return self.input_bytes + self.output_bytes + self.workspace_bytes


class Prepared(NamedTuple):
    scalars: list[Memory]
    padded: dict[int, Memory]  # by output, for those that the plan makes longer than they are


class DeviceJob:
    """With `dynamic`, its plan may be one with run-time extents."""

    def __init__(
        self,
        device: Device,
        flat: FlatGraph,
        outputs: Sequence[Node],
        overwrites: Mapping[Node, Node],
        dynamic: bool = False,
        rank: int = 0,
        late: tuple[int, ...] = (),
    ) -> None:
        self.device, self.inputs = device, flat.inputs
        position = {node: n for n, node in enumerate(flat.inputs)} if overwrites else {}
        donations = tuple(
            (n, position[old])
            for n, node in enumerate(outputs)
            if (old := overwrites.get(node)) in position and old and old.nbytes == node.nbytes
        )
        self._sizes = [node.nbytes for node in outputs]
        self._is_dynamic = dynamic and modes.dynamic and not modes.tuning
        backend = registry.backend(device.name)
        options = Options(
            backend,
            device.target,
            donations,
            variant=modes.variant,
            rank=rank,
            late=late,
            dry=is_dry(device.name),
        )
        self.compile(flat, options)

    @property
    def flat(self) -> FlatGraph:
        return replace(self._flat, lines=self._member.lines()) if self._member else self._flat

    @property
    def recomputes(self) -> bool:
        return self.options.budget is not None

    def compile(self, flat: FlatGraph, options: Options) -> None:
        self.options, self._member = options, None
        self._flat = running = flat
        if self._is_dynamic and not plans.is_known(flat, options):
            written = [output for output, _ in options.donations]
            self._member = families.member(flat, written, options.target)
        if self._member:  # a loop keeps a job for each of its lengths, so they share their lines
            running = self._member.padded(flat)
            self._flat = replace(flat, lines=(), labels=self._member.form.model.labels)
        self.plan, self._scalars = plans.plan_for(running, options, self.device.preload)
        self._labels, self.lines = running.labels, len(self._flat.lines)
        self.reuses = [output.reuses for output in self.plan.outputs]
        pairs = enumerate(zip(self.plan.outputs, self._sizes, strict=True))
        self._longer = {n: output.nbytes for n, (output, size) in pairs if output.nbytes > size}
        new = (size for size, old in zip(self._sizes, self.reuses, strict=True) if old is None)
        self._output_bytes = sum(new) + sum(self._longer.values())

    def allocate(self, output: int) -> Memory:
        return self.device.allocate(self._sizes[output])

    def _drop_padding(self) -> None:
        self._is_dynamic = False
        self.compile(self.flat, self.options)

    def _fit(self, room: int) -> None:
        """Change to a plan that needs no more, if there is one: with no padding, or recomputing."""
        if self._member and self.plan.workspace > room - self._output_bytes:
            self._drop_padding()
        if self.plan.workspace > (room := room - self._output_bytes):
            budget = int(2 ** (math.floor(8 * math.log2(max(room, 1))) / 8) * _SHARE_OF_ROOM)
            if self.options.budget is None or budget < self.options.budget:
                self.compile(self.flat, replace(self.options, budget=budget))

    def estimate(self) -> Estimate:
        inputs = sum(node.nbytes for node in self.inputs)
        self._fit(self.device.memory_within_limit()[1] - inputs)
        plan, recomputes = self.plan, self.recomputes
        memory = inputs, self._output_bytes, plan.workspace
        return Estimate(*memory, len(plan.launches), plan.flops, recomputes, plan.sent_bytes)

    def _count_run(self) -> None:
        if self._member and self._member.is_outgrown():
            self.compile(self.flat, self.options)

    def _upload_scalars(self) -> list[Memory]:
        return [self.device.upload(self._scalars.packed())] if self._scalars else []

    def prepare(self, link: Any = None) -> Prepared:
        self._count_run()
        self._fit(self.device.room_for(self.plan.workspace))
        try:
            self.device.reserve(self.plan, link)
        except BlockSizeError as error:
            if not 0 < error.allowed < (target := self.options.target).max_threads:
                raise
            smaller = replace(target, max_threads=error.allowed)
            self.compile(self.flat, replace(self.options, target=smaller))
            return self.prepare(link)
        try:
            padded = {n: self.device.allocate(nbytes) for n, nbytes in self._longer.items()}
        except OutOfMemoryError:
            self._drop_padding()
            return self.prepare(link)
        return Prepared(self._upload_scalars(), padded)

    def run(
        self, inputs: list[Memory], outputs: list[Memory], prepared: Prepared, link: Any = None
    ) -> None:
        scalars, padded = prepared
        written = [padded.get(n, memory) for n, memory in enumerate(outputs)] if padded else outputs
        self.device.run(self.plan, inputs + scalars + written, link, self._labels)
        for n, memory in padded.items():
            self.device.copy(Span(outputs[n], 0, self._sizes[n]), Span(memory, 0, self._sizes[n]))
