"""The CPU's templates for matrix products and direct convolutions."""

from engine.base.dtypes import float32
from engine.ir.target import Target
from engine.kernels.gemm.groups import goes_row_by_row
from engine.kernels.gemm.template import Product, Template
from engine.targets.cpu.kernels.blocking import PANEL_BYTES, choose_blocks, ranked_tiles
from engine.targets.cpu.kernels.gemm import Gemm
from engine.targets.cpu.kernels.gemv import Gemv, QuantizedGemv
from engine.targets.cpu.kernels.grouped import GroupedGemm
from engine.targets.cpu.kernels.integer import IntegerProduct
from engine.targets.cpu.kernels.winograd import winograd

_FEW_ROWS, _FEW_QUANTIZED_ROWS = 32, 12  # up to which the weights are not worth packing
_FEW_GROUPED_ROWS = 2
_TINY = 1024  # operations, below which packing costs more than it gains


def ranked(product: Product, target: Target) -> list[Template]:
    """Other products with a vector reuse nothing, and the general emitter reads them just once."""
    if product.bounds and not goes_row_by_row(product, _FEW_GROUPED_ROWS):
        return [GroupedGemm(product, target)]
    rows = 1 if product.bounds else product.size(product.rows)
    if product.packed and product.packed.form.is_uniform and target.has("avx2"):
        return [IntegerProduct(product, target)]
    if product.packed and rows <= _FEW_QUANTIZED_ROWS:
        return [QuantizedGemv(product, target)]
    if product.is_linear and rows <= _FEW_ROWS:
        return [Gemv(product, target)]
    if not (product.rows and product.columns and product.depth) or product.flops < _TINY:
        return []
    # A small tile uses little of each line of a transposed image, so those must stay in level 1.
    is_strided = target.registers <= 16 and product.left_axes[-1] in product.rows
    is_strided &= bool(product.windows)
    schedules = dict.fromkeys(
        (tile, choose_blocks(product, tile, panel_bytes))
        for tile in ranked_tiles(product, target)[:4]
        for panel_bytes in sorted(PANEL_BYTES, reverse=not is_strided)
    )
    direct = [Gemm(product, tile, blocks) for tile, blocks in schedules]
    is_single = direct[0].tile.dtype is float32 and not direct[0].tile.paired
    return [*(winograd(product, target) if is_single else ()), *direct]
