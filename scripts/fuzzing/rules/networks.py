"""Rules for products, convolutions, pools, norms and losses."""

import math

from fuzzing.draft import Draft, Value
from fuzzing.native import Invalid
from fuzzing.program import Kind


def _tamed(d: Draft, y: Value, depth: int) -> None:
    """Sums are scaled back to about 1, which also gives a template an epilogue."""
    if y.is_float and depth > 16 and d.chance(0.6):
        d.add(f"{y} * {2.0 ** -round(math.log2(depth) / 2)}", Kind.ROUNDED)


def _with_rank(d: Draft, x: Value, least: int, most: int) -> Value:
    if least <= x.ndim <= most:
        return x
    return d.operand(d.shape(d.between(least, most)), x.dtype)


def matmul(d: Draft, x: Value) -> None:
    x = _with_rank(d, d.floating(x) if x.dtype == "bool" else x, 1, 5)
    on_left = d.chance(0.7) or x.ndim == 1
    depth = x.shape[-1 if on_left else -2]
    others = x.tensor.numel() // max(depth, 1)
    side = d.size(4 * d.budget / max(others, depth, 1))
    batch = [d.pick(n, n, 1) for n in x.shape[:-2]] if d.chance(0.4) else []
    if not on_left:
        text = f"{d.operand([*batch, side, depth], x.dtype)} @ {x}"
    elif d.chance(0.3):
        text = f"F.linear({x}, {d.operand([side, depth], x.dtype)}, {d.operand([side], x.dtype)})"
    else:
        text = f"{x} @ {d.operand([depth] if d.chance(0.1) else [*batch, depth, side], x.dtype)}"
    _tamed(d, d.add(text, Kind.SUMMED), depth)


def einsum(d: Draft, x: Value) -> None:
    x = d.floating(x) if x.dtype == "bool" else x
    left = "abcdef"[: x.ndim]
    sizes = dict(zip(left, x.shape, strict=True)) | {"m": d.size(48), "n": d.size(9)}
    right = [label for label in sizes if d.chance(0.6)]
    d.rng.shuffle(right)
    every = sorted({*left, *right})
    result = [n for n in every if d.chance(0.3 if n in left and n in right else 0.9)]
    d.rng.shuffle(result)
    y = d.operand([sizes[label] for label in right], x.dtype)
    text = f"lib.einsum('{left},{''.join(right)}->{''.join(result)}', {x}, {y})"
    if "int" in x.dtype:  # PyTorch widens them for some equations and sizes, and the engine never
        text += f".to(lib.{x.dtype})"
    _tamed(d, d.add(text, Kind.SUMMED), math.prod(sizes[n] for n in every if n not in result))


def _image(d: Draft, x: Value) -> Value:
    x = d.floating(x)
    if 3 <= x.ndim <= 5 and d.chance(0.7):
        return x
    shape = [d.pick(1, 2, 3, 8), d.size(min(72, d.budget / 16))]
    rank = d.pick(1, 2, 2, 2, 3)
    side = (d.budget / max(math.prod(shape), 1)) ** (1 / rank)
    return d.operand(
        shape + [d.between(2, max(min(int(side), 34), 4)) for _ in range(rank)], x.dtype
    )


