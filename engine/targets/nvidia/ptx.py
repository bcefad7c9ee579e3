"""Each PTX instruction that the templates use, as a function.

Shared addresses are int32 and global ones int64, both in bytes. A `barrier` is the shared address
of an mbarrier.
"""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.dtypes import (
    DType,
    bfloat16,
    bool_,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    int8,
    int16,
    int32,
    int64,
    tfloat32,
)
from engine.ir.builder import Builder
from engine.ir.program import Value, Variable
from engine.ir.target import Target

_TYPES = {
    **{bfloat16: "bf16", float16: "f16", float32: "f32", tfloat32: "tf32"},
    **{float8_e4m3fn: "e4m3", float8_e5m2: "e5m2", int8: "s8", int32: "s32"},
}


def is_turing(target: Target) -> bool:
    return target.processor == "sm_75"


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


# Warps


def elect(k: Builder) -> Value:
    """True in one lane of the warp."""
    return k.assembly("elect.sync _|$0, -1;", [], [bool_])[0]


def set_registers(k: Builder, count: int, at_launch: int) -> None:
    """Give each thread of this warpgroup `count` registers, from or to the block's pool."""
    k.assembly(f"setmaxnreg.{'inc' if count > at_launch else 'dec'}.sync.aligned.u32 {count};")


def meet(k: Builder, barrier: Value, threads: int, waits: bool) -> None:
    """Arrive at one of the block's 16 numbered barriers, which opens at this many threads."""
    k.assembly(f"bar.{'sync' if waits else 'arrive'} $0, {threads};", [barrier])


# Copies of 16 bytes by each thread


def copy_async(k: Builder, shared: Value, source: Value, inside: Value, reused: bool) -> None:
    """Zeros unless `inside`. Data that is `reused` goes through the first-level cache."""
    nbytes = k.where(inside, k.const(16, int32), 0)
    level = "ca" if reused else "cg"
    k.assembly(f"cp.async.{level}.shared.global [$0], [$1], 16, $2;", [shared, source, nbytes])


def commit_copies(k: Builder) -> None:
    k.assembly("cp.async.commit_group;")


def wait_for_copies(k: Builder, pending: int) -> None:
    """Until at most `pending` of this thread's committed groups are unfinished."""
    k.assembly(f"cp.async.wait_group {pending};")


def fence_async_proxy(k: Builder) -> None:
    """Make this thread's writes to shared memory visible to wgmma and the copy engine."""
    k.assembly("fence.proxy.async.shared::cta;")


# Barriers in shared memory


def init_barrier(k: Builder, barrier: Value, arrivals: int) -> None:
    k.assembly("mbarrier.init.shared::cta.b64 [$0], $1;", [barrier, arrivals])


def arrive(k: Builder, barrier: Value) -> None:
    k.assembly("mbarrier.arrive.shared::cta.b64 _, [$0];", [barrier])


def arrive_expecting(k: Builder, barrier: Value, nbytes: Value) -> None:
    """Arrive, and keep the phase open until the copy engine has delivered `nbytes`."""
    k.assembly("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", [barrier, nbytes])


def wait(k: Builder, barrier: Value, parity: Value) -> None:
    """Until the phase of this parity is over. A new barrier counts as past a phase of parity 1."""
    k.assembly(
        "{ .reg .pred over; poll${:uid}: mbarrier.try_wait.parity.shared::cta.b64 over, [$0], $1; "
        "@!over bra poll${:uid}; }",
        [barrier, parity],
    )


# The copy engine (TMA). Coordinates go innermost first.


def prefetch_tensor_map(k: Builder, tensor_map: Value) -> None:
    k.assembly("prefetch.tensormap [$0];", [tensor_map])


def load_bytes(
    k: Builder, shared: Value, source: Value, nbytes: Value, barrier: Value, once: bool = False
) -> None:
    """With the copy engine. Both addresses and the count are multiples of 16.

    What is read only `once` is the first to leave the cache.
    """
    name = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = [shared, source, nbytes, barrier]
    if once:
        policy = k.assembly("createpolicy.fractional.L2::evict_first.b64 $0;", [], [int64], 0, True)
        k.assembly(f"{name}.L2::cache_hint [$0], [$1], $2, [$3], $4;", [*operands, *policy])
    else:
        k.assembly(f"{name} [$0], [$1], $2, [$3];", operands)


def load_box(
    k: Builder, shared: Value, tensor_map: Value, barrier: Value, corner: Sequence[Value]
) -> None:
    rank = len(corner)
    k.assembly(
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes "
        f"[$0], [$1, {_registers(3, rank)}], [$2];",
        [shared, tensor_map, barrier, *(part.cast(int32) for part in corner)],
    )


def load_pixels(
    k: Builder,
    shared: Value,
    tensor_map: Value,
    barrier: Value,
    corner: Sequence[Value],
    shifts: Sequence[Value],
) -> None:
    """A run of pixels from `corner` on, across rows and images, each read `shifts` further on."""
    rank = len(corner)
    k.assembly(
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
        f"[$0], [$1, {_registers(3, rank)}], [$2], {_registers(3 + rank, len(shifts))};",
        [
            *(shared, tensor_map, barrier),
            *(part.cast(int32) for part in corner),
            *(shift.cast(int16) for shift in shifts),
        ],
    )


