"""What a program's script imports: its inputs, and ways to run it with either library."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch

import engine
from engine.frontend.modes import modes
from engine.frontend.repeats import forget_plans

Run = Callable[[ModuleType, str], Iterator[list[Any]]]
Results = list[torch.Tensor | None]  # of every call, in order


def _array(shape: tuple[int, ...], dtype: str, values: str | int, seed: Any) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if isinstance(values, int):
        if values < 0:
            return rng.permutation(-values)[: int(np.prod(shape))].reshape(shape)
        return rng.integers(values, size=shape)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if "int" in dtype:
        limits = np.iinfo(dtype)
        low, high = (limits.min, limits.max) if values == "wide" else (max(limits.min, -9), 9)
        return rng.integers(low, high, shape, dtype, endpoint=True)
    if values == "eighths":
        return rng.integers(-16, 17, shape) / 8
    array = rng.uniform(-2, 2, shape)
    if values == "special":
        odd = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
        return np.where(rng.random(shape) < min(0.3, 4 / max(np.size(array), 1)), odd, array)
    return array


def sample(
    lib: ModuleType, device: str, shape: tuple[int, ...], dtype: str, values: str | int, seed: Any
) -> Any:
    """The same tensor in both libraries.

    `values` is "uniform", "eighths" (exact, with ties), "special" (some NaN and infinite), "wide"
    (an integer's whole range), n for indices below n, or -n for distinct ones.
    """
    tensor = torch.tensor(np.asarray(_array(shape, dtype, values, seed))).to(getattr(torch, dtype))
    if lib is torch:
        return tensor
    array = (tensor.float() if dtype == "bfloat16" else tensor).numpy()
    return engine.tensor(array, dtype=getattr(engine, dtype), device=device)


def jit(lib: ModuleType) -> Callable[[Any], Any]:
    return engine.jit if lib is engine else lambda function: function


def realize(tensor: Any) -> None:
    if engine.is_tensor(tensor):
        engine.realize(tensor)


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def engine_results(run: Run, device: str, variant: int) -> Results:
    forget_plans()  # which literals are run-time scalars must not depend on earlier programs
    results: Results = []
    previous, modes.variant = modes.variant, variant
    try:
        for tensors in run(engine, device):
            engine.realize(*(x for x in tensors if x is not None))
            results += [None if x is None else _to_torch(x) for x in tensors]
    finally:
        modes.variant = previous
    return results


def _to_torch(tensor: engine.Tensor) -> torch.Tensor:
    return torch.tensor(tensor.numpy(force=True)).to(getattr(torch, dtype_name(tensor)))


def show(run: Run, device: str, variant: int) -> None:
    """Print each result of both libraries."""
    theirs = [x if x is None else x.detach().clone() for call in run(torch, "cpu") for x in call]
    ours = engine_results(run, device, variant)
    torch.set_printoptions(precision=6, threshold=60, linewidth=100)
    for number, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        print(f"result {number}\n  engine  {actual}\n  PyTorch {expected}")
