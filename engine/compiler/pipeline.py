"""The passes in order, from a listing to a plan."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence

from engine import settings
from engine.backends import toolchain
from engine.compiler.emit import emit
from engine.compiler.emit.evaluate import Buffers
from engine.compiler.emit.schedule import index_type, parts_for
from engine.compiler.fusion import fuse
from engine.compiler.likeness import likeness
from engine.compiler.listing import Listing
from engine.compiler.memory import (
    keep_small_apart,
    place_temporaries,
    share_memory,
)
from engine.compiler.nest import Nest, size_of, split
from engine.compiler.options import Options
from engine.compiler.program import Program
from engine.compiler.storage import stored_nodes
from engine.graph.node import Node, ancestors
from engine.ir.builder import Builder
from engine.ir.program import Kernel
from engine.opcodes import ELEMENTWISE, Op
from engine.plan import Launch, Output, Plan
from engine.target import Target


def compile_plan(listing: Listing, varying: Sequence[int], options: Options) -> Plan:
    program, target = Program(listing, varying, options), options.target
    inputs, outputs = program.inputs, program.outputs
    nodes = ancestors([*outputs, *program.checks])
    stored = stored_nodes(nodes, outputs)
    wishes = {outputs[output]: inputs[source] for output, source in options.donations}
    fused = fuse(nodes, stored, set(outputs), program.layouts, target, wishes)
    nests = [part for nest in fused for part in _in_parts(nest, target)]
    nests, aliases = share_memory(nests, wishes, set(outputs))

    slots: dict[Node | None, int] = {n: s for s, n in enumerate([*inputs, *outputs, None])}
    index = index_type(target, max((node.numel for node in nodes), default=0))
    sources: dict[str, int] = {}
    lifetimes: dict[Node, tuple[int, int]] = {}
    emitted: dict[object, tuple[Kernel, int, list[int | None]]] = {}
    launches = []
    for turn, nest in enumerate(nests):
        key, around = likeness(nest, aliases)
        if key not in emitted:
            k = Builder(target, index)
            scalars = inputs[-1] if varying and not nest.head else None
            emit(k, nest, buffers := Buffers(k, aliases, scalars))
            source = toolchain.source_of(k.kernel, target)
            places = [None if node is None else around.index(node) for node in buffers.nodes]
            emitted[key] = k.kernel, sources.setdefault(source, len(sources)), places
            if settings.debug_level() >= 2:
                print(f"; {_name(nest)}\n{source}", file=sys.stderr)
        kernel, binary, places = emitted[key]
        used = [None if place is None else around[place] for place in places]
        for node in used:
            if node is not None and (node in lifetimes or node not in slots):
                slots.setdefault(node, len(slots))
                lifetimes[node] = lifetimes.get(node, (turn,))[0], turn
        launches.append(_launch(nest, kernel, binary, [(x, slots[x]) for x in used], aliases))

    sizes, lives = [node.nbytes for node in lifetimes], list(lifetimes.values())
    if target.kind == "cuda":
        lives = keep_small_apart(sizes, lives)
    offsets, workspace = place_temporaries(sizes, lives)
    return Plan(
        binaries=tuple(toolchain.build(list(sources), target)),
        launches=tuple(launches),
        inputs=len(inputs),
        outputs=tuple(Output(n.nbytes, aliases[n].arg if n in aliases else None) for n in outputs),
        offsets=tuple(offsets),
        workspace=workspace,
        sizes=tuple(sizes),
    )


def _launch(
    nest: Nest,
    kernel: Kernel,
    binary: int,
    buffers: Sequence[tuple[Node | None, int]],
    aliases: Mapping[Node, Node],
) -> Launch:
    # A buffer that it reads is written only as the alias of what it computes.
    computed = {aliases.get(member.node, member.node) for member in nest.members}
    only_read = {aliases.get(node, node) for node in nest.reads()} - computed
    return Launch(
        name=_name(nest),
        origin=_origin(nest),
        binary=binary,
        blocks=kernel.blocks,
        threads=kernel.threads,
        shared_bytes=kernel.shared_bytes,
        slots=tuple(slot for _, slot in buffers),
        written=tuple(slot for node, slot in buffers if node not in only_read),
        constants=tuple(kernel.constants),
        tensor_maps=tuple(kernel.tensor_maps),
        flops=_flops(nest),
        bytes=sum(node.nbytes for node, _ in buffers if node is not None),
    )


def _in_parts(nest: Nest, target: Target) -> Iterator[Nest]:
    """A long reduction becomes one kernel over its parts and another that combines them."""
    while not nest.head and not nest.last_stage and (parts := parts_for(nest, target)) > 1:
        first, nest = split(nest, parts)
        yield first
    yield nest


def _flops(nest: Nest) -> int:
    if nest.head and nest.head.op is Op.TEMPLATE:
        return int(nest.head.arg[1].flops)
    if nest.head and nest.head.op is Op.KERNEL:
        return int(nest.head.arg[0].flops)
    return size_of(nest.axes) * sum(term.op in ELEMENTWISE for term in nest.terms())


def _name(nest: Nest) -> str:
    """The kind of kernel, with its sizes. Brackets mark the reduced axes."""
    if nest.head and nest.head.op is Op.KERNEL:
        return str(nest.head.arg[0].name)
    if nest.head and nest.head.op is Op.TEMPLATE:
        template, product = nest.head.arg
        groups = [product.batch] if product.batch else []
        groups += [product.rows, product.columns, product.depth]
        return f"{template.name} {'x'.join(str(product.size(group)) for group in groups)}"
    kind = nest.head.op.value if nest.head else "reduce" if nest.reduced else "map"
    sizes = (f"[{axis.size}]" if axis.reduced else str(axis.size) for axis in nest.axes)
    return f"{kind} {'x'.join(sizes) or 1}"


def _origin(nest: Nest) -> str:
    """The first few modules whose results the kernel computes."""
    nodes = [*([nest.head] if nest.head else []), *(member.node for member in nest.members)]
    return ", ".join([*dict.fromkeys(node.origin for node in nodes if node.origin)][:3])
