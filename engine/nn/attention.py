"""PyTorch's choice among attention's kernels, which scripts make. The compiler makes its own."""

import contextlib
import enum
from typing import Any

__all__ = ["SDPBackend", "sdpa_kernel"]


class SDPBackend(enum.Enum):
    MATH, FLASH_ATTENTION, EFFICIENT_ATTENTION, CUDNN_ATTENTION = range(4)


@contextlib.contextmanager
def sdpa_kernel(*backends: Any, **options: Any) -> Any:
    yield
