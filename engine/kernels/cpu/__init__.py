"""The CPU's template for matrix products and direct convolutions."""

from engine.kernels.cpu.blocking import PANEL_BYTES, choose_blocks, ranked_tiles
from engine.kernels.cpu.gemm import Gemm
from engine.kernels.template import Product, Template
from engine.target import Target

_TINY = 1024  # operations, below which packing costs more than it gains


def ranked(product: Product, target: Target) -> list[Template]:
    """A product with a vector reuses nothing, and the general emitter reads it just once."""
    if not (product.rows and product.columns and product.depth) or product.flops < _TINY:
        return []
    schedules = dict.fromkeys(
        (tile, choose_blocks(product, tile, panel_bytes))
        for tile in ranked_tiles(product, target)[:4]
        for panel_bytes in PANEL_BYTES
    )
    return [Gemm(product, tile, blocks) for tile, blocks in schedules]
