"""What a caller decides about a plan, besides the computation itself."""

from dataclasses import dataclass

from engine.ir.target import Target
from engine.passes.backend import Backend


@dataclass(frozen=True)
class Options:
    backend: Backend
    target: Target
    donations: tuple[tuple[int, int], ...] = ()  # (output, an input that it may overwrite)
    variants: tuple[tuple[str, int], ...] = ()  # (a product's signature, which template to use)
    variant: int = 0  # for all other products, modulo their count; 0 is the cost model's choice
    budget: int | None = None  # bytes of workspace, to recompute for
    late: tuple[int, ...] = ()  # inputs that arrive only once all earlier lines have run
    dry: bool = False  # whether launches and memory are all that is wanted, with no kernels
    rank: int = 0  # in a group. Members' offsets differ, and must not pass for varying literals
