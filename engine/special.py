"""Special functions, as in `torch.special`."""

from __future__ import annotations

import math

from engine.base.dtypes import widened
from engine.frontend.ops.arithmetic import xlogy
from engine.frontend.ops.creation import arange
from engine.frontend.ops.gamma import digamma, in_float64, polygamma, polynomial
from engine.frontend.ops.gamma import lgamma as gammaln
from engine.frontend.ops.gamma import mvlgamma as multigammaln
from engine.frontend.ops.numbers import promoted, sinc
from engine.frontend.ops.operands import Operand, floating, result_type
from engine.frontend.ops.pointwise import erf, erfc, erfinv, exp2, expm1, log1p, logit, round
from engine.frontend.ops.pointwise import sigmoid as expit
from engine.frontend.ops.reductions import log_softmax, logsumexp, softmax
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor

__all__ = [
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "exp2",
    "expit",
    "expm1",
    "gammaln",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "log1p",
    "log_ndtr",
    "log_softmax",
    "logit",
    "logsumexp",
    "multigammaln",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
    "round",
    "sinc",
    "softmax",
    "xlog1py",
    "xlogy",
]

psi = digamma
_ROOT_2, _ROOT_PI = math.sqrt(2), math.sqrt(math.pi)
_FAR = 25  # from here on, the asymptotic series of erfcx and of Bessel's functions are exact
_BESSEL_TERMS = 48


@recorded
def xlog1py(input: Operand, other: Operand) -> Tensor:
    x, y = promoted(widened(dtype := floating(result_type(input, other))), input, other)
    return (x * y.masked_fill((x == 0) & ((y <= -1) | y.isinf()), 0).log1p()).to(dtype)


@recorded
def entr(input: Tensor) -> Tensor:
    def value(x: Tensor) -> Tensor:
        return (-xlogy(x, x)).masked_fill(x < 0, -math.inf)

    return in_float64("entr", input, value, lambda x: -1 - x.log())


def ndtr(input: Tensor) -> Tensor:
    return (erfc(input.to(widened(dtype := floating(input.dtype))) / -_ROOT_2) / 2).to(dtype)


def _erfcx(x: Tensor) -> Tensor:
    terms = [math.prod(0.5 - n for n in range(1, k + 1)) for k in range(8)]
    return (polynomial(1 / (x * x), terms) / (x * _ROOT_PI)).where(
        x > _FAR, (x * x).exp() * erfc(x)
    )


@recorded
def erfcx(input: Tensor) -> Tensor:
    return in_float64("erfcx", input, _erfcx, lambda x: 2 * x * erfcx(x) - 2 / _ROOT_PI)


def _log_ndtr(x: Tensor) -> Tensor:
    return ((_erfcx(x / -_ROOT_2) / 2).log() - x * x / 2).where(x < -1, (-ndtr(-x)).log1p())


@recorded
def log_ndtr(input: Tensor) -> Tensor:
    return in_float64(
        "log_ndtr", input, _log_ndtr, lambda x: _ROOT_2 / _ROOT_PI / erfcx(x / -_ROOT_2)
    )


def _ndtri(p: Tensor) -> Tensor:
    """Newton's steps on the logarithm keep the digits of the far tails."""
    target = p.minimum(1 - p).log()
    x = -(-2 * target).sqrt()
    for _ in range(6):
        scaled = _erfcx(x / -_ROOT_2) / 2
        x = x - (scaled.log() - x * x / 2 - target) * scaled * (_ROOT_2 * _ROOT_PI)
    x = x.masked_fill(target == -math.inf, -math.inf)
    return (erfinv(2 * p - 1) * _ROOT_2).where((p - 0.5).abs() < 0.4, x.where(p < 0.5, -x))


@recorded
def ndtri(input: Tensor) -> Tensor:
    return in_float64(
        "ndtri", input, _ndtri, lambda p: (ndtri(p) ** 2 / 2).exp() * _ROOT_2 * _ROOT_PI
    )


def _scaled_bessel(order: int, x: Tensor) -> Tensor:
    """The modified function of the first kind, times exp(-|x|)."""
    size, k = x.abs(), arange(1, _BESSEL_TERMS, dtype=x.dtype, device=x.device)
    near = 1 + ((size * size / 4).unsqueeze(-1) / (k * (k + order))).cumprod(-1).sum(-1)
    near = near * (size / 2) ** order * (-size).exp()
    ratios = [((2 * n - 1) ** 2 - 4 * order**2) / (8 * n) for n in range(1, 16)]
    far = polynomial(1 / size, [math.prod(ratios[:n]) for n in range(16)])
    value = near.where(size < _FAR, far / (2 * math.pi * size).sqrt())
    return value.copysign(x) if order else value


def _over(y: Tensor, x: Tensor) -> Tensor:
    """The first-order function over x, which is a half at 0."""
    return (y / x.where(x != 0, 1)).where(x != 0, 0.5)


@recorded
def i0e(input: Tensor) -> Tensor:
    return in_float64(
        "i0e", input, lambda x: _scaled_bessel(0, x), lambda x: i1e(x) - x.sign() * i0e(x)
    )


@recorded
def i1e(input: Tensor) -> Tensor:
    def slope(x: Tensor) -> Tensor:
        return i0e(x) - i1e(x) * x.sign() - _over(i1e(x), x)

    return in_float64("i1e", input, lambda x: _scaled_bessel(1, x), slope)


@recorded
def i0(input: Tensor) -> Tensor:
    return in_float64("i0", input, lambda x: i0e(x) * x.abs().exp(), i1)


@recorded
def i1(input: Tensor) -> Tensor:
    return in_float64(
        "i1", input, lambda x: i1e(x) * x.abs().exp(), lambda x: i0(x) - _over(i1(x), x)
    )
