"""Nodes to compute, compiled for their device or for each member of their group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from engine.base.placement import is_group
from engine.frontend.device_job import DeviceJob, Estimate
from engine.graph.flat import FlatGraph
from engine.graph.node import Node, tracking
from engine.targets import registry


class Job(Protocol):
    """Memory is a device's `Memory`, or a group's `Spread`."""

    @property
    def inputs(self) -> Sequence[Node]: ...

    @property
    def reuses(self) -> Sequence[int | None]:
        """For each output, the input whose memory it must be given."""

    @property
    def lines(self) -> int:
        """Of the flat graphs that it keeps in memory."""

    @property
    def recomputes(self) -> bool:
        """Whether its plan does, for lack of memory."""

    def estimate(self) -> Estimate: ...

    def allocate(self, output: int) -> Any: ...

    def prepare(self) -> Any:
        """All else that can fail before a run writes memory. `run` takes what it returns."""

    def run(self, inputs: list[Any], outputs: list[Any], prepared: Any) -> None: ...


def job_for(outputs: Sequence[Node], overwrites: Mapping[Node, Node], dynamic: bool) -> Job:
    """`overwrites` has, for some outputs, an input whose value is not needed afterwards."""
    if not is_group(outputs[0].device):
        device = registry.get(outputs[0].device)
        return DeviceJob(device, FlatGraph.of(outputs), outputs, overwrites, dynamic)
    from engine.frontend.group_job import GroupJob  # few programs need the sharding passes

    with tracking(False):
        return GroupJob(outputs, overwrites)
