"""Layers whose matrix is narrower than the activations: packed, or in 16 bits."""

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.quantize.float8 import Float8Matrix

Packed = nn.QuantizedMatrix | Float8Matrix
Matrix = Tensor | Packed
_NARROW = engine.bfloat16  # In float16, the sum of a model's branches may overflow.


class Reordered(nn.QuantizedMatrix):
    """Its groups are not of neighbouring inputs: column n of its words is the input `order[n]`."""

    order: Tensor

    def forward(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        return super().forward(input[..., self.order], bias)

    def dequantize(self, dtype: engine.dtype = engine.float32) -> Tensor:
        return super().dequantize(dtype)[:, self.order.argsort()]

    def rows(self, indices: Tensor, dtype: engine.dtype = engine.float32) -> Tensor:
        return super().rows(indices, dtype)[..., self.order.argsort()]


class CompactLinear(nn.Module):
    def __init__(self, weight: Matrix, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight = weight
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        return multiply(x, self.weight, self.bias)


class CompactEmbedding(nn.Module):
    def __init__(self, weight: Tensor | nn.QuantizedMatrix, dtype: engine.dtype) -> None:
        super().__init__()
        self.weight = weight
        # A tensor, so that casting the model changes the dtype of the rows too.
        like = engine.zeros(1, dtype=dtype, device=device_of(weight))
        self.register_buffer("like", like, persistent=False)

    def forward(self, indices: Tensor) -> Tensor:
        # Rounded rows gain nothing from float32, and the activations that follow take their dtype.
        kind = indices.device.type
        is_narrow = engine.is_autocast_enabled(kind) and engine.get_autocast_dtype(kind) == _NARROW
        dtype = _NARROW if is_narrow else self.like.dtype
        if isinstance(self.weight, Tensor):
            return F.embedding(indices, self.weight).to(dtype)
        return self.weight.rows(indices, dtype)


def multiply(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    """As `F.linear`, in the dtype of `x`."""
    return F.linear(x, matrix.to(x.dtype), bias) if isinstance(matrix, Tensor) else matrix(x, bias)


def device_of(matrix: Matrix) -> str:
    return str((matrix if isinstance(matrix, Tensor) else matrix.words).device)


def dense(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize()


def replace_layer(model: nn.Module, name: str, layer: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    setattr(model.get_submodule(parent), child, layer)
