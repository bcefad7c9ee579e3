"""Writing a kernel: each call appends instructions, and `with` blocks nest them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from engine.base.dtypes import (
    UNSIGNED,
    DType,
    Scalar,
    bool_,
    float32,
    int8,
    int16,
    int32,
    int64,
    represent,
    uint8,
    uint16,
    uint32,
)
from engine.base.errors import CompileError
from engine.base.expr import round_up
from engine.base.opcodes import COMPARISONS, ROUNDINGS, TRANSCENDENTAL, Op
from engine.ir import functions
from engine.ir.program import Array, Instruction, Kernel, Kind, Operand, TensorMap, Value, Variable
from engine.ir.target import Target

_LOGICAL = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND, Op.SUB: Op.XOR}


class Builder:
    def __init__(self, target: Target, index: DType = int64) -> None:
        """`index` is the type of loop indices and of block and thread numbers."""
        self.target, self.index = target, index
        self.kernel = Kernel()
        self.body = self.kernel.body  # to which instructions are going
        self._numbers = itertools.count()
        self._indices: dict[object, Value] = {}  # integer arithmetic that is in scope (CSE)
        self._first_block = 0  # of the part that is being written

    # The launch

    def buffer(self, dtype: DType) -> Array:
        self.kernel.buffers.append(array := Array("global", len(self.kernel.buffers), dtype))
        return array

    def parameter(self, value: int) -> Value:
        """A constant of the launch that is no part of the code, so that launches share code."""
        if value not in self.kernel.constants:
            self.kernel.constants.append(value)
        position = self.kernel.constants.index(value)
        return self.emit(Kind.PARAMETER, (), int64, 1, position).cast(self.index)

    def grid(self, blocks: int, threads: int = 1) -> Value:
        """Set the launch's size, and return this block's number. A CPU has one thread a block."""
        self.kernel.blocks, self.kernel.threads = blocks, threads
        block = self.emit(Kind.BLOCK, (), int32, 1).cast(self.index)
        return block - self._first_block if self._first_block else block

    @contextlib.contextmanager
    def part(self, first: int, blocks: int) -> Iterator[None]:
        """Write what could be a kernel of its own, for the blocks that follow the parts so far."""
        kernel, block = self.kernel, self.emit(Kind.BLOCK, (), int32, 1)
        shared, kernel.shared_bytes, self._first_block = kernel.shared_bytes, 0, first
        with self.when((block >= first) & (block < first + blocks)):
            yield
        kernel.has_parts = True
        kernel.blocks, kernel.shared_bytes = first + blocks, max(shared, kernel.shared_bytes)

    def thread(self) -> Value:
        return self.emit(Kind.THREAD, (), int32, 1).cast(self.index)

    def shared(self, dtype: DType, count: int, alignment: int = 64) -> Array:
        """`alignment` is in bytes, and at most 1,024."""
        start = round_up(self.kernel.shared_bytes, alignment)
        self.kernel.shared_bytes = start + count * dtype.itemsize
        return Array("shared", start, dtype)

    # Values

    def append(self, instruction: Instruction) -> None:
        self.body.append(instruction)

    def emit(
        self, op: Op | Kind, args: Sequence[Value], dtype: DType, lanes: int, detail: Any = None
    ) -> Value:
        result = Value(self, dtype, lanes, next(self._numbers))
        self.body.append(Instruction(op, (result,), tuple(args), detail))
        return result

    def const(self, value: Any, dtype: DType, lanes: int = 1) -> Value:
        """A number in every lane, or a tuple with one for each."""
        if type(value) is int and 0 <= value < 1 << 31 and dtype in (int32, int64):  # most are
            return Value(self, dtype, lanes, -1, value)
        if isinstance(value, tuple) and len(value) > 1:
            return Value(self, dtype, len(value), -1, tuple(represent(v, dtype) for v in value))
        number = value[0] if isinstance(value, tuple) else value
        return Value(self, dtype, lanes, -1, represent(number, dtype))

    def fit(self, value: Operand, dtype: DType, lanes: int) -> Value:
        """Make a constant of a number, widen an integer, and broadcast a scalar."""
        if not isinstance(value, Value):
            return self.const(value, dtype, lanes)
        if value.dtype is not dtype:
            if not (value.dtype.is_integer and dtype.is_integer):
                raise CompileError(f"expected {dtype} but got {value.dtype}; cast it")
            value = value.cast(dtype)
        if value.lanes == lanes:
            return value
        if value.lanes != 1:
            raise CompileError(f"expected {lanes} lanes or one, but got {value.lanes}")
        if value.literal is not None:
            return self.const(value.literal, dtype, lanes)
        return self.emit(Kind.SPLAT, [value], dtype, lanes)

    def _alike(self, operands: Sequence[Operand], lanes: int = 1) -> list[Value]:
        dtype: Any = None  # the first of the widest
        for x in operands:
            if isinstance(x, Value):
                dtype = x.dtype if dtype is None or x.dtype.itemsize > dtype.itemsize else dtype
                lanes = x.lanes if x.lanes > lanes else lanes
        return [self.fit(operand, dtype, lanes) for operand in operands]

    def variable(self, start: Value) -> Variable:
        variable = Variable(self, next(self._numbers), start.dtype, start.lanes)
        self.kernel.variables.append(variable)
        variable.set(start)
        return variable

    # Arithmetic

    def apply(self, op: Op, *operands: Operand) -> Value:
        """An elementwise operation with its meaning on tensors (see `Op`)."""
        args = self._alike(operands)
        dtype, lanes = args[0].dtype, args[0].lanes
        if dtype.is_half:
            result = self.apply(op, *(arg.cast(float32) for arg in args))
            return result if op in COMPARISONS else result.cast(dtype)
        if dtype.is_floating_point:
            if op in TRANSCENDENTAL or op is Op.REM:
                return functions.expand(op, *args)
        elif op in ROUNDINGS or (op is Op.ABS and not dtype.is_signed):
            return args[0]
        elif dtype is bool_:
            op = _LOGICAL.get(op, op)
        elif op in (Op.DIV, Op.REM):
            return self._divide(op, *args)
        elif op in (Op.SHL, Op.SHR):
            count, mask = args[1], dtype.bits - 1
            known = isinstance(count.literal, int)
            args[1] = self.const(count.literal & mask, dtype, lanes) if known else count & mask
        elif op is Op.FMA:
            return self.apply(Op.ADD, self.apply(Op.MUL, *args[:2]), args[2])
        return self.emit(op, args, bool_ if op in COMPARISONS else dtype, lanes)

    def _divide(self, op: Op, a: Value, b: Value) -> Value:
        """Integer division that cannot trap."""
        if isinstance(b.literal, int) and b.literal > 0:
            return self.emit(op, [a, b], a.dtype, a.lanes)
        zero = b.eq(0)
        minus_one = b.eq(-1) if a.dtype.is_signed else zero
        result = self.emit(op, [a, self.where(zero | minus_one, 1, b)], a.dtype, a.lanes)
        return result if op is Op.REM else self.where(zero, 0, self.where(minus_one, -a, result))

    def operate(self, op: Op, left: Operand, right: Operand) -> Value:
        """What `Value`'s operators do."""
        a, b = self._alike((left, right))
        if not a.dtype.is_integer:
            return self.apply(op, a, b)
        if b.literal == (0 if op in (Op.ADD, Op.SUB) else 1):
            return self.const(0, a.dtype, a.lanes) if op is Op.REM else a
        key = op, a.dtype, a.lanes, a.number, a.literal, b.number, b.literal
        if key not in self._indices:
            self._indices[key] = self.emit(op, [a, b], a.dtype, a.lanes, True)
        return self._indices[key]

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        return self.apply(Op.FMA, a, b, c)

    def minimum(self, a: Operand, b: Operand) -> Value:
        return self.apply(Op.MIN, a, b)

    def maximum(self, a: Operand, b: Operand) -> Value:
        return self.apply(Op.MAX, a, b)

    def where(self, condition: Value | bool, then: Operand, otherwise: Operand) -> Value:
        """At least one branch is a value. A scalar condition chooses whole vectors."""
        if isinstance(condition, bool):
            return self._alike((then, otherwise))[not condition]
        a, b = self._alike((then, otherwise), condition.lanes)
        return self.emit(Op.WHERE, [condition, a, b], a.dtype, a.lanes)

    def cast(self, value: Value, dtype: DType) -> Value:
        """16-bit floats convert to and from float32 alone, and nothing converts to bool."""
        if dtype is value.dtype:
            return value
        if isinstance(value.literal, int) or (value.literal is not None and dtype.kind == "float"):
            return self.const(value.literal, dtype, value.lanes)
        if dtype is bool_:
            return value.ne(0)
        if (dtype.is_half or value.dtype.is_half) and float32 not in (dtype, value.dtype):
            value = self.cast(value, float32)
        elif value.dtype.is_floating_point and dtype in (int8, int16, uint8, uint16, uint32):
            value = self.cast(value, int64 if dtype is uint32 else int32)  # and wrap from there
        return self.emit(Op.CAST, [value], dtype, value.lanes)

    def bitcast(self, value: Value, dtype: DType) -> Value:
        lanes, rest = divmod(value.lanes * value.dtype.itemsize, dtype.itemsize)
        if rest:
            raise CompileError(f"{value.lanes} lanes of {value.dtype} make no whole {dtype}")
        return value if dtype is value.dtype else self.emit(Op.BITCAST, [value], dtype, lanes)

    def below(self, value: Value, bound: int | Value) -> Value:
        """0 <= value < bound, in one comparison."""
        kind = UNSIGNED[value.dtype.itemsize]
        return value.bitcast(kind) < (bound.bitcast(kind) if isinstance(bound, Value) else bound)

    def pack(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        return self.emit(Kind.PACK, scalars, scalars[0].dtype, len(scalars))

    def select(self, vectors: Sequence[Value], lanes: Sequence[int]) -> Value:
        """Chosen lanes of one vector, or of two equally long ones laid end to end."""
        if len(vectors) == 1 and list(lanes) == list(range(vectors[0].lanes)):
            return vectors[0]
        if vectors[0].lanes == 1:
            return self.pack([vectors[lane] for lane in lanes])
        return self.emit(Kind.SELECT, vectors, vectors[0].dtype, len(lanes), tuple(lanes))

    def filled_up(self, vector: Value, lanes: int, filler: Scalar = 0) -> Value:
        """A short last vector, made as long as the others."""
        if vector.lanes == lanes:
            return vector
        rest = self.const(filler, vector.dtype, vector.lanes)
        return self.select([vector, rest], [min(n, vector.lanes) for n in range(lanes)])

    def fold(self, op: Op, vector: Value) -> Value:
        """Combine a vector's lanes, pairwise."""
        if vector.lanes == 1:
            return vector
        half = vector.lanes // 2
        folded = self.fold(op, self.apply(op, vector[:half], vector[half : 2 * half]))
        return self.apply(op, folded, vector[-1]) if vector.lanes % 2 else folded

    def sum_each(self, vectors: Sequence[Value]) -> Value:
        """A vector of the vectors' own sums. Their count and their lanes are powers of two."""
        count = len(vectors)
        while len(vectors) > 1 or vectors[0].lanes > count:
            pairs = [vectors[n : n + 2] for n in range(0, len(vectors), 2)]
            lanes = range(vectors[0].lanes * len(pairs[0]))
            if vectors[0].lanes * len(vectors) == count:
                vectors = [self.select(pair, lanes) for pair in pairs]
            else:
                vectors = [self.select(x, lanes[::2]) + self.select(x, lanes[1::2]) for x in pairs]
        return vectors[0]

    def dot_pairs(self, sums: Value, a: Value, b: Value) -> Value:
        """Add to each lane of one register the two products of the pairs in a uint32 lane.

        They are bfloat16 for float32 sums (AVX-512 BF16), and int16 for int32 sums (from AVX2).
        """
        return self.emit(Kind.DOT_PAIRS, [sums, *self._alike((a, b))], sums.dtype, sums.lanes)

    def lookup(self, table: Sequence[float], index: Value) -> Value:
        """For each uint32 lane, the one of 16 floats that its lowest 4 bits name."""
        return self.emit(Kind.LOOKUP, [index], float32, index.lanes, tuple(table))

    # Memory

    def _access(self, array: Array, aligned: int) -> tuple[Array, int]:
        """`aligned` divides the offset, in elements. 0 means that anything does."""
        size = array.dtype.itemsize
        return array, min(size * (aligned & -aligned) or 64, 64)

    def _offset(self, offset: Operand) -> Value:
        return offset if isinstance(offset, Value) else self.const(offset, self.index)

    def load(self, array: Array, offset: Operand, lanes: int = 1, aligned: int = 1) -> Value:
        """Consecutive elements from an offset that is a multiple of `aligned`."""
        detail = self._access(array, aligned)
        return self.emit(Kind.LOAD, [self._offset(offset)], array.dtype, lanes, detail)

    def store(self, array: Array, offset: Operand, value: Operand, aligned: int = 1) -> None:
        value = self.fit(value, array.dtype, value.lanes if isinstance(value, Value) else 1)
        args = self._offset(offset), value
        self.append(Instruction(Kind.STORE, (), args, self._access(array, aligned)))

    def prefetch(self, array: Array, offset: Operand, far: bool = False) -> None:
        """What is needed only `far` ahead stays out of a CPU's first level."""
        kind = Kind.PREFETCH_FAR if far else Kind.PREFETCH
        self.append(Instruction(kind, (), (self._offset(offset),), array))

    # Control

    @contextlib.contextmanager
    def _nested(self, instruction: Instruction) -> Iterator[None]:
        outer, self.body, known = self.body, [], len(self._indices)
        instruction.bodies.append(self.body)
        try:
            yield
        finally:
            self.body = outer
            while len(self._indices) > known:
                self._indices.popitem()

    @contextlib.contextmanager
    def draft(self) -> Iterator[list[Instruction]]:
        """Collect instructions to look at or to `append` later, without adding them."""
        indices, self._indices = self._indices, {}
        with self._nested(holder := Instruction(Kind.WHEN, (), ())):
            yield holder.bodies[0]
        self._indices = indices

    @contextlib.contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, unroll: int = 1
    ) -> Iterator[Value]:
        """As `range`, with a positive step. Values made inside are not visible after it."""
        bounds = self._alike((self._offset(start), stop, step))
        index = Value(self, bounds[0].dtype, 1, next(self._numbers))
        self.append(instruction := Instruction(Kind.LOOP, (index,), tuple(bounds), unroll))
        with self._nested(instruction):
            yield index

    def when(self, condition: Value | bool) -> contextlib.AbstractContextManager[None]:
        if condition is True:
            return contextlib.nullcontext()
        self.append(instruction := Instruction(Kind.WHEN, (), (self.fit(condition, bool_, 1),)))
        return self._nested(instruction)

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        last = self.body[-1] if self.body else None
        if last is None or last.op is not Kind.WHEN or len(last.bodies) != 1:
            raise CompileError("`otherwise` must come straight after a `when` block")
        return self._nested(last)

    # Threads

    def barrier(self) -> None:
        """All threads of the block meet here, and see each other's writes."""
        self.append(Instruction(Kind.BARRIER, (), ()))

    def warp_barrier(self) -> None:
        self.append(Instruction(Kind.WARP_BARRIER, (), ()))

    def uniform(self, value: Value) -> Value:
        """An int32 that is the same in all threads of a warp."""
        return self.emit(Kind.UNIFORM, [value], int32, 1) if self.target.warp else value

    def exchange(self, value: Value, mask: int) -> Value:
        """The scalar of the warp's thread whose lane is this one's xor `mask`. All must call it."""
        if value.dtype.itemsize == 8:
            halves = value.bitcast(int32)
            return self.pack([self.exchange(halves[n], mask) for n in (0, 1)]).bitcast(value.dtype)
        if value.dtype.itemsize == 4:
            word = self.emit(Kind.EXCHANGE, [value.bitcast(int32)], int32, 1, mask)
            return word.bitcast(value.dtype)
        wide = float32 if value.dtype.is_half else int32
        return self.exchange(value.cast(wide), mask).cast(value.dtype)

    # NVIDIA

    def address(self, array: Array) -> Value:
        """In bytes: an int64 for a buffer, an int32 in the shared window for shared memory."""
        return self.emit(Kind.ADDRESS, (), int64 if array.space == "global" else int32, 1, array)

    def tensor_map(self, description: TensorMap) -> Value:
        """The address of a tensor map that the runtime passes to the kernel."""
        self.kernel.tensor_maps.append(description)
        return self.emit(Kind.ADDRESS, (), int64, 1, len(self.kernel.tensor_maps) - 1)

    def assembly(
        self,
        text: str,
        operands: Sequence[Value | int] = (),
        results: Sequence[DType] = (),
        tied: int = 0,
        pure: bool = False,
    ) -> tuple[Value, ...]:
        """Inline PTX on scalars. $0, $1, ... name the results and then the operands.

        The first `tied` operands share the registers of the first results. A Python integer is an
        int32. Unless it is `pure`, it stays in order with memory accesses and with its like.
        """
        args = tuple(x if isinstance(x, Value) else self.const(x, int32) for x in operands)
        made = tuple(Value(self, dtype, 1, next(self._numbers)) for dtype in results)
        self.append(Instruction(Kind.ASSEMBLY, made, args, (text, tied, pure)))
        return made
