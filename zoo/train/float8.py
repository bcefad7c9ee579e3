"""Training in fp8: the linear layers of a model's blocks multiply 8-bit floats.

All else is as in bf16, also the embeddings, the head and every evaluation.
"""

import logging
from contextlib import AbstractContextManager

import engine
from engine import nn
from engine.amp import LEAST_FLOAT8_SIDE
from zoo.base.errors import ZooError
from zoo.train.recompute import around_blocks, blocks_of

log = logging.getLogger(__name__)


def check_float8(model: nn.Module, device: str) -> None:
    weights = (each for block in blocks_of(model) for each in block.parameters())
    matrices = (each for each in weights if each.ndim == 2 and each.is_floating_point())
    if not any(min(each.shape) >= LEAST_FLOAT8_SIDE for each in matrices):
        raise ZooError(
            "--dtype fp8 is for the linear layers in a model's blocks that are not quantized "
            f"and have {LEAST_FLOAT8_SIDE} inputs and outputs or more. This has none; use bf16."
        )
    if "float8" not in engine.device_info(device).get("matrix units", ""):
        log.warning("%s has no matrix units for fp8, so it is slower there than bf16.", device)


def float8_blocks(model: nn.Module, device: str) -> AbstractContextManager[None]:
    return around_blocks(model, engine.autocast(engine.device(device).type, engine.float8_e4m3fn))
