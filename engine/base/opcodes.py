"""The primitive operations. The graph uses them all; the kernel IR shares the elementwise ones."""

from enum import StrEnum, auto

from engine.base.dtypes import DType, Scalar, represent


class Op(StrEnum):
    # Sources
    BUFFER = auto()
    CONST = auto()
    IOTA = auto()
    SCALAR = auto()
    INPUT = auto()
    # Elementwise
    CAST = auto()
    BITCAST = auto()
    NEG = auto()
    ABS = auto()
    SQRT = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    ROUND = auto()  # half to even
    EXP = auto()
    EXP2 = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG2 = auto()
    LOG1P = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()
    ATAN = auto()
    ERF = auto()
    POW = auto()  # floats only
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()  # integers: towards zero; x / 0 is 0, and the least value / -1 wraps
    REM = auto()  # with the dividend's sign, as C's % and fmod; for integers x % 0 is 0
    MAX = auto()  # NaN wins
    MIN = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()  # counts are taken modulo the width
    SHR = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    WHERE = auto()
    FMA = auto()
    CHECK = auto()
    THREEFRY = auto()  # one of the cipher's two words; the passes see only its rounds
    # Movement
    RESHAPE = auto()
    PERMUTE = auto()
    EXPAND = auto()
    SLICE = auto()
    UNFOLD = auto()
    SKEW = auto()
    # The rest
    REDUCE = auto()
    SCAN = auto()
    ARGSORT = auto()
    GATHER = auto()
    SCATTER = auto()
    CONTRACT = auto()
    GROUPED = auto()  # a product for each group of rows
    TRANSFER = auto()
    SHARD = auto()  # the same value, placed in a certain way on its group of devices
    UNPACK = auto()  # a quantized matrix, or some of its rows
    PAGED = auto()  # attention over a paged cache
    RECORDED = auto()  # a whole call, which the flat graph writes out
    ANY = auto()  # no operation, but a scatter's way to combine: any one of colliding writes wins
    # Nodes with no value of their own, and one result of such a node
    ATTENTION = auto()
    CUSTOM = auto()  # a user's kernel
    COLLECTIVE = auto()  # an exchange with the group's other devices
    RESULT = auto()
    # Identities that only differentiation tells apart
    LEAF = auto()
    DETACH = auto()
    CALL = auto()
    BUNDLE = auto()
    # Made by the compiler
    ENCODE = auto()  # a float32 as the byte of the 8-bit float that the arg names
    DECODE = auto()
    VIEW = auto()
    DENSE = auto()
    MERGE = auto()
    TEMPLATE = auto()
    KERNEL = auto()  # one launch of a routine


TRANSCENDENTAL = frozenset(
    {Op.EXP, Op.EXP2, Op.EXPM1, Op.LOG, Op.LOG2, Op.LOG1P}
    | {Op.SIN, Op.COS, Op.TANH, Op.ATAN, Op.ERF, Op.POW}
)
COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
ROUNDINGS = frozenset({Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND})
BITWISE = frozenset({Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR})
ELEMENTWISE = (TRANSCENDENTAL | COMPARISONS | ROUNDINGS | BITWISE) | {
    *(Op.CAST, Op.BITCAST, Op.NEG, Op.ABS, Op.SQRT, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.REM),
    *(Op.MAX, Op.MIN, Op.WHERE, Op.FMA, Op.CHECK, Op.THREEFRY, Op.ENCODE, Op.DECODE),
}
MOVEMENT = frozenset({Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.SLICE, Op.UNFOLD, Op.SKEW, Op.VIEW})
APPROXIMATE = "approximate"  # as the arg of EXP, DIV or ERF; see `ir.functions.approximate`
IDENTITIES = frozenset({Op.LEAF, Op.DETACH, Op.CALL})


def neutral(combine: Op, dtype: DType) -> Scalar:
    """The value that `combine` ignores, with which a reduction starts."""
    values = {Op.ADD: 0, Op.MUL: 1, Op.MAX: dtype.lowest, Op.MIN: dtype.highest}
    return represent(values[combine], dtype)