def convolution(d: Draft, x: Value) -> None:
    x = _image(d, x)
    rank, channels = x.ndim - 2, x.shape[1]
    if not channels:
        raise Invalid("PyTorch drops the output's channels too")

    def each(*options: int) -> list[int]:
        return (
            [d.pick(*options)] * rank if d.chance(0.5) else [d.pick(*options) for _ in range(rank)]
        )

    groups = d.pick(1, 1, d.pick(1, *(n for n in range(1, channels + 1) if channels % n == 0)))
    width = max(d.size(min(130, 4 * d.budget * channels / max(x.tensor.numel(), 1)) / groups), 1)
    taps, stride = each(1, 2, 3, 3, 3, 4, 5), each(1, 1, 1, 2, 2, 3)
    options = f"stride={stride}, padding={each(0, 1, 1, 2, 3)}, dilation={each(1, 1, 1, 2, 3)}"
    name, shape = f"conv{rank}d", [groups * width, channels // groups, *taps]
    if d.chance(0.3) and not d.special:
        name, shape = f"conv_transpose{rank}d", [channels, width, *taps]
        options += f", output_padding={[d.between(0, n - 1) for n in stride]}"
    # NaN or infinity times the padding is undefined. A transposed one may pad either operand.
    weight = d.new(shape, x.dtype, "uniform") if d.special else d.operand(shape, x.dtype)
    bias = d.operand([groups * width], x.dtype) if d.chance(0.4) else None
    y = d.add(f"F.{name}({x}, {weight}, {bias}, {options}, groups={groups})", Kind.SUMMED)
    _tamed(d, y, channels // groups * math.prod(taps))


def pool(d: Draft, x: Value) -> None:
    x = _image(d, x)
    rank, name = x.ndim - 2, d.pick("max", "max", "avg")
    kind = Kind.EXACT if name == "max" else Kind.SUMMED
    if d.chance(0.2):
        d.add(f"F.adaptive_{name}_pool{rank}d({x}, {[d.between(1, 5) for _ in range(rank)]})", kind)
        return
    taps = [d.between(1, 4) for _ in range(rank)]
    stride = taps if d.chance(0.5) else [d.between(1, 3) for _ in taps]
    padding = [d.pick(0, d.between(0, n // 2)) for n in taps]
    last = f"dilation={d.pick(1, 1, 2)}" if name == "max" else f"count_include_pad={d.chance(0.5)}"
    options = f"{taps}, {stride}, {padding}, ceil_mode={d.chance(0.3)}, {last}"
    d.add(f"F.{name}_pool{rank}d({x}, {options})", kind)


def norm(d: Draft, x: Value) -> None:
    x = d.floating(_with_rank(d, x, 2, 5))
    name = d.pick("layer", "rms", "batch", "batch", "group")
    shape = list(x.shape[-d.pick(1, 1, 2) :] if name in ("layer", "rms") else x.shape[1:2])
    affine = [d.operand(shape, x.dtype) for _ in range(d.pick(0, 1 if name == "rms" else 2))]
    if name == "batch":
        first, last, together = "None, None", "training=True", x.shape[0] * math.prod(x.shape[2:])
    elif name == "group":
        first, last = d.pick(*(n for n in range(1, 9) if shape[0] % n == 0)), "eps=1e-5"
        together = math.prod(x.shape[1:]) // first
    else:
        first, last, together = shape, "eps=1e-3", math.prod(shape)
    if name in ("batch", "group") and affine and not affine[0].tensor.isfinite().all():
        raise Invalid("PyTorch folds the mean into an infinite weight, which gives NaN")
    if x.tensor.requires_grad and together < 3:
        raise Invalid("the gradient is all cancellation, which the reference's noise misses")
    d.add(f"F.{name}_norm({', '.join(map(str, [x, first, *affine, last]))})", Kind.SUMMED)


def cross_entropy(d: Draft, x: Value) -> None:
    x = d.floating(_with_rank(d, x, 2, 4))
    labels = d.indices([x.shape[0], *x.shape[2:]], x.shape[1])
    options = f"reduction={d.pick('mean', 'none')!r}, label_smoothing={d.pick(0.0, 0.25)}"
    d.add(f"F.cross_entropy({x}, {labels}, ignore_index=1, {options})", Kind.SUMMED)


def attention(d: Draft, x: Value) -> None:
    x = d.floating(_with_rank(d, x, 3, 4))
    *batch, length, width = x.shape
    if d.special or not x.tensor.numel():
        raise Invalid("PyTorch's own kernels disagree there")
    keys = max(d.size(d.budget / math.prod([*batch, max(length, width)])), 1)
    key, value = (d.operand([*batch, keys, width], x.dtype) for _ in range(2))
    if keys < 3 and (x.tensor.requires_grad or key.tensor.requires_grad):
        raise Invalid("the gradient is all cancellation, which the reference's noise misses")
    text = f"F.scaled_dot_product_attention({x}, {key}, {value}, is_causal={d.chance(0.5)})"
    d.add(text, Kind.SUMMED)


def resize(d: Draft, x: Value) -> None:
    x = _image(d, x)
    mode = d.pick("nearest", ("linear", "bilinear", "trilinear")[x.ndim - 3])
    if d.special and mode != "nearest":
        raise Invalid("PyTorch multiplies a NaN by a weight of 0")
    d.add(f"F.interpolate({x}, scale_factor={d.pick(2, 0.5)}, mode={mode!r})", Kind.SUMMED)


RULES = {
    **{matmul: 7, einsum: 3, convolution: 7, pool: 3, norm: 3},
    **{cross_entropy: 0.7, attention: 0.7, resize: 0.5},
}
