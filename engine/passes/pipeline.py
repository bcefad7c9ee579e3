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
from engine.passes.ignored_rows import bound_products, sort_rows
from engine.passes.leads import make_leads
from engine.passes.lowering import lower
from engine.passes.memory import assign_slots, share_memory, workspace
from engine.passes.merged_groups import merge_groups
from engine.passes.options import Options
from engine.passes.padding import pad_rows
from engine.passes.pieces import compute_in_pieces
from engine.passes.reading import read
from engine.passes.recognition import recognize_attention
from engine.passes.recomputation import attempts
from engine.passes.segments import sort_scatters
from engine.passes.sparse_rows import compact_tables
from engine.passes.storage import choose_storage
from engine.passes.tails import join_products
from engine.runtime.plan import Plan


def simplify(graph: Graph, options: Options) -> Graph:
    return Rewriter().graph(graph)


PASSES: Sequence[Callable[[Graph, Options], Graph]] = (
    simplify,
    recognize_attention,
    sort_rows,
    compute_in_pieces,
    compact_tables,
    sort_scatters,
    merge_groups,
    pad_rows,
    join_products,
    bound_products,
    lower,
    choose_storage,
    fuse,
    split_reductions,
    make_leads,
    share_memory,
)


def stages(graph: Graph, options: Options) -> Iterator[tuple[str, Graph]]:
    """The graph as it is read, and after each pass, by name."""
    yield "read", graph
    for run in PASSES:
        yield run.__name__, (graph := run(graph, options))


def run_passes(flat: FlatGraph, varying: Sequence[int], options: Options) -> Graph:
    """With a budget, the first form of the graph that keeps to it, or else the smallest."""
    best = _passed(first := read(flat, varying), options)
    if options.budget is None or (least := workspace(best)) <= options.budget:
        return best
    for attempt in attempts(first, best, least - options.budget):
        if (needed := workspace(graph := _passed(attempt, options))) < least:
            best, least = graph, needed
        if least <= options.budget:
            break
    return best


def _passed(first: Graph, options: Options) -> Graph:
    shows, shown = settings.debug_level() >= 3, ""
    for name, graph in stages(first, options):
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
        plan = assign_slots(graph, launches, options.target)
    return replace(plan, binaries=tuple(binaries))
