"""The sizes that NVIDIA's kernels are built around."""

from engine.base.dtypes import DType
from engine.ir.tiles.memory import LINE_BYTES

GROUP_ROWS = 64  # of a warpgroup's instruction
REGISTER_FILE = 65536  # registers of a multiprocessor
LEAST_SPARE_REGISTERS, AMPLE_REGISTERS = 48, 72  # of a thread, for a light epilogue and a heavy one


def line_of(dtype: DType) -> int:
    """The elements in a line of shared memory, which is also the depth of a product's step."""
    return LINE_BYTES // dtype.itemsize
