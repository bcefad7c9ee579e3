"""One plan that runs in two halves, for a backward pass whose seeds arrive after its forward pass.

Both are compiled as one graph, so the compiler still chooses what is kept, and in which layout. The
caller has the memory: of the inputs, of the outputs, and the workspace that links the halves.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.frontend.device_job import DeviceJob
from engine.graph.flat import FlatGraph
from engine.graph.node import Node
from engine.runtime.device import Device, Memory
from engine.runtime.plan import Plan


class Half(NamedTuple):
    plan: Plan
    inputs: list[int]  # those that it uses
    outputs: list[int]


class Call(NamedTuple):
    """A plan, with one call's scalars."""

    device: Device
    whole: Plan
    halves: Sequence[Half]
    scalars: list[Memory]
    labels: Sequence[str]

    def run(
        self, half: int, inputs: dict[int, Memory], outputs: dict[int, Memory], workspace: Memory
    ) -> None:
        count = self.whole.inputs - len(self.scalars)
        slots = [inputs.get(n, workspace) for n in range(count)] + self.scalars
        slots += (outputs.get(n, workspace) for n in range(len(self.whole.outputs)))
        self.device.run(self.halves[half].plan, slots, None, self.labels, workspace)


_halves: weakref.WeakKeyDictionary[Plan, list[Half]] = weakref.WeakKeyDictionary()


class PausedJob(DeviceJob):
    """The `late` inputs are newer than all that the first half computes."""

    def __init__(self, device: Device, outputs: Sequence[Node], late: Sequence[Node]) -> None:
        flat = FlatGraph.of(outputs)
        self._early = sum(all(x.serial < seed.serial for seed in late) for x in outputs)
        places = tuple(n for n, node in enumerate(flat.inputs) if node in late)
        super().__init__(device, flat, outputs, {}, dynamic=True, late=places)

    def call(self) -> Call:
        """An output needs the bytes that the plan gives for it, and its value fills the first."""
        self.planner.count_run()
        if (plan := self.planner.plan) not in _halves:
            late = set(self.planner.options.late)
            waits = (n for n, x in enumerate(plan.launches) if not late.isdisjoint(x.slots))
            pause = next(waits, len(plan.launches))
            written = {slot - plan.inputs for x in plan.launches[pause:] for slot in x.written}
            assert written.isdisjoint(range(self._early)), "a pass made a result wait for a seed"
            _halves[plan] = [self._half(plan, part) for part in (slice(pause), slice(pause, None))]
        return Call(self.device, plan, _halves[plan], self._upload_scalars(), self.planner.labels)

    def _half(self, whole: Plan, part: slice) -> Half:
        plan = replace(whole, launches=whole.launches[part], workspace=0)
        slots = sorted({slot for launch in plan.launches for slot in launch.slots})
        outputs = [slot - plan.inputs for slot in slots if plan.inputs <= slot < plan.fault_slot]
        return Half(plan, [slot for slot in slots if slot < len(self.inputs)], outputs)
