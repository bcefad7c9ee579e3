"""Random tensors, made on the device. Each draw's key is a run-time scalar, so it compiles once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from engine.base.dtypes import (
    DType,
    bfloat16,
    float32,
    float64,
    int32,
    int64,
    uint32,
    uint64,
    widened,
)
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.base.requirements import Requirement
from engine.frontend.attributes import FLOAT_FORMATS, DeviceLike, device_name
from engine.frontend.cell import Cell
from engine.frontend.checks import required, within
from engine.frontend.ops import sorting
from engine.frontend.ops.creation import chosen, created, formatted, like, new_shape
from engine.frontend.ops.generator import Generator, default_generator
from engine.frontend.ops.operands import (
    Operand,
    common_frame,
    fitted,
    floating,
    number,
    require_floating,
    result_type,
    unwrap,
    wrap,
)
from engine.frontend.tracing import scalar_node
from engine.graph import primitives
from engine.graph.movement import expand
from engine.graph.node import Node, Shape, apply, where
from engine.graph.threefry import Words, counters, random_words

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

_MIXERS = 0x7FEB352D, 0x846CA68B  # from Chris Wellons's search for hashes of low bias


def _draw(shape: Shape, device: str, generator: Generator | None) -> Words:
    key = scalar_node((generator or default_generator).next_key, int64, device)
    return random_words(key, shape)


def _joined(words: Words) -> Node:
    return words[0].cast(uint64) << 32 | words[1].cast(uint64)


def _fraction(bits: Node, dtype: DType) -> Node:
    """As many of the leading bits as `dtype` holds exactly, as a widened number in [0, 1)."""
    precision = FLOAT_FORMATS[dtype][0] + 1
    whole = (bits >> bits.dtype.bits - precision).bitcast(int64 if dtype is float64 else int32)
    return whole.cast(widened(dtype)) * 2.0**-precision


def uniform_node(shape: Shape, dtype: DType, device: str, generator: Generator | None) -> Node:
    require_floating("a uniform draw", dtype)
    words = _draw(shape, device, generator)
    return _fraction(_joined(words) if dtype is float64 else words[0], dtype).cast(dtype)


def _normal_node(shape: Shape, dtype: DType, device: str, generator: Generator | None) -> Node:
    """Box and Muller's transform, in the widened dtype."""
    require_floating("a normal draw", dtype)
    if dtype is float64:
        first, second = (uniform_node(shape, dtype, device, generator) for _ in range(2))
    else:
        first, second = (_fraction(word, float32) for word in _draw(shape, device, generator))
    radius = apply(Op.SQRT, apply(Op.LOG, 1 - first) * -2)
    return radius * apply(Op.COS, second * math.tau)


def quick_bits(shape: Shape, device: str) -> Node:
    """A uint32 whose leading bits are random, by a hash that costs less than storing a byte does.

    The key picks a progression of the indices, which two rounds of a shift and a product then mix.
    """
    key = scalar_node(default_generator.next_key, int64, device)
    start, step = (expand(word.cast(uint32), shape) for word in (key, key >> 32))
    low, high = counters(shape, device)
    bits = low * (step | 1) + start
    bits = (bits ^ bits >> 16) * _MIXERS[0]
    bits = bits if high.op is Op.CONST else bits + high * step
    return (bits ^ bits >> 15) * _MIXERS[1]


def randomly_rounded(input: Tensor) -> Tensor:
    """As bfloat16, up or down with the odds that keep its mean, so that small changes add up."""
    x = unwrap(input).cast(float32)
    noise = quick_bits(x.shape, x.device) >> 16
    rounded = ((x.bitcast(uint32) + noise) & 0xFFFF0000).bitcast(float32)
    return wrap(where(x.eq(x), rounded, x).cast(bfloat16))


