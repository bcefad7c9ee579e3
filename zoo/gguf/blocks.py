"""Takes llama.cpp's blocks of quantized weights apart into codes and scales, with no rounding.

Each function gets the blocks' bytes, [blocks, bytes], and names its results as
`QuantizedMatrix.from_codes` does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

import engine
from engine import nn
from zoo.models.decoders.expert_files import MXFP4, pack_mxfp4

Bytes = NDArray[np.uint8]
Parts = dict[str, NDArray[Any]]


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` of bytes holds `run` values in its lowest bits, then the next `run`, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    values = packed.reshape(len(packed), -1, 1, run) >> shifts
    values &= 2**bits - 1
    return values.reshape(len(packed), -1)


def _half(blocks: Bytes, start: int) -> NDArray[np.float16]:
    return blocks[:, start : start + 2].view(np.float16)


def _q8_0(blocks: Bytes) -> Parts:
    return {"codes": blocks[:, 2:] ^ 128, "scales": _half(blocks, 0)}


def _q4_0(blocks: Bytes) -> Parts:
    return {"codes": _fields(blocks[:, -16:], 4, 16), "scales": _half(blocks, 0)}


def _q4_1(blocks: Bytes) -> Parts:
    return _q4_0(blocks) | {"offsets": _half(blocks, 2)}


def _q5_0(blocks: Bytes) -> Parts:
    parts = _q4_0(blocks)
    parts["codes"] |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
    return parts


def _q5_1(blocks: Bytes) -> Parts:
    return _q5_0(blocks) | {"offsets": _half(blocks, 2)}


def _q4_k(blocks: Bytes) -> Parts:
    scales, offsets = quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return {
        "codes": _fields(blocks[:, -128:], 4, 32),
        "scales": scales.view(np.int8),
        "offsets": offsets.view(np.int8),
        "scale_factors": _half(blocks, 0),
        "offset_factors": -_half(blocks, 2),
    }


def _q5_k(blocks: Bytes) -> Parts:
    parts = _q4_k(blocks)
    parts["codes"] |= _fields(blocks[:, 16:48], 1, 32) << 4
    return parts


def _q6_k(blocks: Bytes) -> Parts:
    return {
        "codes": _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4,
        "scales": blocks[:, 192:208].view(np.int8),
        "scale_factors": _half(blocks, 208),
    }


def _mxfp4(blocks: Bytes) -> Parts:
    return {"codes": _fields(blocks[:, 1:], 4, 16), "scales": blocks[:, :1]}


# By the names of GGML's types.
LAYOUTS: dict[str, tuple[nn.BlockFormat, Callable[[Bytes], Parts]]] = {
    "Q8_0": (nn.BlockFormat(8, zero=128), _q8_0),
    "Q4_0": (nn.BlockFormat(4, zero=8), _q4_0),
    "Q4_1": (nn.BlockFormat(4, offsets=True), _q4_1),
    "Q5_0": (nn.BlockFormat(5, zero=16), _q5_0),
    "Q5_1": (nn.BlockFormat(5, offsets=True), _q5_1),
    "Q4_K": (nn.BlockFormat(4, offsets=True, span=256), _q4_k),
    "Q5_K": (nn.BlockFormat(5, offsets=True, span=256), _q5_k),
    "Q6_K": (nn.BlockFormat(6, group=16, zero=32, span=256), _q6_k),
    "IQ4_NL": (nn.BlockFormat(4, levels=tuple(map(float, quants.IQ4_NL.kvalues))), _q4_0),
    "MXFP4": (MXFP4, _mxfp4),
}


def repack(rows: Bytes, kind: str, device: str) -> nn.QuantizedMatrix:
    """From the bytes of each row of a matrix."""
    form, take_apart = LAYOUTS[kind]
    parts = take_apart(rows.reshape(-1, GGML_QUANT_SIZES[GGMLQuantizationType[kind]][1]))
    tensors = {
        name: engine.tensor(part.reshape(len(rows), -1), device=device)
        for name, part in parts.items()
    }
    if form is MXFP4:
        return pack_mxfp4(tensors["codes"], tensors["scales"])
    return nn.QuantizedMatrix.from_codes(form, **tensors)
