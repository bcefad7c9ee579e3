"""A plan with collectives: runs of kernels that the device replays, and the exchanges between."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.runtime import profiling
from engine.runtime.device import Device, Executable, Memory, Span
from engine.runtime.plan import Launch, Plan

if TYPE_CHECKING:
    from engine.runtime.group.link import Link, Links


class _Run(NamedTuple):
    executable: Executable
    slots: list[int]  # the caller's, that it uses


class Segments(Executable):
    def __init__(self, plan: Plan, links: Links) -> None:
        self._links, self._offsets = links.axes, plan.offsets
        launches = plan.launches
        exchanges = [n for n, launch in enumerate(launches) if launch.exchange]
        overlaps = all(link.overlaps for link in links.axes)
        # By exchange, the launch that must wait for it.
        self._deadlines = {n: _first_conflict(plan, n) if overlaps else n + 1 for n in exchanges}
        cuts = {
            0,
            len(launches),
            *exchanges,
            *(n + 1 for n in exchanges),
            *self._deadlines.values(),
        }
        self._steps: dict[int, Launch | _Run] = {
            start: launches[start]
            if start in self._deadlines
            else _run(links.device, plan, start, stop)
            for start, stop in itertools.pairwise(sorted(cuts))
        }

    def run(self, slots: Sequence[Memory], workspace: Memory) -> None:
        self._go(slots, workspace, None)

    def run_timed(self, slots: Sequence[Memory], workspace: Memory) -> list[float]:
        self._go(slots, workspace, times := list[float]())
        return times

    def _go(self, slots: Sequence[Memory], workspace: Memory, times: list[float] | None) -> None:
        due: dict[int, list[tuple[Link, Any]]] = {}
        for position, step in self._steps.items():
            for link, ticket in due.pop(position, ()):
                link.wait(ticket)
            if isinstance(step, _Run):
                used = [slots[slot] for slot in step.slots]
                if times is None:
                    step.executable.run(used, workspace)
                else:
                    times += step.executable.run_timed(used, workspace)
                continue
            assert step.exchange
            spans = [
                Span(slots[slot], 0, nbytes)
                if slot < len(slots)
                else Span(workspace, self._offsets[slot - len(slots)], nbytes)
                for slot, nbytes in zip(step.slots, step.exchange.sizes, strict=True)
            ]
            began, half = time.perf_counter(), len(spans) // 2
            link = self._links[step.exchange.axis]
            profiling.note_sent(link.device.name, step.exchange.sent_bytes)
            ticket = link.start(step.exchange, spans[:half], spans[half:])
            due.setdefault(self._deadlines[position], []).append((link, ticket))
            if times is not None:
                times.append(time.perf_counter() - began)
        for link, ticket in itertools.chain(*due.values()):
            link.wait(ticket)


def _run(device: Device, plan: Plan, start: int, stop: int) -> _Run:
    """Those launches as a plan of their own, with only the slots and the code that they use."""
    launches, fault = plan.launches[start:stop], plan.fault_slot
    used = sorted({fault, *(slot for launch in launches for slot in launch.slots)})
    binaries = sorted({launch.binary for launch in launches})
    slot_of, binary_of = ({old: new for new, old in enumerate(x)} for x in (used, binaries))
    temporaries = [slot - fault - 1 for slot in used if slot > fault]
    part = Plan(
        binaries=tuple(plan.binaries[number] for number in binaries),
        launches=tuple(
            replace(
                launch,
                binary=binary_of[launch.binary],
                slots=tuple(slot_of[slot] for slot in launch.slots),
                written=tuple(slot_of[slot] for slot in launch.written),
            )
            for launch in launches
        ),
        inputs=slot_of[fault],
        outputs=(),
        offsets=tuple(plan.offsets[number] for number in temporaries),
        workspace=plan.workspace,
        sizes=tuple(plan.sizes[number] for number in temporaries),
    )
    return _Run(device.load(part), used[: slot_of[fault] + 1])


def _first_conflict(plan: Plan, position: int) -> int:
    """The first later launch that shares memory with this one, where one of the two writes."""

    def accesses(launch: Launch) -> list[tuple[int, int, bool]]:
        return [(*plan.extent(slot), slot in launch.written) for slot in launch.slots]

    own = accesses(plan.launches[position])
    for later in range(position + 1, len(plan.launches)):
        for start, end, writes in accesses(plan.launches[later]):
            if any(start < high and end > low and (writes or sets) for low, high, sets in own):
                return later
    return len(plan.launches)
