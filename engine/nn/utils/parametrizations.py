"""`weight_norm` and `spectral_norm` in PyTorch's newer form, which saves other keys."""

from __future__ import annotations

from engine.frontend.tensor import Tensor
from engine.nn.containers import ModuleDict
from engine.nn.functional.norms import normalize
from engine.nn.module import Module
from engine.nn.parameter import Parameter
from engine.nn.utils import reparameterizing as parts
from engine.nn.utils.reparameterizing import M

__all__ = ["spectral_norm", "weight_norm"]

_FIRST_ITERATIONS = 15


class _WeightNorm(Module):
    def __init__(self, weight: Parameter, dim: int | None) -> None:
        super().__init__()
        self.original0 = Parameter(parts.lengths(weight.detach(), dim), weight.requires_grad)
        self.original1, self.dim = weight, dim

    def forward(self) -> Tensor:
        return self.original1 * (self.original0 / parts.lengths(self.original1, self.dim))


class _SpectralNorm(Module):
    def __init__(self, weight: Parameter, iterations: int, eps: float, dim: int) -> None:
        super().__init__()
        self.original, self.iterations, self.eps, self.dim = weight, iterations, eps, dim
        self.add_module("0", vectors := Module())
        if weight.ndim > 1:
            matrix = parts.as_matrix(weight, dim)
            u, v = parts.random_directions(matrix, iterations, eps)
            parts.power_method(matrix.t(), v, u, _FIRST_ITERATIONS, eps)
            vectors.register_buffer("_u", u)
            vectors.register_buffer("_v", v)

    def forward(self) -> Tensor:
        if self.original.ndim == 1:
            return normalize(self.original, dim=0, eps=self.eps)
        matrix, (u, v) = parts.as_matrix(self.original, self.dim), self.buffers()
        if self.training:
            parts.power_method(matrix.t(), v, u, self.iterations, self.eps)
        return self.original / parts.largest_singular_value(matrix, u, v)


def _attach(module: M, name: str, formula: Module) -> M:
    if not hasattr(module, "parametrizations"):
        module.add_module("parametrizations", ModuleDict())
    module.parametrizations[name] = formula.train(module.training)
    parts.compute(module, name, lambda module: module.parametrizations[name]())
    return module


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    return _attach(module, name, _WeightNorm(parts.take_parameter(module, name), dim))


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    weight, rows = parts.take_parameter(module, name), parts.output_dimension(module, dim)
    return _attach(module, name, _SpectralNorm(weight, n_power_iterations, eps, rows))
