"""The PTX instructions that attention needs beyond those of the products."""

from __future__ import annotations

from collections.abc import Sequence

from engine.ir.builder import Builder
from engine.ir.program import Value, Variable


def pin(k: Builder, variables: Sequence[Variable]) -> None:
    """Keep LLVM from moving arithmetic on these across this point. It emits nothing."""
    values = [variable.get() for variable in variables]
    pinned = k.assembly("", values, [x.dtype for x in values], tied=len(values))
    for variable, value in zip(variables, pinned, strict=True):
        variable.set(value)


def meet(k: Builder, barrier: Value, threads: int, waits: bool) -> None:
    """Arrive at one of the block's 16 numbered barriers, which opens at this many threads."""
    k.assembly(f"bar.{'sync' if waits else 'arrive'} $0, {threads};", [barrier])


def load_bytes(k: Builder, shared: Value, source: Value, nbytes: int, barrier: Value) -> None:
    """With the copy engine. Both addresses and the count are multiples of 16."""
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    k.assembly(text, [shared, source, nbytes, barrier])
