"""A model zoo for training. Importing it is cheap: the engine loads when it is first needed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zoo.errors import ZooError

if TYPE_CHECKING:
    from zoo import models, optim
    from zoo.loading import load

__all__ = ["ZooError", "load", "models", "optim"]


def __getattr__(name: str) -> Any:
    if name == "load":
        return import_module("zoo.loading").load
    if name in ("models", "optim"):
        return import_module(f"zoo.{name}")
    raise AttributeError(f"module 'zoo' has no attribute {name!r}")
