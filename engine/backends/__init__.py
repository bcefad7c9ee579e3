"""PyTorch's switches for speed and repeatability, most of which have nothing to switch here.

All work is compiled, computes in its full precision, and repeats exactly. They exist so that a
script that sets them still runs.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from engine.backends import cudnn as cudnn
from engine.frontend.modes import modes

cuda = SimpleNamespace(matmul=SimpleNamespace(allow_tf32=False))
mps = SimpleNamespace(is_available=lambda: False, is_built=lambda: False)


def compile(model: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Returns the model. To save Python's time too, put the whole step under `jit`."""
    return compile if model is None else model


def set_float32_matmul_precision(precision: str) -> None:
    """Products of float32 always have the "highest"."""


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Give each shape a plan of its own, so that no bit depends on the shapes that came before."""
    type(modes).dynamic = not mode
