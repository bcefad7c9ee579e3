"""Which plan a job runs, as its lengths vary and as memory runs short.

A job whose lengths vary shares a padded plan with its family. When the workspace does not fit, the
planner first gives up the padding, and then recomputes values under a budget.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from engine.graph.flat import FlatGraph
from engine.passes import plans
from engine.passes.extents import families
from engine.passes.options import Options
from engine.runtime.device import Device

_SHARE_OF_ROOM = 0.9  # for a workspace, as blocks are rounded up


class Planner:
    """`sizes` are the outputs' bytes. Every public attribute is that of the present plan."""

    def __init__(
        self, device: Device, flat: FlatGraph, options: Options, sizes: Sequence[int], may_pad: bool
    ) -> None:
        self._device, self._sizes, self._may_pad = device, sizes, may_pad
        self.compile(flat, options)

    @property
    def flat(self) -> FlatGraph:
        """With no padding."""
        return replace(self._flat, lines=self._member.lines()) if self._member else self._flat

    def compile(self, flat: FlatGraph, options: Options) -> None:
        self.options, self._member = options, None
        self._flat = running = flat
        if self._may_pad and not plans.is_known(flat, options):
            written = [output for output, _ in options.donations]
            self._member = families.member(flat, written, options.target)
        if self._member:  # a loop keeps a job for each of its lengths, so they share their lines
            running = self._member.padded(flat)
            self._flat = replace(flat, lines=(), labels=self._member.form.model.labels)
        self.plan, self.scalars = plans.plan_for(running, options, self._device.preload)
        self.labels, self.lines = running.labels, len(self._flat.lines)
        self.reuses = [output.reuses for output in self.plan.outputs]
        pairs = enumerate(zip(self.plan.outputs, self._sizes, strict=True))
        self.padded_sizes = {
            n: output.nbytes for n, (output, size) in pairs if output.nbytes > size
        }
        new = (size for size, old in zip(self._sizes, self.reuses, strict=True) if old is None)
        self.output_bytes = sum(new) + sum(self.padded_sizes.values())

    def count_run(self) -> None:
        """A length that keeps coming back earns a plan that fits it better."""
        if self._member and self._member.is_outgrown():
            self.compile(self.flat, self.options)

    def drop_padding(self) -> None:
        self._may_pad = False
        self.compile(self.flat, self.options)

    def fit(self, room: int) -> None:
        """Change to a plan that needs no more bytes, if there is one."""
        if self._member and self.plan.workspace > room - self.output_bytes:
            self.drop_padding()
        if self.plan.workspace > (room := room - self.output_bytes):
            budget = _budget(room)
            if self.options.budget is None or budget < self.options.budget:
                self.compile(self.flat, replace(self.options, budget=budget))

    def limit_threads(self, most: int) -> None:
        target = replace(self.options.target, max_threads=most)
        self.compile(self.flat, replace(self.options, target=target))


def _budget(room: int) -> int:
    """One of eight steps to each doubling, so that a slightly other room finds the same plan."""
    return int(2 ** (math.floor(8 * math.log2(max(room, 1))) / 8) * _SHARE_OF_ROOM)
