"""Weights that are computed from other parameters whenever they are read.

The module gets a class of its own, with a property for the weight. So nothing is stored between
calls, and `jit`, `deepcopy` and `to` need no care.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from engine.autograd import no_grad
from engine.base.errors import ShapeError
from engine.frontend.ops.random import randn
from engine.frontend.tensor import Tensor
from engine.nn.functional.norms import normalize
from engine.nn.layers.convolution import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from engine.nn.module import Module
from engine.nn.parameter import Parameter

M = TypeVar("M", bound=Module)


class _Computed(property):
    parts: tuple[str, ...] = ()  # the module's members that it reads


def take_parameter(module: Module, name: str) -> Parameter:
    if (weight := module._parameters.get(name)) is None:
        raise ShapeError(f"this {type(module).__name__} has no plain parameter {name!r}")
    delattr(module, name)
    return weight


def compute(module: Module, name: str, formula: Callable[[Any], Tensor], *parts: str) -> None:
    kind, weight = type(module), _Computed(formula)
    weight.parts = parts
    module.__class__ = type(kind.__name__, (kind,), {name: weight})


def _remove(module: M, name: str, part: str) -> M:
    """Make the weight a parameter again, with its present value."""
    kind = type(module)
    if not isinstance(weight := getattr(kind, name, None), _Computed) or part not in weight.parts:
        raise ShapeError(f"this {kind.__name__} does not compute {name!r} from {part!r}")
    was_training, module.training = module.training, False
    value, module.training = getattr(module, name).detach().clone(), was_training
    others = {key: getattr(kind, key) for key in dir(kind) if key != name}
    others = {key: x for key, x in others.items() if isinstance(x, _Computed)}
    while any(isinstance(x, _Computed) for x in vars(kind).values()):
        kind = kind.__bases__[0]
    module.__class__ = type(kind.__name__, (kind,), others) if others else kind
    for member in weight.parts:
        delattr(module, member)
    module.register_parameter(name, Parameter(value))
    return module


def lengths(direction: Tensor, dim: int | None) -> Tensor:
    """The norm over all dimensions but one. As in PyTorch, -1 too means over all."""
    if dim is None or dim == -1:
        return direction.norm()
    others = [n for n in range(direction.ndim) if n != dim % direction.ndim]
    return direction.norm(2, others, keepdim=True) if others else direction.abs()


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Train the weight's length as `weight_g`, and its direction as `weight_v`."""
    weight, length, direction = take_parameter(module, name), f"{name}_g", f"{name}_v"
    module.register_parameter(
        length, Parameter(lengths(weight.detach(), dim), weight.requires_grad)
    )
    module.register_parameter(direction, weight)

    def formula(module: Module) -> Tensor:
        v: Tensor = getattr(module, direction)
        return v * (getattr(module, length) / lengths(v, dim))

    compute(module, name, formula, length, direction)
    return module


def remove_weight_norm(module: M, name: str = "weight") -> M:
    return _remove(module, name, f"{name}_g")


def output_dimension(module: Module, dim: int | None) -> int:
    is_transposed = isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d)
    return int(is_transposed) if dim is None else dim


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def random_directions(matrix: Tensor, iterations: int, eps: float) -> list[Tensor]:
    """Where the power method starts from, on the left and on the right."""
    if iterations < 1:
        raise ShapeError(f"n_power_iterations is {iterations}; use 1 or more")
    vectors = (randn(size, dtype=matrix.dtype, device=matrix.device) for size in matrix.shape)
    return [normalize(vector, dim=0, eps=eps) for vector in vectors]


def power_method(matrix: Tensor, u: Tensor, v: Tensor, iterations: int, eps: float) -> None:
    """Bring the vectors nearer to the leading singular ones, in place. It starts with `v`."""
    with no_grad():
        for _ in range(iterations):
            v.copy_(normalize((matrix * u.unsqueeze(1)).sum(0), dim=0, eps=eps))
            u.copy_(normalize((matrix * v).sum(1), dim=0, eps=eps))


def largest_singular_value(matrix: Tensor, u: Tensor, v: Tensor) -> Tensor:
    return ((matrix * v.clone()).sum(1) * u.clone()).sum()


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Divide the weight by its largest singular value. Each training call refines the estimate."""
    rows, parts = output_dimension(module, dim), [f"{name}_{x}" for x in ("orig", "u", "v")]
    vectors = random_directions(as_matrix(getattr(module, name), rows), n_power_iterations, eps)
    module.register_parameter(parts[0], take_parameter(module, name))
    for part, vector in zip(parts[1:], vectors, strict=True):
        module.register_buffer(part, vector)

    def refine(module: Module, args: object) -> None:
        if module.training and parts[1] in module._buffers:
            weight, u, v = (getattr(module, part) for part in parts)
            power_method(as_matrix(weight, rows), u, v, n_power_iterations, eps)

    def formula(module: Module) -> Any:
        weight, u, v = (getattr(module, part) for part in parts)
        return weight / largest_singular_value(as_matrix(weight, rows), u, v)

    module.register_forward_pre_hook(refine)
    compute(module, name, formula, *parts)
    return module


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    return _remove(module, name, f"{name}_orig")
