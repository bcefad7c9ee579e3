"""The data of a kernel: values, arrays and instructions. `Builder` makes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any, Literal

from engine.base.dtypes import DType, Scalar
from engine.base.opcodes import Op

if TYPE_CHECKING:
    from engine.ir.builder import Builder


class Kind(StrEnum):
    """Instructions other than arithmetic, with their `args` and their `detail`."""

    BLOCK = auto()  # this block's number, as int32
    THREAD = auto()  # this thread's number in its block, as int32
    PARAMETER = auto()  # detail: which of the launch's constants
    LOAD = auto()  # (offset); detail: (array, alignment in bytes)
    STORE = auto()  # (offset, value); detail: (array, alignment in bytes)
    GET = auto()  # detail: variable
    SET = auto()  # (value); detail: variable
    SPLAT = auto()  # (scalar)
    PACK = auto()  # (one scalar for each lane)
    SELECT = auto()  # (vector, ...); detail: lanes of the joined vectors. One lane gives a scalar
    LOOP = auto()  # (start, stop, step), with a body; the result is the index; detail: unroll count
    WHEN = auto()  # (condition), with one body or two
    BARRIER = auto()
    WARP_BARRIER = auto()
    UNIFORM = auto()  # (int32 scalar) that all of a warp has, which the assembler then knows
    EXCHANGE = auto()  # (32-bit scalar); detail: mask. The value of the thread at lane ^ mask
    APPROXIMATE = auto()  # (float32 scalar); detail: exp2, log2 or reciprocal
    ADDRESS = auto()  # detail: array or tensor map number. For ASSEMBLY
    ASSEMBLY = auto()  # (operands); detail: (text, tied operands, pure). The target's own
    DOT_PAIRS = auto()  # (sums, two uint32 of 16-bit pairs). x86 CPUs; see `dot_pairs`
    LOOKUP = auto()  # (uint32 indices); detail: 16 floats. x86 CPUs, from AVX2
    PREFETCH = auto()  # (offset); detail: array. A hint: any offset is safe
    PREFETCH_FAR = auto()  # the same, on a CPU, as far as its second level


class Value:
    """A scalar, or a vector of `lanes` elements. Python numbers and scalars broadcast.

    The operators are C's: signed integers must not overflow, and `//` and `%` take no negative
    numbers. `Builder.apply` has the tensor operations' meaning instead.
    """

    __slots__ = ("builder", "dtype", "lanes", "literal", "number")

    def __init__(
        self, builder: Builder, dtype: DType, lanes: int, number: int, literal: Any = None
    ) -> None:
        self.builder, self.dtype, self.lanes, self.number = builder, dtype, lanes, number
        self.literal = literal  # of a constant: a number, or a tuple with one for each lane

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is unknown while it is built; use `when` or `where`")

    def cast(self, dtype: DType) -> Value:
        return self.builder.cast(self, dtype)

    def bitcast(self, dtype: DType) -> Value:
        """The same bytes; the lane count follows from the widths."""
        return self.builder.bitcast(self, dtype)

    def __getitem__(self, lanes: int | slice) -> Value:
        chosen = range(self.lanes)[lanes]
        return self.builder.select([self], [chosen] if isinstance(chosen, int) else chosen)

    def __neg__(self) -> Value:
        return self.builder.apply(Op.NEG, self)

    def __invert__(self) -> Value:
        return self.builder.apply(Op.XOR, self, -1)

    def __abs__(self) -> Value:
        return self.builder.apply(Op.ABS, self)

    def __add__(self, other: Operand) -> Value:
        return self.builder.operate(Op.ADD, self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.operate(Op.SUB, self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.operate(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.operate(Op.MUL, self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.apply(Op.DIV, other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return self.builder.operate(Op.DIV, self, other)

    def __mod__(self, other: Operand) -> Value:
        return self.builder.operate(Op.REM, self, other)

    def __and__(self, other: Operand) -> Value:
        return self.builder.apply(Op.AND, self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.apply(Op.OR, self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.apply(Op.XOR, self, other)

    def __lshift__(self, other: Operand) -> Value:
        return self.builder.apply(Op.SHL, self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.apply(Op.SHR, self, other)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.apply(Op.LT, self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.apply(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.apply(Op.LT, other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.apply(Op.LE, other, self)

    def eq(self, other: Operand) -> Value:
        return self.builder.apply(Op.EQ, self, other)

    def ne(self, other: Operand) -> Value:
        return self.builder.apply(Op.NE, self, other)

    __radd__, __rmul__ = __add__, __mul__


Operand = Value | Scalar


@dataclass(frozen=True)
class Array:
    """Memory: one of the launch's buffers, or a part of the block's shared memory.

    On a CPU, shared memory is the scratch space of the thread that runs the task.
    """

    space: Literal["global", "shared"]
    position: int  # which buffer, or the offset in bytes
    dtype: DType
    read_once: bool = False  # a hint, that its loads are not worth a place in the caches

    def viewed_as(self, dtype: DType) -> Array:
        return Array(self.space, self.position, dtype, self.read_once)


@dataclass(frozen=True, eq=False)
class Variable:
    """A register that can be assigned, to carry a value across iterations and branches."""

    builder: Builder
    number: int
    dtype: DType
    lanes: int

    def get(self) -> Value:
        return self.builder.emit(Kind.GET, (), self.dtype, self.lanes, self)

    def set(self, value: Operand) -> None:
        fitted = self.builder.fit(value, self.dtype, self.lanes)
        self.builder.append(Instruction(Kind.SET, (), (fitted,), self))


@dataclass
class Instruction:
    """For integer arithmetic, `detail` is True where the operators' promises hold.

    Arithmetic never sees 16-bit floats, transcendentals, or an integer divisor of 0 or -1.
    """

    op: Op | Kind
    results: tuple[Value, ...]
    args: tuple[Value, ...]
    detail: Any = None
    bodies: list[list[Instruction]] = field(default_factory=list)


def flattened(body: Sequence[Instruction]) -> Iterator[Instruction]:
    for instruction in body:
        yield instruction
        for inner in instruction.bodies:
            yield from flattened(inner)


@dataclass(frozen=True)
class TensorMap:
    """How Hopper's copy engine sees a buffer. Dimensions go innermost first."""

    buffer: int  # position among the kernel's buffers
    offset: int  # bytes from its start
    dtype: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, for all dimensions but the innermost
    box: tuple[int, ...]  # in im2col mode: (channels, pixels)
    steps: tuple[int, ...]  # the traversal's stride in each dimension
    swizzle: int  # bytes: 0, 32, 64 or 128
    corners: tuple[tuple[int, ...], ...] = ()  # in im2col mode: (lower, upper)


@dataclass
class Kernel:
    """Buffers never overlap, and start at multiples of 64 bytes."""

    name: str = ""  # of its template, if it has one
    body: list[Instruction] = field(default_factory=list)
    buffers: list[Array] = field(default_factory=list)
    constants: list[int] = field(default_factory=list)
    tensor_maps: list[TensorMap] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    blocks: int = 1
    threads: int = 1
    shared_bytes: int = 0
    resident_blocks: int = 0  # that must fit a multiprocessor, which caps registers; 0 is no wish
    has_parts: bool = False  # whether its body only picks a part by the block; see `Builder.part`
    # If it starts early: the buffers that no launch of its plan writes, which need no wait.
    settled: frozenset[int] | None = None
