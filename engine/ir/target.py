"""What the compiler knows about a device: its limits, and features for general code to ask for."""

from dataclasses import dataclass

from engine.base.errors import CompileError
from engine.ir.functions.float8 import Conversions
from engine.ir.tiles.instructions import AsynchronousCopies, MatrixInstruction


@dataclass(frozen=True)
class Target:
    """Equal targets get equal code, so it is part of every cache key. The defaults are a CPU's."""

    triple: str = ""
    processor: str = ""  # LLVM's name for it: znver5, sm_90a
    features: str = ""  # of the instruction set, as LLVM lists them: +avx2,+fma
    cores: int = 1  # multiprocessors of a GPU; on a CPU results must not depend on it, so it is 1
    vector_bytes: int = 16
    registers: int = 16  # vector registers of a CPU, or words that a GPU's thread can keep
    simt: bool = False  # whether a kernel runs as blocks of threads, and not as tasks of vectors
    max_threads: int = 1  # in a block
    warp: int = 0  # threads that can exchange registers; 0 where none can
    shared_bytes: int = 0  # that a block can have
    max_allocation: int = 1 << 62  # bytes; a larger workspace is several pieces of that size
    narrow_indices: bool = False  # whether 32-bit indices are faster than 64-bit ones
    gather_gap: int = 4  # elements up to this far apart are picked from one loaded vector
    aligned_rows: bool = False  # whether rows that start off a vector's boundary are much slower
    free_row_order: bool = True  # whether a convolution's template can order its rows at will
    costly_launches: bool = False  # whether saving a launch is worth keeping memory for longer
    overlapping_launches: bool = False  # whether those that share no memory run side by side
    early_launches: bool = False  # whether one can start, and then wait for those before it
    approximates: bool = False  # whether it has the instructions of `functions.approximate`
    instructions: tuple[MatrixInstruction, ...] = ()  # besides multiply-add, the best first
    copies: AsynchronousCopies | None = None
    float8: Conversions | None = None

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def check_block(self, threads: int, shared_bytes: int) -> None:
        if threads > self.max_threads or shared_bytes > self.shared_bytes:
            raise CompileError(
                f"a block of {threads} threads and {shared_bytes:,} shared bytes is too large for "
                f"{self.processor}, which allows {self.max_threads} and {self.shared_bytes:,}"
            )


# What a GPU's target starts from.
GPU = Target(
    simt=True,
    narrow_indices=True,
    gather_gap=1,
    aligned_rows=True,
    free_row_order=False,
    costly_launches=True,
)
