"""Looking into an epilogue: how much work it is, and which memory it is going to read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.base.dtypes import DType, float32
from engine.base.opcodes import Op
from engine.ir.builder import Builder
from engine.ir.program import Instruction, Kind, Value
from engine.kernels.gemm.template import Epilogue

_INSTRUCTIONS = {Op.BITCAST: 0, Op.NEG: 0, Op.CAST: 0.6, Op.DIV: 8, Op.SQRT: 8}  # where not 1
_HEAVY = 32  # instructions


class EpilogueCost(NamedTuple):
    """For each result. The defaults are those of a plain store of 16-bit floats."""

    instructions: float = 1
    loaded_bytes: float = 0  # that differ from row to row, and so come from main memory
    stored_bytes: float = 2

    @property
    def is_heavy(self) -> bool:
        return self.instructions > _HEAVY


def _flattened(body: Sequence[Instruction]) -> Iterator[Instruction]:
    for instruction in body:
        yield instruction
        for inner in instruction.bodies:
            yield from _flattened(inner)


def _streaming_loads(body: Sequence[Instruction], row: Value) -> list[Instruction]:
    """The loads whose place follows from the row."""
    varying, loads = {row.number}, []
    for instruction in _flattened(body):
        if any(arg.number in varying for arg in instruction.args):
            varying.update(result.number for result in instruction.results)
            if instruction.op is Kind.LOAD:
                loads.append(instruction)
    return loads


def measure(k: Builder, epilogue: Epilogue, lanes: int, dtype: DType = float32) -> EpilogueCost:
    def nbytes(value: Value) -> int:
        return value.lanes * value.dtype.itemsize

    with k.draft() as body:
        row, column = k.thread(), k.thread()
        epilogue(row, column, k.fit(k.thread().cast(dtype), dtype, lanes), lanes)
    every = list(_flattened(body))
    work = sum(
        _INSTRUCTIONS.get(x.op, 1) * x.results[0].lanes for x in every if isinstance(x.op, Op)
    )
    work += sum(x.op is Kind.APPROXIMATE for x in every)
    loaded = sum(nbytes(x.results[0]) for x in _streaming_loads(body, row))
    stored = sum(nbytes(x.args[1]) for x in every if x.op is Kind.STORE)
    return EpilogueCost(work / lanes, loaded / lanes, stored / lanes)


def prefetch(
    k: Builder,
    epilogue: Epilogue,
    row: Value,
    column: Value,
    lanes: int,
    stores: bool = False,
    dtype: DType = float32,
) -> None:
    """Ask the cache for what the epilogue streams at one place; with `stores`, outwards too.

    This is the epilogue without its stores and totals, so the optimizer leaves only the addresses.
    """
    totals = set(k.kernel.variables)
    with k.draft() as body:
        epilogue(row, column, k.const(0, dtype, lanes), lanes)
    streaming = {id(load) for load in _streaming_loads(body, row)}

    def hints(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
        for instruction in instructions:
            if id(instruction) in streaming or (stores and instruction.op is Kind.STORE):
                yield Instruction(Kind.PREFETCH, (), instruction.args[:1], instruction.detail[0])
            adds = instruction.op is Kind.SET and instruction.detail in totals
            if instruction.op is not Kind.STORE and not adds:
                yield replace(instruction, bodies=[list(hints(x)) for x in instruction.bodies])

    for instruction in hints(body):
        k.append(instruction)
