"""A plan on a card: one CUDA graph, whose nodes follow the memory that they use."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from ctypes import byref, c_float, c_void_p
from dataclasses import replace

from engine.runtime.device import Executable, Memory
from engine.runtime.plan import Plan
from engine.targets.nvidia.runtime.driver import Context
from engine.targets.nvidia.runtime.hazards import chain, predecessors
from engine.targets.nvidia.runtime.modules import Function
from engine.targets.nvidia.runtime.parameters import Parameters

_EARLY = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # CUgraphEdgeData: the programmatic port and type


class _Graph:
    """Launches and the recordings of events, each after its `predecessors` among them."""

    def __init__(
        self,
        context: Context,
        work: Sequence[Parameters | int],
        predecessors: Sequence[Sequence[int]],
        early: bool = False,
    ) -> None:
        """With `early`, a launch that waits by itself starts once its predecessors all have."""
        driver = context.driver
        graph = driver.create("cuGraphCreate", 0)
        self.nodes: list[int] = []
        for item, earlier in zip(work, predecessors, strict=True):
            before = (c_void_p * len(earlier))(*(self.nodes[n] for n in earlier))
            is_early = early and isinstance(item, Parameters) and item.launch.is_early
            place = (graph, None, 0) if is_early else (graph, before, len(earlier))
            if isinstance(item, Parameters):
                self.nodes.append(driver.create("cuGraphAddKernelNode", *place, byref(item.node)))
            else:
                self.nodes.append(driver.create("cuGraphAddEventRecordNode", *place, item))
            if is_early and (count := len(earlier)):
                after = (c_void_p * count)(*self.nodes[-1:] * count)
                driver.call(
                    "cuGraphAddDependencies_v2", graph, before, after, _EARLY * count, count
                )
        self.instance = driver.create("cuGraphInstantiateWithFlags", graph, 0)
        weakref.finalize(self, _destroy, context, graph, self.instance).atexit = False


def _destroy(context: Context, graph: int, instance: int) -> None:
    """The driver lets a replay that is under way finish first."""
    with context as driver:
        driver.attempt("cuGraphExecDestroy", instance)
        driver.attempt("cuGraphDestroy", graph)


class CudaExecutable(Executable):
    def __init__(self, context: Context, plan: Plan, functions: Sequence[Function]) -> None:
        self._context, self._functions = context, functions
        self._plan = replace(plan, binaries=())  # a copy, as the original must be free to die
        self._launches = [Parameters(x, functions[x.binary].handle) for x in plan.launches]
        self._first_temporary = plan.fault_slot + 1
        self._addresses = [0] * (self._first_temporary + len(plan.offsets))
        self._workspace = 0
        self._users: defaultdict[int, list[int]] = defaultdict(list)  # launches, by slot
        for position, launch in enumerate(plan.launches):
            for slot in launch.slots:
                self._users[slot].append(position)
        self._graph: _Graph | None = None
        self._has_run = False

    def _bind(self, slots: Sequence[Memory], workspace: Memory) -> None:
        """Update the launches whose memory has moved since the last run, and no others."""
        addresses, driver = self._addresses, self._context.driver
        moved = {
            n: memory.handle for n, memory in enumerate(slots) if memory.handle != addresses[n]
        }
        if workspace.handle != self._workspace:
            temporaries = (workspace.handle + offset for offset in self._plan.offsets)
            moved.update(enumerate(temporaries, self._first_temporary))
        if not moved:
            return
        addresses = addresses.copy()
        for slot, address in moved.items():
            addresses[slot] = address
        for position in {position for slot in moved for position in self._users[slot]}:
            launch = self._launches[position]
            launch.bind(driver, addresses)
            if graph := self._graph:
                node = graph.instance, graph.nodes[position]
                driver.call("cuGraphExecKernelNodeSetParams", *node, byref(launch.node))
        self._addresses, self._workspace = addresses, workspace.handle

    def run(self, slots: Sequence[Memory], workspace: Memory) -> None:
        with self._context as driver:
            self._bind(slots, workspace)
            if self._has_run and len(self._launches) > 1:  # many plans run only once
                self._graph = self._graph or _Graph(
                    self._context, self._launches, predecessors(self._plan), early=True
                )
                driver.call("cuGraphLaunch", self._graph.instance, self._context.stream)
                return
            for launch in self._launches:
                launch.start(driver, self._context.stream)
            self._has_run = True

    def run_timed(self, slots: Sequence[Memory], workspace: Memory) -> list[float]:
        """Events inside a graph, so that no time includes a wait for the host."""
        with self._context as driver:
            self._bind(slots, workspace)
            events = [driver.create("cuEventCreate", 0) for _ in range(len(self._launches) + 1)]
            try:
                work: list[Parameters | int] = [events[0]]
                for pair in zip(self._launches, events[1:], strict=True):
                    work += pair
                graph = _Graph(self._context, work, chain(len(work)))
                driver.call("cuGraphLaunch", graph.instance, self._context.stream)
                driver.call("cuStreamSynchronize", self._context.stream)
                times, milliseconds = [], c_float()
                for start, end in itertools.pairwise(events):
                    driver.call("cuEventElapsedTime", byref(milliseconds), start, end)
                    times.append(milliseconds.value / 1000)
                return times
            finally:
                for event in events:
                    driver.attempt("cuEventDestroy_v2", event)
