"""The passes in order, from a listing to a plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from engine.backends import toolchain
from engine.compiler.emit.schedule import parts_for
from engine.compiler.fusion import fuse
from engine.compiler.launches import Emitter
from engine.compiler.listing import Listing
from engine.compiler.memory import keep_small_apart, place_temporaries, share_memory
from engine.compiler.nest import Nest, split
from engine.compiler.options import Options
from engine.compiler.program import Program
from engine.compiler.storage import stored_nodes
from engine.graph.node import Node, ancestors
from engine.plan import Output, Plan
from engine.target import Target


def compile_plan(
    listing: Listing,
    varying: Sequence[int],
    options: Options,
    ready: Callable[[bytes], None] = lambda binary: None,
) -> Plan:
    """`ready` gets each binary that is newly built, long before the plan is."""
    program, target = Program(listing, varying, options), options.target
    inputs, outputs = program.inputs, program.outputs
    nodes = ancestors([*outputs, *program.effects])
    stored = stored_nodes(nodes, outputs)
    wishes = {outputs[output]: inputs[source] for output, source in options.donations}
    fused = fuse(nodes, stored, set(outputs), program.layouts, target, wishes)
    nests = [part for nest in fused for part in _split_if_long(nest, target)]
    nests, aliases = share_memory(nests, wishes, set(outputs))

    emitter = Emitter(target, aliases, inputs[-1] if varying else None)
    binaries = toolchain.build(emitter.sources_of(nests), target, ready)

    slots: dict[Node | None, int] = {n: s for s, n in enumerate([*inputs, *outputs, None])}
    lifetimes: dict[Node, tuple[int, int]] = {}
    in_flight: dict[Node | None, Node | None] = {}  # an exchange's operands, by result
    launches = []
    for turn, (launch, used) in enumerate(emitter.launches):
        # An operand of an exchange stays until its result is needed, as it may still be sent.
        for node in [*used, *(in_flight.pop(node, None) for node in used)]:
            if node is not None and (node in lifetimes or node not in slots):
                slots.setdefault(node, len(slots))
                lifetimes[node] = lifetimes.get(node, (turn,))[0], turn
        if launch.exchange:
            half = len(used) // 2
            in_flight.update(zip(used[half:], used[:half], strict=True))
        written = tuple(slots[used[place]] for place in launch.written)
        launches.append(replace(launch, slots=tuple(slots[x] for x in used), written=written))

    sizes, lives = [node.nbytes for node in lifetimes], list(lifetimes.values())
    if target.kind == "cuda":
        lives = keep_small_apart(sizes, lives)
    offsets, workspace = place_temporaries(sizes, lives)
    return Plan(
        binaries=tuple(binaries),
        launches=tuple(launches),
        inputs=len(inputs),
        outputs=tuple(Output(n.nbytes, aliases[n].arg if n in aliases else None) for n in outputs),
        offsets=tuple(offsets),
        workspace=workspace,
        sizes=tuple(sizes),
    )


def _split_if_long(nest: Nest, target: Target) -> Iterator[Nest]:
    """A long reduction becomes one kernel over its parts and another that combines them."""
    while not nest.head and not nest.last_stage and (parts := parts_for(nest, target)) > 1:
        first, nest = split(nest, parts)
        yield first
    yield nest
