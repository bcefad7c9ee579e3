"""The other forms in which PyTorch offers a function: with `out=`, and over lists of tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine.base.errors import GradientError, ShapeError
from engine.frontend.cell import Cell
from engine.frontend.history import distinct
from engine.frontend.ops.operands import can_cast, unwrap
from engine.graph.node import grad_mode, same_device

Function = Callable[..., Any]
_WITHOUT_OUT = ("generator", "operands", "shape")  # the modules whose results are no new tensors
_FACTORIES = "arange empty eye full linspace logspace ones rand randint randn randperm zeros"
_OVER_LISTS = """abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div
erf erfc exp expm1 floor frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg norm pow
reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero"""


def _store(result: Any, out: Any) -> None:
    value, old = unwrap(result), unwrap(out)
    same_device(value, old)
    if value.requires_grad or (old.requires_grad and grad_mode.enabled):
        raise GradientError("out= has no gradient; assign the result, or use no_grad")
    if not can_cast(value.dtype, old.dtype):
        raise ShapeError(f"a {value.dtype} result cannot be written to an out of {old.dtype}")
    if value.shape != old.shape and old.numel:
        raise ShapeError(
            f"out has shape {list(old.shape)}, but the result {list(value.shape)}; "
            "give one of that shape, or an empty one"
        )
    (out._write if value.shape == old.shape else out._replace)(distinct(value.cast(old.dtype)))


def _with_out(name: str, function: Function, is_factory: bool) -> Function:
    @functools.wraps(function)
    def writing(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if out is None:
            return function(*args, **kwargs)
        if is_factory:
            kwargs = {"dtype": out.dtype, "device": out.device} | kwargs
        if isinstance(result := function(*args, **kwargs), tuple):
            for part, target in zip(result, out, strict=True):
                _store(part, target)
            return getattr(result, "_make", tuple)(out)
        _store(result, out)
        return out

    writing.__module__, writing.__qualname__ = "engine", name  # where pickle finds it
    return writing


def with_out(namespace: Mapping[str, Any]) -> dict[str, Function]:
    """The operations among these names, each of which now takes `out=` too."""
    found = {}
    for name, value in namespace.items():
        if inspect.isfunction(value):
            package, _, module = value.__module__.rpartition(".")
            if package == __package__ and module not in _WITHOUT_OUT:
                found[name] = _with_out(name, value, name in _FACTORIES.split())
    return found


def _over_lists(method: str) -> Function:
    def each(tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if method.startswith("addc") and len(args) == 3:  # the methods take it by name
            kwargs["value"], args = args[-1], args[:-1]
        if method == "norm" and "ord" in kwargs:
            kwargs["p"] = kwargs.pop("ord")
        lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
        if any(len(x) != len(tensors) for x in lists):
            raise ShapeError(f"each list must have {len(tensors)} items, as the first does")

        def own(x: Any, place: int) -> Any:
            return x[place] if isinstance(x, list | tuple) else x

        results = tuple(
            getattr(tensor, method)(
                *(own(x, n) for x in args), **{key: own(x, n) for key, x in kwargs.items()}
            )
            for n, tensor in enumerate(tensors)
        )
        return tensors if method.endswith("_") else results

    return each


def over_lists() -> dict[str, Function]:
    """`_foreach_add`, `_foreach_add_` and the rest. The compiler fuses them as any others."""
    methods = (name + suffix for name in _OVER_LISTS.split() for suffix in ("", "_"))
    found = {x: x for x in methods if hasattr(Cell._tensor_type, x)}
    found |= {"maximum_": "clamp_min_", "minimum_": "clamp_max_"}
    return {f"_foreach_{name}": _over_lists(method) for name, method in found.items()}
