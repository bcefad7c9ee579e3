"""Products of 8-bit operands, whose results are wider. They have PyTorch's private names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from engine.base.dtypes import DType, bfloat16, float32, int8, int32
from engine.base.errors import ShapeError
from engine.frontend.ops.operands import require_floating, unwrap, wrap
from engine.frontend.recorded import recorded
from engine.graph.contraction import contract
from engine.graph.movement import expand, reshape
from engine.graph.node import Node

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


def _product(name: str, a: Node, b: Node, dtype: DType, fast: bool = False) -> Node:
    if a.ndim < 2 or b.ndim != 2 or a.shape[-1] != b.shape[0]:
        raise ShapeError(
            f"{name} takes matrices [rows, depth] and [depth, columns], "
            f"but got shapes {list(a.shape)} and {list(b.shape)}"
        )
    rows = {f"row{n}": size for n, size in enumerate(a.shape[:-1])}
    sizes = {**rows, "column": b.shape[1]}
    return contract(a, [*rows, "inner"], b, ["inner", "column"], sizes, fast, dtype)


def _int_mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The exact int32 product of two int8 matrices."""
    a, b = unwrap(input), unwrap(mat2)
    if not a.dtype is b.dtype is int8:
        raise ShapeError(f"_int_mm takes int8, but got {a.dtype} and {b.dtype}; cast them")
    return wrap(_product("_int_mm", a, b, int32))


def _spread(name: str, tensor: Tensor, shape: tuple[int, ...], like: Node) -> Node:
    """One number for all of `like`, or else numbers of `shape`."""
    x = unwrap(tensor)
    if x.numel != 1 and x.shape != shape:
        raise ShapeError(f"{name} has the shape {list(x.shape)}; give {list(shape)}, or one number")
    return expand(reshape(x, ()) if x.numel == 1 else x, like.shape).cast(float32)


@recorded
def _scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: DType | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """(input × scale_a) @ (mat2 × scale_b) + bias, for matrices of 8-bit floats.

    A scale is one number, or one for each row of `input` or column of `mat2`. An 8-bit result is
    divided by `scale_result`. With `use_fast_accum`, tensor cores keep 14 bits of each sum.
    The rows may have several dimensions, as a reshape would keep its neighbours from fusing.
    """
    a, b = unwrap(input), unwrap(mat2)
    if not (a.dtype.is_float8 and b.dtype.is_float8):
        raise ShapeError(
            f"_scaled_mm takes float8_e4m3fn or float8_e5m2, but got {a.dtype} and {b.dtype}; "
            "divide each by its scale and cast it"
        )
    require_floating("_scaled_mm's result", dtype := out_dtype or a.dtype)
    # bfloat16 has the range for unscaled sums, and halves what goes through shared memory.
    y = _product("_scaled_mm", a, b, dtype if dtype is bfloat16 else float32, use_fast_accum)
    (*rows, columns), y = y.shape, y.cast(float32)
    y *= _spread("scale_a", scale_a, (*rows, 1), y)
    y *= _spread("scale_b", scale_b, (1, columns), y)
    if bias is not None:
        y += _spread("bias", bias, (columns,), y)
    if scale_result is not None and dtype.is_float8:
        y /= _spread("scale_result", scale_result, (), y)
    return wrap(y.cast(dtype))
