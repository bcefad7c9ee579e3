"""PyTorch's switches for speed and repeatability, most of which have nothing to switch here.

All work is compiled and repeats exactly. They exist so that a script that sets them still runs.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from engine.backends import cudnn as cudnn
from engine.backends.scripting import compiler as compiler
from engine.base import settings
from engine.base.errors import ShapeError
from engine.frontend.modes import modes
from engine.nn.attention import sdpa_kernel

_PRECISIONS = "highest", "high", "medium"


class _Matmul:
    @property
    def allow_tf32(self) -> bool:
        return modes.matmul_precision != "highest"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        set_float32_matmul_precision("high" if allowed else "highest")


cuda = SimpleNamespace(
    **{f"enable_{x}_sdp": lambda on: None for x in ("flash", "mem_efficient", "math", "cudnn")},
    matmul=_Matmul(),
    sdp_kernel=sdpa_kernel,
)
mps = SimpleNamespace(is_available=lambda: False, is_built=lambda: False)


def compile(model: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Returns the model. To save Python's time too, put the whole step under `jit`."""
    return compile if model is None else model


def set_float32_matmul_precision(precision: str) -> None:
    """Below "highest", tensor cores may take float32 products and convolutions as TF32."""
    if precision not in _PRECISIONS:
        raise ShapeError(f"{precision!r} is no precision; use one of {', '.join(_PRECISIONS)}")
    type(modes).matmul_precision = precision


def get_float32_matmul_precision() -> str:
    return modes.matmul_precision


def get_num_threads() -> int:
    return settings.threads()


def set_num_threads(count: int) -> None:
    """For the CPU's kernels, from now on."""
    from engine.targets.cpu.runtime.pool import shared_pool

    if count < 1:
        raise ValueError(f"the number of threads must be 1 or more, not {count}")
    if count != settings.threads():
        settings.set_threads(count)
        shared_pool.cache_clear()


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Give each shape a plan of its own, so that no bit depends on the shapes that came before."""
    type(modes).dynamic = not mode
