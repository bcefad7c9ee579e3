"""Products on any GPU, with no matrix unit: GEMM and implicit-GEMM convolution in portable IR."""

from engine.kernels.portable.gemm import TiledProduct
from engine.kernels.portable.operands import arrange
from engine.kernels.portable.tiles import candidates, cycles
from engine.kernels.template import Product, Template
from engine.target import Target

_LEAST_SIDE = 4  # of rows, columns and depth
_LEAST_AREA = 256  # rows × columns
_LEAST_FLOPS = 1 << 16


def ranked(product: Product, target: Target) -> list[Template]:
    """Empty for integers, and products so small or thin that a tile would be mostly padding."""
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
