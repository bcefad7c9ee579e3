"""Nodes to compute on a group: a plan for each of its devices in this process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from engine.frontend.device_job import DeviceJob, Estimate, Prepared
from engine.graph.flat import FlatGraph
from engine.graph.node import Node
from engine.graph.placing import placement_of
from engine.passes.sharding.collectives import Member
from engine.passes.sharding.localization import Localization
from engine.passes.sharding.propagation import Propagation
from engine.runtime.device import Memory
from engine.runtime.group.group import Spread
from engine.targets import registry


class GroupJob:
    def __init__(self, outputs: Sequence[Node], overwrites: Mapping[Node, Node]) -> None:
        self._group, whole = registry.group(outputs[0].device), Propagation(outputs)
        self.inputs = whole.inputs
        self._shardings = [whole.shardings[node] for node in whole.outputs]
        self._stamp = whole.stamp()
        position = {node: n for n, node in enumerate(self.inputs)}
        donated = {
            n: position[old]
            for n, node in enumerate(outputs)
            if (old := overwrites.get(node)) in position
            and old
            and (old.shape, placement_of(old)) == (node.shape, self._shardings[n])
        }
        self._jobs: list[DeviceJob] = []
        for rank, links in zip(self._group.ranks, self._group.links, strict=True):
            local = Localization(whole, [Member(x.rank, x.count, x.sums) for x in links.axes])
            flat = FlatGraph.of(local.outputs, also=local.collectives)
            inputs = {node.arg: node for node in flat.inputs}
            olds = {local.outputs[n]: inputs[old] for n, old in donated.items() if old in inputs}
            self._jobs.append(DeviceJob(links.device, flat, local.outputs, olds, rank=rank))
        self.lines = sum(job.lines for job in self._jobs)
        self.reuses = [
            donated[n] if any(job.reuses[n] is not None for job in self._jobs) else None
            for n in range(len(outputs))
        ]

    @property
    def recomputes(self) -> bool:
        return any(job.recomputes for job in self._jobs)

    def estimate(self) -> Estimate:
        estimates = [job.estimate() for job in self._jobs]
        fullest = max(estimates, key=lambda each: each.total_bytes)
        return fullest._replace(sent_bytes=max(each.sent_bytes for each in estimates))

    def allocate(self, output: int) -> Spread:
        parts = [job.allocate(output) for job in self._jobs]
        return Spread(self._group, parts, self._shardings[output])

    def prepare(self) -> list[tuple[Prepared, dict[int, Memory]]]:
        """For each device: its scalars, and new parts for what only the others update in place."""
        shared = [n for n, source in enumerate(self.reuses) if source is not None]
        return [
            (job.prepare(link), {n: job.allocate(n) for n in shared if job.reuses[n] is None})
            for job, link in zip(self._jobs, self._group.links, strict=True)
        ]

    def run(
        self,
        inputs: list[Spread],
        outputs: list[Spread],
        prepared: list[tuple[Prepared, dict[int, Memory]]],
    ) -> None:
        links = self._group.links

        def work(number: int) -> None:
            job, (scalars, fresh) = self._jobs[number], prepared[number]
            given = [inputs[node.arg].parts[number] for node in job.inputs]
            for output, part in fresh.items():
                outputs[output].parts[number] = part
            wanted = [output.parts[number] for output in outputs]
            job.run(given, wanted, scalars, links[number])

        self._group.run(work, self._stamp)
