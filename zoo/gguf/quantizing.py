"""Rounds a model's matrices to llama.cpp's blocks, in the mixtures that `llama-quantize` makes."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType
from numpy.typing import NDArray

import engine
from zoo.gguf.blocks import LAYOUTS, Bytes, Parts
from zoo.quantize.rounding import Search, by_size, by_square, round_parts

# The file's type, and that of most of its matrices.
MIXTURES = {
    "q8_0": (LlamaFileType.MOSTLY_Q8_0, "Q8_0"),
    "q4_0": (LlamaFileType.MOSTLY_Q4_0, "Q4_0"),
    "q4_k_m": (LlamaFileType.MOSTLY_Q4_K_M, "Q4_K"),
}

_SPAN, _GROUP = 256, 32
_WITHOUT_SPAN = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_VALUES = re.compile(r"attn_(v|qkv)\.weight$")


def choose_types(mixture: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """For those of a file's matrices that are quantized, by their names there."""
    head = "output.weight" if "output.weight" in shapes else "token_embd.weight"
    blocks = {name: int(found[1]) for name in shapes if (found := re.match(r"blk\.(\d+)\.", name))}
    values, layers = (
        sorted(filter(_VALUES.search, blocks), key=blocks.__getitem__),
        len({*blocks.values()}),
    )
    has_8_experts = any(len(shape) == 3 and shape[0] == 8 for shape in shapes.values())

    def wanted(name: str) -> str:
        if name == head and mixture != "q8_0":
            return "Q6_K"
        if has_8_experts and (name in values or name.endswith("attn_k.weight")):
            return "Q8_0"
        if mixture != "q4_k_m":
            return MIXTURES[mixture][1]
        if name in values and _gets_more_bits(values.index(name), len(values)):
            return "Q6_K"
        if ".ffn_down" in name and _gets_more_bits(blocks[name], layers):
            return "Q6_K"
        return "Q5_K" if has_8_experts and name.endswith("attn_output.weight") else "Q4_K"

    fitting = {name: wanted(name) for name, shape in shapes.items() if shape[-1] % _GROUP == 0}
    return {
        name: _WITHOUT_SPAN.get(kind, kind) if shapes[name][-1] % _SPAN else kind
        for name, kind in fitting.items()
    }


def _gets_more_bits(number: int, count: int) -> bool:
    """The first and the last eighth of the blocks, and every third one between."""
    return number < count // 8 or number >= 7 * count // 8 or (number - count // 8) % 3 == 2


def to_blocks(weight: NDArray[np.float32], kind: str) -> Bytes:
    """The bytes of each row."""
    if kind not in _WITH_SPAN:
        found: Bytes = gguf.quantize(weight, GGMLQuantizationType[kind])
        return found
    search, join = _WITH_SPAN[kind]
    rows = engine.tensor(weight.reshape(-1, weight.shape[-1]), device="cpu")
    parts = round_parts(rows, LAYOUTS[kind][0], search)
    blocks = {name: x.numpy().reshape(weight.size // _SPAN, -1) for name, x in parts.items()}
    return np.hstack([x.view(np.uint8) for x in join(blocks)]).reshape(*weight.shape[:-1], -1)


def _packed(values: NDArray[Any], bits: int, run: int) -> Bytes:
    """The lowest bits of each, as `blocks._fields` reads them."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = (values & 2**bits - 1).reshape(len(values), -1, len(shifts), run) << shifts
    joined: Bytes = np.bitwise_or.reduce(fields, axis=2)
    return joined.reshape(len(values), -1)


def _q4_k(parts: Parts) -> list[NDArray[Any]]:
    """Scales and offsets have 6 bits. The last four's top two lie beside the first four."""
    scales, offsets = (parts[name].view(np.uint8) for name in ("scales", "offsets"))
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, offsets)]
    lasts = scales[:, 4:] & 15 | offsets[:, 4:] << 4
    factors = parts["scale_factors"], -parts["offset_factors"]
    return [*factors, *firsts, lasts, _packed(parts["codes"], 4, 32)]


def _q5_k(parts: Parts) -> list[NDArray[Any]]:
    *settings, low = _q4_k(parts)
    return [*settings, _packed(parts["codes"] >> 4, 1, 32), low]


def _q6_k(parts: Parts) -> list[NDArray[Any]]:
    codes = _packed(parts["codes"], 4, 64), _packed(parts["codes"] >> 4, 2, 32)
    return [*codes, parts["scales"], parts["scale_factors"]]


def _tenths(first: int, last: int) -> tuple[float, ...]:
    return tuple(each / 10 for each in range(first, last + 1))


# The searches try what llama.cpp tries without an importance matrix, so the weights come out alike.
_WITH_SPAN: dict[str, tuple[Search, Callable[[Parts], list[NDArray[Any]]]]] = {
    "Q4_K": (Search(_tenths(-10, 10), by_size, largest=63), _q4_k),
    "Q5_K": (Search(_tenths(-5, 10), by_size, largest=63), _q5_k),
    "Q6_K": (Search((0, *_tenths(-9, -1), *_tenths(1, 9)), by_square), _q6_k),
}
