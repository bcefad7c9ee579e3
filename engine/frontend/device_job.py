"""Nodes to compute on one device: their plan, and what each run of it needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from engine.base.errors import OutOfMemoryError
from engine.frontend.modes import modes
from engine.graph.flat import FlatGraph
from engine.graph.node import Node
from engine.passes import plans
from engine.passes.extents import families
from engine.passes.options import Options
from engine.runtime.device import Device, Memory, Span
from engine.targets import registry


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
        options = Options(backend, device.target, donations, variant=modes.variant, rank=rank)
        self.compile(flat, options)

    @property
    def flat(self) -> FlatGraph:
        return replace(self._flat, lines=self._member.lines()) if self._member else self._flat

    def compile(self, flat: FlatGraph, options: Options) -> None:
        self.options, self._member = options, None
        self._flat = running = flat
        if self._is_dynamic and not plans.is_known(flat, options):
            self._member = families.member(flat, [output for output, _ in options.donations])
        if self._member:  # a loop keeps a job for each of its lengths, so they share their lines
            running = self._member.padded(flat)
            self._flat = replace(flat, lines=(), labels=self._member.form.model.labels)
        self.plan, self._scalars = plans.plan_for(running, options, self.device.preload)
        self._labels, self.lines = running.labels, len(self._flat.lines)
        self.reuses = [output.reuses for output in self.plan.outputs]
        pairs = enumerate(zip(self.plan.outputs, self._sizes, strict=True))
        self._longer = {n: output.nbytes for n, (output, size) in pairs if output.nbytes > size}

    def allocate(self, output: int) -> Memory:
        return self.device.allocate(self._sizes[output])

    def prepare(self, link: Any = None) -> Prepared:
        if self._member and self._member.is_outgrown():
            self.compile(self.flat, self.options)
        try:
            self.device.reserve(self.plan, link)
            padded = {n: self.device.allocate(nbytes) for n, nbytes in self._longer.items()}
        except OutOfMemoryError:
            if not self._member:
                raise
            self._is_dynamic = False  # without its padding it may fit
            self.compile(self.flat, self.options)
            return self.prepare(link)
        return Prepared(
            [self.device.upload(self._scalars.packed())] if self._scalars else [], padded
        )

    def run(
        self, inputs: list[Memory], outputs: list[Memory], prepared: Prepared, link: Any = None
    ) -> None:
        scalars, padded = prepared
        written = [padded.get(n, memory) for n, memory in enumerate(outputs)] if padded else outputs
        self.device.run(self.plan, inputs + scalars + written, link, self._labels)
        for n, memory in padded.items():
            self.device.copy(Span(outputs[n], 0, self._sizes[n]), Span(memory, 0, self._sizes[n]))
