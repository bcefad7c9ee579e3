"""A plan on a card: launched directly the first time, and as one CUDA graph after that."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from ctypes import byref, c_float, c_void_p

from engine.plan import Plan
from engine.runtime.cuda.driver import Context
from engine.runtime.cuda.parameters import Parameters
from engine.runtime.device import Executable, Memory


class _Graph:
    """Launches in a chain. Any `events` are recorded before the first and after each."""

    def __init__(
        self, context: Context, launches: Sequence[Parameters], events: Sequence[int] = ()
    ) -> None:
        driver = context.driver
        graph = driver.create("cuGraphCreate", 0)
        chain: list[int] = []

        def append(function: str, description: object) -> int:
            before = (c_void_p * 1)(chain[-1]) if chain else None
            chain.append(driver.create(function, graph, before, len(chain[-1:]), description))
            return chain[-1]

        self.nodes = []
        for event, launch in itertools.zip_longest(events, launches):
            if event:
                append("cuGraphAddEventRecordNode", event)
            if launch:
                self.nodes.append(append("cuGraphAddKernelNode", byref(launch.node)))
        self.instance = driver.create("cuGraphInstantiateWithFlags", graph, 0)
        weakref.finalize(self, _destroy, context, graph, self.instance).atexit = False


def _destroy(context: Context, graph: int, instance: int) -> None:
    """The driver lets a replay that is under way finish first."""
    with context as driver:
        driver.attempt("cuGraphExecDestroy", instance)
        driver.attempt("cuGraphDestroy", graph)


class CudaExecutable(Executable):
    def __init__(self, context: Context, plan: Plan, functions: Sequence[int]) -> None:
        self._context, self._offsets = context, plan.offsets
        self._launches = [Parameters(launch, functions[launch.binary]) for launch in plan.launches]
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
            temporaries = (workspace.handle + offset for offset in self._offsets)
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
            if self._has_run and len(self._launches) > 1:
                self._graph = self._graph or _Graph(self._context, self._launches)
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
                graph = _Graph(self._context, self._launches, events)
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
