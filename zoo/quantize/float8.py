"""Matrices of 8-bit floats. Where tensor cores multiply those, the inputs are rounded to them too.

Elsewhere, and with more scales than one a row, the same numbers are a `nn.QuantizedMatrix`.
"""

import math

import engine
from engine import Tensor, nn

FLOAT8 = engine.float8_e4m3fn
LARGEST = 448.0
_GAIN = 256  # as a code, an 8-bit float stands for so many times less
_GROUP = 128


class Float8Matrix(nn.Module):
    """A frozen matrix with a scale for each row. Calling it is `F.linear`, with no gradients."""

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.shape = values.shape[0], values.shape[1]
        # As integers, so that casting the model leaves them as they are.
        self.register_buffer("words", values.contiguous().view(engine.uint8))
        self.register_buffer("scales", scales.float().reshape(1, -1).view(engine.int32).realize())

    def dequantize(self, dtype: engine.dtype = engine.float32) -> Tensor:
        return (self.words.view(FLOAT8).float() * self.scales.view(engine.float32).T).to(dtype)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.requires_grad:
            return nn.functional.linear(x, self.dequantize(x.dtype), bias)
        values, scales = rounded(x if x.ndim > 1 else x[None])
        weights, own = self.words.view(FLOAT8).T, self.scales.view(engine.float32)
        y = engine._scaled_mm(values, weights, scales, own, bias, None, x.dtype, True)
        return y.reshape(*x.shape[:-1], self.shape[0])


def has_units(device: str) -> bool:
    """Whether the device multiplies 8-bit floats as they are."""
    return "," not in device and "float8_e4m3fn" in engine.device_info(device).get(
        "matrix units", ""
    )


def rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """8-bit floats, and each row's scale [..., 1]."""
    scales = rows.float().abs().amax(-1, keepdim=True).clamp(min=1e-20) / LARGEST
    return (rows.float() * (1 / scales)).to(FLOAT8), scales


def format_for(shared: int) -> nn.BlockFormat:
    """Where so many neighbours in a row share a scale."""
    return nn.BlockFormat(8, math.gcd(shared, _GROUP), floats=True)


def in_blocks(values: Tensor, scales: Tensor, shared: int) -> nn.QuantizedMatrix:
    """`scales` has a column for each `shared` columns of the values."""
    form = format_for(math.gcd(shared, values.shape[1]))
    each = scales.repeat_interleave(shared // form.group, 1)[:, : values.shape[1] // form.group]
    return nn.QuantizedMatrix.from_codes(
        form, values.view(engine.uint8), (each.float() * _GAIN).half()
    )


def as_blocks(matrix: Float8Matrix) -> nn.QuantizedMatrix:
    scales = matrix.scales.view(engine.float32).T
    return in_blocks(matrix.words.view(FLOAT8), scales, matrix.shape[1])