# Fragments


def load_matrices(k: Builder, line: Value, transposed: bool) -> tuple[Value, ...]:
    """Four 8×8 matrices. Lane n gives the address of line n % 8 of matrix n // 8."""
    mode = ".trans" if transposed else ""
    text = f"ldmatrix.sync.aligned.m8n8.x4{mode}.shared.b16 {_registers(0, 4)}, [$4];"
    return k.assembly(text, [line], [int32] * 4)


def store_matrices(k: Builder, line: Value, matrices: Sequence[Value]) -> None:
    """The reverse of `load_matrices`, for two matrices or four."""
    count = len(matrices)
    text = f"stmatrix.sync.aligned.m8n8.x{count}.shared.b16 [$0], {_registers(1, count)};"
    k.assembly(text, [line, *matrices])


def fma_pairs(k: Builder, a: Value, b: Value | int, c: Value | int, dtype: DType) -> Value:
    """a × b + c, on words that each hold two 16-bit floats."""
    return k.assembly(f"fma.rn.{_TYPES[dtype]}x2 $0, $1, $2, $3;", [a, b, c], [int32])[0]


# 8-bit floats, in pairs that are an int16


def encode_pair(k: Builder, low: Value, high: Value, dtype: DType) -> Value:
    """Too large a number, or an infinity, becomes the largest one."""
    text = f"cvt.rn.satfinite.{_TYPES[dtype]}x2.f32 $0, $1, $2;"
    return k.assembly(text, [high, low], [int16], pure=True)[0]


def decode_pair(k: Builder, pair: Value, dtype: DType) -> Value:
    """Two float16, as an int32."""
    return k.assembly(f"cvt.rn.f16x2.{_TYPES[dtype]}x2 $0, $1;", [pair], [int32], pure=True)[0]


# Tensor cores. `types` are those of the left operand and the right one.


def _shape_and_types(
    depth_bytes: int, total: DType, types: Sequence[DType], order: str = ""
) -> str:
    names = ".".join(_TYPES[dtype] for dtype in (total, *types))
    return f"k{depth_bytes // types[0].itemsize}{order}.{names}"


def _accumulate(
    k: Builder, text: str, sums: Sequence[Variable], operands: Sequence[Value], adds: bool = True
) -> None:
    before = [variable.get() for variable in sums] if adds else []
    after = k.assembly(text, [*before, *operands], [x.dtype for x in sums], tied=len(before))
    for variable, value in zip(sums, after, strict=True):
        variable.set(value)


def multiply_in_warp(
    k: Builder,
    sums: Sequence[Variable],
    left: Sequence[Value],
    right: Sequence[Value],
    types: Sequence[DType],
) -> None:
    """Add the product of 16 rows and 8 columns to four sums. Each of `right` is 16 bytes deep."""
    if is_turing(k.target) and len(right) > 1:  # its instruction is half as deep
        multiply_in_warp(k, sums, left[:2], right[:1], types)
        multiply_in_warp(k, sums, left[2:], right[1:], types)
        return
    total, results = sums[0].dtype, _registers(0, 4)
    kind = _shape_and_types(16 * len(right), total, types, ".row.col")
    operands = f"{_registers(8, len(left))}, {_registers(8 + len(left), len(right))}"
    text = f"mma.sync.aligned.m16n8{kind}.{_TYPES[total]} {results}, {operands}, {results};"
    _accumulate(k, text, sums, [*left, *right])


def multiply_in_group(
    k: Builder,
    sums: Sequence[Variable],
    operands: Sequence[Value],
    transposed: Sequence[bool],
    types: Sequence[DType],
    adds: bool = True,
) -> None:
    """Start adding 64 rows times n columns, each 32 bytes deep, to n / 2 sums, or replacing them.

    The operands are a descriptor or four registers, and then a descriptor. `transposed` has a flag
    for each descriptor, which only 16-bit floats may set.
    """
    total, count = sums[0].dtype, len(sums)
    assert types[0].is_half or not any(transposed)
    first, words = 2 * count if adds else count, len(operands) - 1
    left = f"${first}" if words == 1 else _registers(first, words)
    signs, orders = [1, 1] * total.is_floating_point, [*transposed] * types[0].is_half
    flags = ", ".join(f"{flag:d}" for flag in (adds, *signs, *orders))
    text = f"wgmma.mma_async.sync.aligned.m64n{2 * count}{_shape_and_types(32, total, types)} "
    text += f"{_registers(0, count)}, {left}, ${first + words}, {flags};"
    _accumulate(k, text, sums, operands, adds)


def begin_group_products(k: Builder) -> None:
    k.assembly("wgmma.fence.sync.aligned;")


def commit_group_products(k: Builder) -> None:
    k.assembly("wgmma.commit_group.sync.aligned;")


def wait_for_group_products(k: Builder, pending: int) -> None:
    k.assembly(f"wgmma.wait_group.sync.aligned {pending};")


def pin(k: Builder, values: Sequence[Value]) -> Sequence[Value]:
    """Keep LLVM from moving arithmetic on these across this point. It emits nothing."""
    return k.assembly("", values, [x.dtype for x in values], tied=len(values))
