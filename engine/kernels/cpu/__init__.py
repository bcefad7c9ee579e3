"""The CPU's template for matrix products and direct convolutions."""

from engine.kernels.cpu.blocking import choose_tile
from engine.kernels.cpu.gemm import Gemm
from engine.kernels.template import Product, Template
from engine.target import Target

_TINY = 1024  # operations, below which packing costs more than it gains


def choose(product: Product, target: Target) -> Template | None:
    """A product with a vector reuses nothing, and the general emitter reads it just once."""
    if not (product.rows and product.columns and product.depth) or product.flops < _TINY:
        return None
    return Gemm(product, choose_tile(product, target))