def rand(
    *sizes: Any,
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    shape, dtype = new_shape(sizes, size), chosen(dtype)
    return created(uniform_node(shape, dtype, device_name(device), generator), requires_grad)


def randn(
    *sizes: Any,
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    shape, dtype = new_shape(sizes, size), chosen(dtype)
    values = _normal_node(shape, dtype, device_name(device), generator)
    return created(values.cast(dtype), requires_grad)


def randint(
    low: Any = 0,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Takes (high, size) or (low, high, size)."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, Sequence):
        raise TypeError(f"randint needs a size such as (3,), but got {size!r}")
    low, high, dtype = int(number(low)), int(number(high)), chosen(dtype, int64)
    if not dtype.lowest <= low < high <= dtype.highest + 1:
        raise ShapeError(f"[{low}, {high}) must hold at least one number, and fit in {dtype}")
    bits = _joined(_draw(new_shape([size]), device_name(device), generator))
    offsets = apply(Op.REM, bits, high - low) if high - low < 1 << 64 else bits
    return created((offsets.bitcast(int64) + low).cast(dtype), requires_grad)


def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> Tensor:
    """The order of 64-bit keys. The cipher is a bijection, so no two of them tie."""
    if n - 1 > chosen(dtype, int64).highest:
        raise ShapeError(f"the numbers below {n} do not fit in {dtype}; use a wider dtype")
    keys = _joined(_draw(new_shape([n]), device_name(device), generator))
    return wrap(primitives.argsort(keys.bitcast(int64), 0).cast(chosen(dtype, int64)))


def rand_like(input: Tensor, **options: Any) -> Tensor:
    result = rand(input.shape, **like(input, **options))
    return formatted(result, input, options.get("memory_format"))


def randn_like(input: Tensor, **options: Any) -> Tensor:
    result = randn(input.shape, **like(input, **options))
    return formatted(result, input, options.get("memory_format"))


def randint_like(input: Tensor, low: int = 0, high: int | None = None, **options: Any) -> Tensor:
    return randint(low, high, input.shape, **like(input, **options))


def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    if not isinstance(std, Cell) and not std >= 0:
        raise ShapeError(f"a standard deviation cannot be negative, but got {std}")
    if size is None:
        shape, name = common_frame((mean, std))
    else:
        shape, name = new_shape([size]), device_name(device)
    dtype = chosen(dtype, floating(result_type(mean, std)))
    noise = _normal_node(shape, dtype, name, generator)
    centre, spread = (fitted(x, shape, noise.dtype, name).detach() for x in (mean, std))
    if isinstance(std, Cell):
        noise = required(noise, std._node >= 0, Requirement.DEVIATION)
    return created((noise * spread + centre).cast(dtype), requires_grad)


def bernoulli(
    input: Tensor, p: Operand | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Ones with probability `p`, or else with the probabilities in `input`."""
    chance = input if p is None else p
    if not isinstance(chance, Cell) and not 0 <= chance <= 1:
        raise ShapeError(f"a probability lies from 0 to 1, but got {chance}")
    dtype = float64 if result_type(chance) is float64 else float32
    draws = uniform_node(input._shape, dtype, input._device, generator)
    if isinstance(chance, Cell):
        chance = wrap(within(chance._node.detach().cast(dtype), 0, 1, Requirement.PROBABILITY))
    return wrap((draws < fitted(chance, draws.shape, dtype, draws.device)).cast(input._dtype))


def _exponential_node(model: Node, generator: Generator | None) -> Node:
    """Positive, in the widened dtype."""
    uniform = uniform_node(model.shape, widened(model.dtype), model.device, generator)
    half_step = 2.0 ** -(FLOAT_FORMATS[uniform.dtype][0] + 2)
    return -apply(Op.LOG1P, -apply(Op.MAX, uniform, half_step))


def are_weights(x: Node) -> Node:
    """For each row, whether one can draw from it."""
    least, most = (primitives.reduce(x.detach(), op, [x.ndim - 1]) for op in (Op.MIN, Op.MAX))
    return (least >= 0) & (most > 0) & (most < math.inf)


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    require_floating("multinomial", unwrap(input).dtype)
    if input.ndim not in (1, 2) or not input._shape[-1] or num_samples < 1:
        raise ShapeError(
            "multinomial draws 1 or more samples from a vector or a matrix of weights, "
            f"but got {num_samples} and shape {list(input._shape)}"
        )
    weights, size = input.detach().to(widened(input._dtype)), input._shape[-1]
    if not replacement and num_samples > size:
        raise ShapeError(f"cannot draw {num_samples} of {size} without replacement")
    if replacement and num_samples > 1:
        edges = weights.double().cumsum(-1)
        draws = uniform_node((*input._shape[:-1], num_samples), float64, input._device, generator)
        picks = sorting.searchsorted(edges, wrap(draws) * edges[..., -1:], right=True)
    else:  # a race: each waits an exponential time, at the rate of its weight
        speeds = weights / wrap(_exponential_node(weights._node, generator))
        picks = sorting.topk(speeds, num_samples).indices
    return wrap(required(picks._node, are_weights(weights._node), Requirement.WEIGHTS))


def uniform_(
    input: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    if not a <= b:
        raise ShapeError(f"uniform_ needs a lower bound, then an upper one, but got {a} and {b}")
    draws = uniform_node(input._shape, widened(input._dtype), input._device, generator)
    values = (draws * (b - a) + a).cast(input._dtype)
    input._write(where(values.eq(b), a, values))  # rounding must not reach the open end
    return input


def normal_(
    input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    return input.copy_(normal(mean, std, input._shape, generator=generator, **like(input)))


def bernoulli_(input: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    return input.copy_(bernoulli(input, p, generator=generator))


def exponential_(
    input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    if not lambd > 0:
        raise ShapeError(f"the rate must be positive, but got {lambd}")
    return input.copy_(wrap(_exponential_node(input._value, generator) / lambd))


def random_(
    input: Tensor, low: int = 0, to: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Whole numbers in [low, to), in [0, low), or with no bounds all that the dtype holds."""
    dtype = input._dtype
    if to is None and not low:
        exact = 2 << FLOAT_FORMATS[dtype][0] if dtype.is_floating_point else dtype.highest
        to = int(exact) + 1
    return input.copy_(randint_like(input, low, to, generator=generator))
