"""The older spellings of `engine.amp`'s names."""

from functools import partial

from engine import amp
from engine.base.dtypes import DType, float16

__all__ = ["GradScaler", "autocast"]

GradScaler = partial(amp.GradScaler, "cuda")


def autocast(
    enabled: bool = True, dtype: DType = float16, cache_enabled: bool = True
) -> amp.autocast:
    return amp.autocast("cuda", dtype, enabled)
