"""Nodes to compute on one device: the memory that each run of their plan needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from engine.base.errors import BlockSizeError, OutOfMemoryError
from engine.base.placement import is_dry
from engine.frontend.modes import modes
from engine.frontend.planner import Planner
from engine.graph.flat import FlatGraph
from engine.graph.node import Node
from engine.passes.options import Options
from engine.runtime.device import Device, Memory, Span
from engine.targets import registry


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
        may_pad = dynamic and modes.dynamic and not modes.tuning
        self.planner = Planner(device, flat, options, self._sizes, may_pad)

    @property
    def reuses(self) -> Sequence[int | None]:
        return self.planner.reuses

    @property
    def lines(self) -> int:
        return self.planner.lines

    @property
    def recomputes(self) -> bool:
        return self.planner.options.budget is not None

    def allocate(self, output: int) -> Memory:
        return self.device.allocate(self._sizes[output])

    def estimate(self) -> Estimate:
        inputs = sum(node.nbytes for node in self.inputs)
        self.planner.fit(self.device.memory_within_limit()[1] - inputs)
        plan = self.planner.plan
        memory = inputs, self.planner.output_bytes, plan.workspace
        return Estimate(*memory, len(plan.launches), plan.flops, self.recomputes, plan.sent_bytes)

    def _upload_scalars(self) -> list[Memory]:
        scalars = self.planner.scalars
        return [self.device.upload(scalars.packed())] if scalars else []

    def prepare(self, link: Any = None) -> Prepared:
        planner, device = self.planner, self.device
        planner.count_run()
        planner.fit(device.room_for(planner.plan.workspace))
        try:
            device.reserve(planner.plan, link)
        except BlockSizeError as error:
            if not 0 < error.allowed < planner.options.target.max_threads:
                raise
            planner.limit_threads(error.allowed)
            return self.prepare(link)
        try:
            padded = {n: device.allocate(nbytes) for n, nbytes in planner.padded_sizes.items()}
        except OutOfMemoryError:
            planner.drop_padding()
            return self.prepare(link)
        return Prepared(self._upload_scalars(), padded)

    def run(
        self, inputs: list[Memory], outputs: list[Memory], prepared: Prepared, link: Any = None
    ) -> None:
        scalars, padded = prepared
        written = [padded.get(n, memory) for n, memory in enumerate(outputs)] if padded else outputs
        self.device.run(self.planner.plan, inputs + scalars + written, link, self.planner.labels)
        for n, memory in padded.items():
            self.device.copy(Span(outputs[n], 0, self._sizes[n]), Span(memory, 0, self._sizes[n]))
