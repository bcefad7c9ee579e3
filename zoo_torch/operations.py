"""From a node of PyTorch's graph to the engine's call. Most have the same name and arguments."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.nn import attention

import engine
from engine import Tensor
from engine.nn import functional as F

# Nodes that only switch a mode. Each other node is run in the modes that they left.
MODES = {
    torch._C._set_grad_enabled,
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
    torch.autograd.grad_mode._enter_inference_mode,
    torch.autograd.grad_mode._exit_inference_mode,
    attention._backend_from_string,
    attention._sdpa_kernel,
}
_NAMED = (torch.dtype, torch.memory_format)
_ON_NUMBERS = {"_operator", "math"}  # modules whose functions serve both libraries


class Unsupported(Exception):
    """The engine cannot give what PyTorch would for a node."""

    def __init__(self, node: Node, why: str) -> None:
        super().__init__(why)
        self.node = node


def name_of(node: Node) -> str:
    if isinstance(node.target, str):
        return f"Tensor.{node.target}"
    return str(getattr(node.target, "__name__", node.target))


def has_dtype(dtype: torch.dtype) -> bool:
    return isinstance(getattr(engine, str(dtype).removeprefix("torch."), None), engine.dtype)


def dtype_of(dtype: torch.dtype) -> engine.dtype:
    found: engine.dtype = getattr(engine, str(dtype).removeprefix("torch."))
    return found


def torch_dtype(dtype: engine.dtype) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Tensor:
    return F.batch_norm(x, mean, var, weight, bias, *rest[:3])


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [each for each in range(v.ndim) if dim == -1 or each != dim % v.ndim]
    return v * (g / engine.linalg.vector_norm(v, dim=others, keepdim=True))


def _histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if min >= max:
        raise ValueError("it takes its range from the values")
    x = input.flatten()
    places = ((x - min) * bins / (max - min)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(0, places, ((x >= min) & (x <= max)).to(x.dtype))


def _checked(condition: object, message: object = None) -> None:
    if not condition:
        raise RuntimeError(message() if callable(message) else message)


def _by_name(theirs: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's layers also pass arguments that the engine's function lacks, at their defaults."""
    if not inspect.isfunction(theirs) or theirs.__module__ != "torch.nn.functional":
        return ours
    given, taken = inspect.signature(theirs), inspect.signature(ours).parameters
    if given.parameters.keys() <= taken.keys() or "args" in given.parameters:
        return ours

    def call(*args: Any, **kwargs: Any) -> Any:
        named = given.bind(*args, **kwargs).arguments
        for name in named.keys() - taken.keys():
            if name == "_stacklevel" or named[name] is given.parameters[name].default:
                del named[name]
        return ours(**named)

    return call


def _same_names(theirs: ModuleType, ours: ModuleType) -> dict[Any, Callable[..., Any]]:
    pairs = ((getattr(theirs, name, None), getattr(ours, name)) for name in ours.__all__)
    functions = (pair for pair in pairs if callable(pair[0]) and not isinstance(pair[0], type))
    return {known: _by_name(known, own) for known, own in functions}


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **_same_names(torch.linalg, engine.linalg),
    **_same_names(torch.nn.functional, F),
    **_same_names(torch, engine),
    torch.batch_norm: _batch_norm,
    torch.layer_norm: lambda *given: F.layer_norm(*given[:5]),
    torch.group_norm: lambda *given: F.group_norm(*given[:5]),
    torch.rms_norm: F.rms_norm,
    torch.split: lambda tensor, split_size_or_sections, dim=0: tensor.split(
        split_size_or_sections, dim
    ),
    torch.histc: _histc,
    torch._grouped_mm: lambda a, b, offs=None, **rest: F.grouped_mm(a, b, offs=offs, **rest),
    torch._weight_norm: _weight_norm,
    torch._C._nn.pad: F.pad,
    torch._C._autograd._get_data_attr: Tensor.detach,
    torch._assert: _checked,
    torch._check: _checked,
    torch._C._log_api_usage_once: lambda name: None,
    torch.sym_int: int,
    torch.sym_float: float,
    torch.sym_not: operator.not_,
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_sum: sum,
    torch._sym_sqrt: math.sqrt,
    **{each: each for each in (getattr, len, abs, round, slice)},
}
# Registered operators, by name, as their libraries may not be imported.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "aten.numpy_T": lambda x: x.T,
    **dict.fromkeys(("aten.mT", "aten.mH", "aten.matrix_H"), lambda x: x.mT),
    "transformers.grouped_mm_fallback": lambda x, weight, offs: F.grouped_mm(x, weight, offs=offs),
}


def function_of(node: Node) -> Callable[..., Any]:
    if node.target in ("cpu", "cuda"):  # All is on the engine's one device.
        return lambda x, *place, **how: x
    if isinstance(name := node.target, str):
        return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)
    if found := _FUNCTIONS.get(node.target) or _OPERATORS.get(str(node.target)):
        return found
    if getattr(node.target, "__module__", None) in _ON_NUMBERS:
        return node.target
    raise Unsupported(node, "the engine has no such operation")


def translated(node: Node, values: dict[Node, Any], home: torch.device, device: str) -> Any:
    """Its arguments and keywords. The engine's `device` stands for `home` and the CPU."""

    def convert(x: Any, is_device: bool = False) -> Any:
        if isinstance(x, Node):
            x = values[x]
        if isinstance(x, torch.device) or (is_device and isinstance(x, str | int)):
            place = torch.device(x)
            if place.type != "cpu" and place not in (home, torch.device(home.type)):
                raise Unsupported(node, f"it uses {x}, and the rest of the graph {home}")
            return device
        return getattr(engine, str(x).removeprefix("torch.")) if isinstance(x, _NAMED) else x

    keywords = {
        name: map_aggregate(x, functools.partial(convert, is_device=name == "device"))
        for name, x in node.kwargs.items()
        if (name, x) not in (("layout", torch.strided), ("pin_memory", False), ("out", None))
    }
    moves = node.target == "to"
    arguments = [
        map_aggregate(x, lambda x: convert(x, moves and type(x) is str)) for x in node.args
    ]
    return arguments, keywords
