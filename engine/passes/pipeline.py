"""The passes in order, from a flat graph to a plan."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from engine.base import settings
from engine.graph.flat import FlatGraph
from engine.passes import codegen, inspection
from engine.passes.binaries import building
from engine.passes.fusion import fuse, split_reductions
from engine.passes.graph import Graph, Rewriter
from engine.passes.lowering import lower
from engine.passes.memory import assign_slots, share_memory
from engine.passes.options import Options
from engine.passes.padding import pad_rows
from engine.passes.reading import read
from engine.passes.segments import sort_scatters
from engine.passes.storage import choose_storage
from engine.runtime.plan import Plan


def simplify(graph: Graph, options: Options) -> Graph:
    return Rewriter().graph(graph)


PASSES: Sequence[Callable[[Graph, Options], Graph]] = (
    simplify,
    sort_scatters,
    pad_rows,
    lower,
    choose_storage,
    fuse,
    split_reductions,
    share_memory,
)


def stages(
    flat: FlatGraph, varying: Sequence[int], options: Options
) -> Iterator[tuple[str, Graph]]:
    """The graph as it is read, and after each pass, by name."""
    yield "read", (graph := read(flat, varying))
    for run in PASSES:
        yield run.__name__, (graph := run(graph, options))


def run_passes(flat: FlatGraph, varying: Sequence[int], options: Options) -> Graph:
    shows, shown = settings.debug_level() >= 3, ""
    for name, graph in stages(flat, varying, options):
        if shows:
            before, shown = shown, inspection.describe(graph)
            print(
                f"; {name}" + (": no change" if shown == before else f"\n{shown}"), file=sys.stderr
            )
            inspection.verify(graph)
    return graph


def compile_plan(
    flat: FlatGraph,
    varying: Sequence[int],
    options: Options,
    ready: Callable[[bytes], None] = lambda binary: None,
) -> Plan:
    """`ready` gets each binary that is newly built, long before the plan is."""
    graph = run_passes(flat, varying, options)
    with building(options.backend, options.target, ready) as (build, binaries):
        launches = codegen.generate(graph, options, build)
        plan = assign_slots(graph, launches, options.target.overlapping_launches)
    return replace(plan, binaries=tuple(binaries))
