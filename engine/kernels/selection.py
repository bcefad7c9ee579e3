"""Which kernels compute a product, or attention, on a target."""

import importlib
from types import ModuleType

from engine.kernels.template import MOST_VARIANTS, Product, Template
from engine.target import Target

# Each module has `ranked(product, target) -> list[Template]`.
_FAMILIES = {
    "cpu": "engine.kernels.cpu",
    "cuda": "engine.kernels.nvidia",
    "opencl": "engine.kernels.portable",
}
# See `kernels.attention` for what each module has.
ATTENTION = {
    "cpu": "engine.kernels.cpu.attention",
    "cuda": "engine.kernels.nvidia.attention",
    "opencl": "engine.kernels.portable.attention",
}


def variants(product: Product, target: Target) -> list[Template]:
    """The best first, by the family's cost model.

    An empty list leaves the product to the general emitter, as a multiplication and a sum.
    """
    if not product.dtype.is_floating_point:
        return []
    return list(
        importlib.import_module(_FAMILIES[target.kind]).ranked(product, target)[:MOST_VARIANTS]
    )


def attention_family(kind: str) -> ModuleType:
    return importlib.import_module(ATTENTION[kind])


def paged_family(target: Target) -> ModuleType:
    """See `kernels.paged` for what the module has."""
    return importlib.import_module(f"engine.kernels.{'portable' if target.is_gpu else 'cpu'}.paged")
