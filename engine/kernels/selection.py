"""Which template computes a product on a target."""

import importlib

from engine.kernels.template import Product, Template
from engine.target import Target

# Each module has `choose(product, target) -> Template | None`.
_FAMILIES = {
    "cpu": "engine.kernels.cpu",
    "cuda": "engine.kernels.nvidia",
    "opencl": "engine.kernels.portable",
}


def choose(product: Product, target: Target) -> Template | None:
    """None leaves the product to the general emitter, as a multiplication and a sum."""
    template: Template | None = importlib.import_module(_FAMILIES[target.kind]).choose(
        product, target
    )
    return template
