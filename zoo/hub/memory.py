"""Counts a model's weights from its settings, and refuses one that a device has no room for."""

import functools
import math
from typing import Any

import engine
from zoo.base.errors import ZooError
from zoo.devices.placement import Placement
from zoo.hub.architectures import model_name, outline
from zoo.models.base import Settings
from zoo.models.decoders.interface import LanguageSettings
from zoo.quantize.models import Planned, discard, plan_weights


def count_weights(config: Settings) -> int:
    return sum(math.prod(each.shape) for each in _planned(config))


def count_bytes(config: Settings, dtype: engine.dtype, quantize: str | None = None) -> int:
    return sum(each.nbytes(dtype, quantize) for each in _planned(config))


@functools.lru_cache(maxsize=16)
def _planned(config: Settings) -> list[Planned]:
    planned = plan_weights(model := outline(config))
    discard(model)
    return planned


def check_room(
    config: Settings,
    device: Any,
    dtype: engine.dtype,
    quantize: str | None = None,
    size: int | None = None,
) -> None:
    """Asked first, because a host agrees to more memory than it has and later kills the process.

    `size` is the weights' bytes, if they do not follow from `dtype` and `quantize`.
    """
    if quantize and not isinstance(config, LanguageSettings):
        raise ZooError(f"a {model_name(config)} is no language model, so leave out --quantize.")
    placement, count = Placement.of(device), count_weights(config)
    size, (free, total) = size or count_bytes(config, dtype, quantize), placement.memory()
    free, total = free * placement.weight_parts, total * placement.weight_parts
    if size <= free:
        return
    remedies = ["--dtype bf16 to halve that"] if size > 3 * count else []
    if size > count and isinstance(config, LanguageSettings):
        remedies.append(
            f"--quantize int4 for {count_bytes(config, dtype, 'int4') / 2**30:,.1f} GiB"
        )
    remedy = f"Pass {' or '.join(remedies)}, or choose" if remedies else "Choose"
    raise ZooError(
        f"the model's {count:,} weights take {size / 2**30:,.1f} GiB, and {placement.title} has "
        f"{free / 2**30:,.1f} of {total / 2**30:,.1f} GiB free. {remedy} a smaller model or "
        "a --device with more free memory."
    )
