"""Nodes to compute on one device: their plan, and what each run of it needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from engine.frontend.modes import modes
from engine.graph.flat import FlatGraph
from engine.graph.node import Node
from engine.passes.options import Options
from engine.passes.plans import plan_for
from engine.runtime.device import Device, Memory
from engine.targets import registry


class DeviceJob:
    def __init__(
        self,
        device: Device,
        flat: FlatGraph,
        outputs: Sequence[Node],
        overwrites: Mapping[Node, Node],
        rank: int = 0,
    ) -> None:
        self.device, self.flat, self.inputs = device, flat, flat.inputs
        position = {node: n for n, node in enumerate(flat.inputs)} if overwrites else {}
        donations = tuple(
            (n, position[old])
            for n, node in enumerate(outputs)
            if (old := overwrites.get(node)) in position and old and old.nbytes == node.nbytes
        )
        backend = registry.backend(device.name)
        self.compile(Options(backend, device.target, donations, variant=modes.variant, rank=rank))

    def compile(self, options: Options) -> None:
        self.options = options
        self.plan, self._scalars = plan_for(self.flat, options, self.device.preload)
        self.reuses = [output.reuses for output in self.plan.outputs]

    def allocate(self, output: int) -> Memory:
        return self.device.allocate(self.plan.outputs[output].nbytes)

    def prepare(self, link: Any = None) -> list[Memory]:
        self.device.reserve(self.plan, link)
        return [self.device.upload(self._scalars.packed())] if self._scalars else []

    def run(
        self, inputs: list[Memory], outputs: list[Memory], prepared: list[Memory], link: Any = None
    ) -> None:
        self.device.run(self.plan, inputs + prepared + outputs, link, self.flat.labels)
