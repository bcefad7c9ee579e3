"""Nodes to compute, compiled for their device or for each member of their group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from engine.compiler.listing import Listing
from engine.compiler.options import Options
from engine.compiler.plans import plan_for
from engine.core.modes import modes
from engine.graph.node import Node, grad_mode
from engine.placement import is_group
from engine.runtime import registry
from engine.runtime.device import Device, Memory


class Job(Protocol):
    """Memory is a device's `Memory`, or a group's `Spread`."""

    @property
    def inputs(self) -> Sequence[Node]: ...

    @property
    def reuses(self) -> Sequence[int | None]:
        """For each output, the input whose memory it must be given."""

    def allocate(self, output: int) -> Any: ...

    def prepare(self) -> Any:
        """All else that can fail before a run writes memory. `run` takes what it returns."""

    def run(self, inputs: list[Any], outputs: list[Any], prepared: Any) -> None: ...


def job_for(outputs: Sequence[Node], overwrites: Mapping[Node, Node]) -> Job:
    """`overwrites` has, for some outputs, an input whose value is not needed afterwards."""
    if not is_group(outputs[0].device):
        return DeviceJob(registry.get(outputs[0].device), Listing.of(outputs), outputs, overwrites)
    from engine.core.group_jobs import GroupJob  # few programs need the sharding passes

    recording, grad_mode.enabled = grad_mode.enabled, False
    try:
        return GroupJob(outputs, overwrites)
    finally:
        grad_mode.enabled = recording


class DeviceJob:
    def __init__(
        self,
        device: Device,
        listing: Listing,
        outputs: Sequence[Node],
        overwrites: Mapping[Node, Node],
        rank: int = 0,
    ) -> None:
        self.device, self.listing, self.inputs = device, listing, listing.inputs
        position = {node: n for n, node in enumerate(listing.inputs)} if overwrites else {}
        donations = tuple(
            (n, position[old])
            for n, node in enumerate(outputs)
            if (old := overwrites.get(node)) in position and old and old.nbytes == node.nbytes
        )
        self.compile(Options(device.target, donations, variant=modes.variant, rank=rank))

    def compile(self, options: Options) -> None:
        self.options = options
        self.plan, self._scalars = plan_for(self.listing, options, self.device.preload)
        self.reuses = [output.reuses for output in self.plan.outputs]

    def allocate(self, output: int) -> Memory:
        return self.device.allocate(self.plan.outputs[output].nbytes)

    def prepare(self, link: Any = None) -> list[Memory]:
        self.device.reserve(self.plan, link)
        return [self.device.upload(self._scalars.packed())] if self._scalars else []

    def run(
        self, inputs: list[Memory], outputs: list[Memory], prepared: list[Memory], link: Any = None
    ) -> None:
        self.device.run(self.plan, inputs + prepared + outputs, link)
