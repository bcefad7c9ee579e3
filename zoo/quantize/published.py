"""Reads the matrices of checkpoints that were published in FP8, AWQ, GPTQ or compressed-tensors.

Each is several tensors in the files. Their codes are repacked with no change of value.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import engine
from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.files.tensor_file import Stored
from zoo.quantize import float8
from zoo.quantize.layers import Matrix, Reordered

Parts = Mapping[str, Stored]  # of one layer, by the last part of their names
Settings = Mapping[str, Any]  # config.json's quantization_config

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of 8 neighbouring outputs lies in its word
_GROUP = 128  # the largest of a `BlockFormat`
# Fixed scales of the activations and the cache. Ours are found as the model runs.
_UNUSED = (
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
)
_FLOATS = ("F16", "BF16", "F32")
# With the values that are read, beside null.
_METHODS: dict[str, dict[str, tuple[Any, ...]]] = {
    "fp8": {"fmt": ("e4m3",)},
    "fbgemm_fp8": {},
    "awq": {"bits": (4,), "version": ("gemm", "GEMM"), "format": ("gemm", "GEMM")},
    "gptq": {
        "bits": (4, 8),
        **dict.fromkeys(("format", "checkpoint_format"), ("gptq", "gptq_v2")),
        "is_marlin_format": (False,),
        "pack_dtype": ("int32",),
    },
    "compressed-tensors": {
        "format": ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
        "transform_config": ({},),
        "sparsity_config": ({},),
    },
}


def refuse_unknown(settings: Any, path: Path) -> None:
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in _METHODS:
        raise ZooError(
            f"{path} describes quantized weights of {method!r}, and only {', '.join(_METHODS)} are "
            "read. Choose one of those, or the model's 16-bit original."
        )
    for key, known in _METHODS[method].items():
        if (value := settings.get(key)) is not None and value not in known:
            raise ZooError(
                f"{path} describes {method} weights whose {key} is {value!r:.60}, and only "
                f"{' or '.join(map(repr, known))} is read. Choose the model's 16-bit original."
            )


@dataclass(frozen=True)
class StoredMatrix:
    """Stands among a folder's tensors for a layer's weight [outputs, inputs]."""

    path: Path
    key: str
    shape: tuple[int, ...]
    read: Callable[[str], Matrix] = field(repr=False)  # to a device
    dtype: str = "F16"


Entry = Stored | StoredMatrix


def join_matrices(
    stored: Mapping[str, Stored], transposed: tuple[str, ...], settings: Settings | None
) -> dict[str, Entry]:
    """The same tensors, with one in place of those of each quantized layer.

    Its shape is turned if its name has one of the `transposed` endings, but never its weights.
    """
    if not settings or settings.get("quant_method") not in _METHODS:
        return dict(stored)
    layers: dict[str, dict[str, Stored]] = {}
    for name, entry in stored.items():
        if (split := name.rpartition("."))[2] not in _UNUSED:
            layers.setdefault(split[0], {})[split[2]] = entry
    joined: dict[str, Entry] = {}
    for name, parts in layers.items():
        layer = _Layer(name, parts, settings)
        if reader := _reader_for(parts, settings):
            (shape, read), key = reader(layer), f"{name}.weight"
            if shape[1] % 32:
                raise layer.error(f"its rows have {shape[1]} weights, which is no multiple of 32")
            shape = shape[::-1] if key.endswith(transposed) else shape
            joined[key] = StoredMatrix(layer.path, key, shape, read)
        rest = parts.keys() - layer.used
        joined |= {f"{name}.{part}" if name else part: parts[part] for part in sorted(rest)}
    return joined


@dataclass
class _Layer:
    name: str
    parts: Parts
    settings: Settings
    used: set[str] = field(default_factory=set)

    @property
    def path(self) -> Path:
        return next(iter(self.parts.values())).path

    def error(self, problem: str) -> ZooError:
        return ZooError(
            f"{self.name} in {self.path} is not in a form of {self.settings['quant_method']} that "
            f"is read: {problem}. Download it again, or choose the model's 16-bit original."
        )

    def take(self, part: str, dtypes: tuple[str, ...], *shape: int | None) -> Stored:
        """None in the shape is any size but 0, and no shape is any at all."""
        if (entry := self.parts.get(part)) is None:
            raise self.error(f"it has no {part}")
        fits = not shape or len(shape) == len(entry.shape)
        fits &= all(wanted in (None, n) for wanted, n in zip(shape, entry.shape, strict=False))
        if entry.dtype not in dtypes or not fits or 0 in entry.shape:
            raise self.error(f"its {part} is {entry.dtype} of the shape {list(entry.shape)}")
        self.used.add(part)
        return entry

    def maybe(self, part: str, dtypes: tuple[str, ...], *shape: int | None) -> Stored | None:
        return self.take(part, dtypes, *shape) if part in self.parts else None

    def group(self, inputs: int, groups: int) -> int:
        if inputs % groups or inputs // groups % 16:
            raise self.error(f"{groups} groups do not cut {inputs} inputs into multiples of 16")
        return inputs // groups


Reading = tuple[tuple[int, int], Callable[[str], Matrix]]


def _reader_for(parts: Parts, settings: Settings) -> Callable[[_Layer], Reading] | None:
    if "qweight" in parts:
        return _awq if settings["quant_method"] == "awq" else _gptq
    if "weight_packed" in parts:
        return _packed
    return (
        {"F8_E4M3": _float8, "I8": _int8}.get(parts["weight"].dtype) if "weight" in parts else None
    )


def _float8(layer: _Layer) -> Reading:
    """With a scale for the matrix, for each row, or for each block. Despite its name,
    weight_scale_inv multiplies."""
    outputs, inputs = (weight := layer.take("weight", ("F8_E4M3",), None, None)).shape
    name = "weight_scale_inv" if "weight_scale_inv" in layer.parts else "weight_scale"
    down, across = (*(scale := layer.take(name, _FLOATS)).shape, 1, 1)[:2]
    match layer.settings.get("weight_block_size"):
        case [int(height), int(width)] if height > 0 < width:
            pass
        case _:
            height, width = max(outputs // down, 1), max(inputs // across, 1)
    if (
        (down, across) != (-(-outputs // height), -(-inputs // width))
        or width % 16
        or scale.shape[2:]
    ):
        raise layer.error(f"its {name} has the shape {list(scale.shape)}")

    def read(device: str) -> Matrix:
        values, scales = weight.read(device), scale.read(device).reshape(down, across)
        scales = scales.repeat_interleave(height, 0)[:outputs]
        if across == 1:
            return float8.Float8Matrix(values, scales)
        return float8.in_blocks(values, scales, width)

    return (outputs, inputs), read


def _int8(layer: _Layer) -> Reading:
    outputs, inputs = (weight := layer.take("weight", ("I8",), None, None)).shape
    scale = layer.take("weight_scale", _FLOATS)
    if math.prod(scale.shape) > 1:
        layer.group(inputs, layer.take("weight_scale", _FLOATS, outputs, None).shape[1])
    zero = layer.maybe("weight_zero_point", ("I8",), *scale.shape)

    def read(device: str) -> Matrix:
        def by_rows(x: Tensor) -> Tensor:
            return x.reshape(1, 1).expand(outputs, 1) if x.numel() == 1 else x

        zeros = by_rows(zero.read(device).int() + 128) if zero else None
        return _integers(8, weight.read(device).int() + 128, by_rows(scale.read(device)), zeros)

    return (outputs, inputs), read


def _packed(layer: _Layer) -> Reading:
    """compressed-tensors' words hold neighbouring inputs, and its zeros neighbouring outputs."""
    outputs, words = (packed := layer.take("weight_packed", ("I32",), None, None)).shape
    inputs = int(layer.take("weight_shape", ("I32", "I64"), 2).read("cpu")[1])
    if inputs not in (4 * words, 8 * words):
        raise layer.error("its codes have neither 4 nor 8 bits")
    bits, scale = 32 * words // inputs, layer.take("weight_scale", _FLOATS, outputs, None)
    layer.group(inputs, groups := scale.shape[1])
    zero = layer.maybe("weight_zero_point", ("I32",), -(-outputs * bits // 32), groups)
    index = layer.maybe("weight_g_idx", ("I32", "I64"), inputs)

    def read(device: str) -> Matrix:
        zeros = _fields(zero.read(device).T, bits).T[:outputs] if zero else None
        order = _order(layer, index.read(device), groups) if index else None
        return _integers(bits, _fields(packed.read(device), bits), scale.read(device), zeros, order)

    return (outputs, inputs), read


def _awq(layer: _Layer) -> Reading:
    """Its words hold neighbouring outputs, out of order."""
    inputs, words = (packed := layer.take("qweight", ("I32",), None, None)).shape
    scale = layer.take("scales", _FLOATS, None, 8 * words)
    zero = layer.take("qzeros", ("I32",), scale.shape[0], words)
    layer.group(inputs, scale.shape[0])

    def read(device: str) -> Matrix:
        codes, zeros = (_fields(each.read(device), 4, _AWQ_ORDER).T for each in (packed, zero))
        return _integers(4, codes, scale.read(device).T, zeros)

    return (8 * words, inputs), read


def _gptq(layer: _Layer) -> Reading:
    """Its words hold neighbouring inputs. The first version stores each zero less one."""
    words, outputs = (packed := layer.take("qweight", ("I32",), None, None)).shape
    scale = layer.take("scales", _FLOATS, None, outputs)
    zero = layer.take("qzeros", ("I32",), groups := scale.shape[0], None)
    if (bits := 32 * zero.shape[1] / outputs) not in (4, 8):
        raise layer.error("its codes have neither 4 nor 8 bits")
    inputs = words * 32 // (bits := int(bits))
    layer.group(inputs, groups)
    index = layer.maybe("g_idx", ("I32", "I64"), inputs)
    is_first = "gptq_v2" not in map(layer.settings.get, ("format", "checkpoint_format"))

    def read(device: str) -> Matrix:
        zeros = _fields(zero.read(device), bits).T + int(is_first) & 2**bits - 1
        order = _order(layer, index.read(device), groups) if index else None
        codes = _fields(packed.read(device).T, bits)
        return _integers(bits, codes, scale.read(device).T, zeros, order)

    return (outputs, inputs), read


def _fields(words: Tensor, bits: int, order: tuple[int, ...] = ()) -> Tensor:
    """Each row's, from the lowest bits of its first word on."""
    shifts = words.new_tensor([bits * n for n in order or range(32 // bits)])
    return (words[..., None] >> shifts & 2**bits - 1).flatten(1)


def _order(layer: _Layer, index: Tensor, groups: int) -> Tensor | None:
    """The inputs group by group, unless they are so already. `index` has each one's group."""
    even = engine.arange(len(index), device=index.device) // (len(index) // groups)
    if (index == even).all():
        return None
    if not (index[order := index.argsort(stable=True)] == even).all():
        raise layer.error("its groups differ in size")
    return order


def _integers(
    bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None = None
) -> nn.QuantizedMatrix:
    """A weight is its group's scale times its code less the group's zero, by default the middle."""
    shared, middle = codes.shape[1] // scales.shape[1], 2 ** (bits - 1)
    parts = [scales.float()]
    if zeros is not None and (zeros != middle).any():
        parts.append(parts[0] * (middle - zeros))
    form = nn.BlockFormat(bits, math.gcd(shared, _GROUP), middle, offsets=len(parts) > 1)
    parts = [part.repeat_interleave(shared // form.group, 1).half() for part in parts]
    if order is None:
        return nn.QuantizedMatrix.from_codes(form, codes.to(engine.uint8), *parts)
    matrix = Reordered.from_codes(form, codes[:, order].to(engine.uint8), *parts)
    matrix.register_buffer("order", order.realize())
    return matrix
