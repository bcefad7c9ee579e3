"""Tensor-core templates for NVIDIA GPUs, and the choice among them."""

from engine.kernels import portable
from engine.kernels.nvidia.candidates import candidates
from engine.kernels.nvidia.cost import cycles
from engine.kernels.nvidia.problem import arrange
from engine.kernels.template import Product, Template
from engine.target import Target

_LEAST_PRODUCTS = 512  # in one batch entry; fewer leave even the smallest tile nearly empty


def choose(product: Product, target: Target) -> Template | None:
    if not product.dtype.is_floating_point:
        return None
    if not product.dtype.is_half:
        return portable.choose(product, target)
    groups = product.rows, product.columns, product.depth
    if not all(groups) or product.size(sum(groups, ())) < _LEAST_PRODUCTS:
        return None
    return min(candidates(arrange(product), target), key=lambda template: cycles(template, target))
