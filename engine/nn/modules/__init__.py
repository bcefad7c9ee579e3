"""The paths by which scripts import PyTorch's layers and their bases."""

import importlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from engine.nn.module import Module as Module

# Each of PyTorch's modules, and ours that hold its names
_PATHS = {
    "activation": ("layers.activations", "layers.attention"),
    "batchnorm": ("layers.norms",),
    "container": ("containers",),
    "conv": ("layers.convolution",),
    "distance": ("layers.distances",),
    "dropout": ("layers.dropouts",),
    "flatten": ("layers.shapes",),
    "instancenorm": ("layers.norms",),
    "linear": ("layers.dense", "layers.shapes"),
    "loss": ("layers.losses",),
    "module": ("module",),
    "normalization": ("layers.norms",),
    "padding": ("layers.padding",),
    "pixelshuffle": ("layers.shapes",),
    "pooling": ("layers.pooling",),
    "rnn": ("layers.recurrent",),
    "sparse": ("layers.dense",),
    "transformer": ("layers.transformer",),
    "upsampling": ("layers.shapes",),
}


def _ntuple(count: int) -> Callable[[Any], tuple[Any, ...]]:
    return lambda x: tuple(x) if isinstance(x, Iterable) else (x,) * count


def _publish(name: str, members: dict[str, Any]) -> None:
    module = types.ModuleType(f"{__name__}.{name}")
    vars(module).update(members)
    globals()[name] = sys.modules[module.__name__] = module


def _classes(sources: Iterable[str]) -> dict[str, Any]:
    modules = (importlib.import_module(f"engine.nn.{source}") for source in sources)
    return {name: x for each in modules for name, x in vars(each).items() if isinstance(x, type)}


for _name, _sources in _PATHS.items():
    _publish(_name, _classes(_sources))
vars(globals()["linear"])["NonDynamicallyQuantizableLinear"] = globals()["linear"].Linear
_TUPLES = {"_single": 1, "_pair": 2, "_triple": 3, "_quadruple": 4}
_publish("utils", {"_ntuple": _ntuple} | {name: _ntuple(n) for name, n in _TUPLES.items()})
