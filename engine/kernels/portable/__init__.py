"""Products on any GPU, with no matrix unit: GEMM and implicit-GEMM convolution in portable IR."""

from engine.ir.target import Target
from engine.kernels.gemm.gemv import Gemv, QuantizedGemv
from engine.kernels.gemm.template import Product, Template
from engine.kernels.portable.gemm import TiledProduct
from engine.kernels.portable.operands import arrange
from engine.kernels.portable.tiles import candidates, cycles

_FEW_ROWS = 8
_LEAST_SIDE = 4  # of rows, columns and depth
_LEAST_AREA = 256  # rows × columns
_LEAST_FLOPS = 1 << 16


def for_few_rows(product: Product, target: Target, most: int = _FEW_ROWS) -> list[Template]:
    """A linear layer on at most `most` rows is bound by reading its weights."""
    rows = product.size(product.rows)
    if product.packed and rows <= _FEW_ROWS:
        return [QuantizedGemv(product, target)]
    return [Gemv(product, target)] if product.is_linear and rows <= most else []


def ranked(product: Product, target: Target) -> list[Template]:
    """Empty for integers, and products so small or thin that a tile would be mostly padding."""
    if found := for_few_rows(product, target):
        return found
    rows, columns, depth = map(product.size, (product.rows, product.columns, product.depth))
    if (
        not product.dtype.is_floating_point
        or min(rows, columns, depth) < _LEAST_SIDE
        or rows * columns < _LEAST_AREA
        or product.flops < _LEAST_FLOPS
    ):
        return []
    sides = arrange(product)
    schedules = sorted(
        candidates(product, sides, target), key=lambda s: cycles(product, sides, s, target)
    )
    return [TiledProduct(product, sides, schedule) for schedule in schedules]
