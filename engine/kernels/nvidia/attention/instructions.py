"""The PTX instructions that attention needs beyond those of the products."""

from __future__ import annotations

from collections.abc import Sequence

from engine.dtypes import DType, bfloat16, float16, float32
from engine.ir.builder import Builder
from engine.ir.program import Value, Variable

_TYPES = {bfloat16: "bf16", float16: "f16"}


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


def multiply_in_group(
    k: Builder,
    sums: Sequence[Variable],
    operands: Sequence[Value],
    dtype: DType,
    transposed: bool = False,
    adds: bool = True,
) -> None:
    """Start a wgmma. The operands are a descriptor or four registers, and then a descriptor.

    `transposed` is of the right matrix. Unless it `adds`, the product replaces the sums.
    """
    name, count = _TYPES[dtype], len(sums)
    before = [variable.get() for variable in sums] if adds else []
    results = ", ".join(f"${n}" for n in range(count))
    *left, right = (f"${count + len(before) + n}" for n in range(len(operands)))
    text = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{name}.{name} {{{results}}}, "
    if len(left) == 1:
        text += f"{left[0]}, {right}, {adds:d}, 1, 1, 0, {transposed:d};"
    else:
        text += f"{{{', '.join(left)}}}, {right}, {adds:d}, 1, 1, {transposed:d};"
    after = k.assembly(text, [*before, *operands], [float32] * count, tied=len(before))
    for variable, value in zip(sums, after, strict=True):
        variable.set(value)
