"""A model zoo for training. Importing it is cheap: the engine loads when it is first needed.

A name is public if `__all__` lists it, here or in a module listed here. All else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zoo.errors import ZooError

if TYPE_CHECKING:
    from zoo import generate, lora, models, optim
    from zoo.loading import load, load_tokenizer, save
    from zoo.tokenizer import Tokenizer

__all__ = [
    "Tokenizer",
    "ZooError",
    "generate",
    "load",
    "load_tokenizer",
    "lora",
    "models",
    "optim",
    "save",
]

_HOMES = {"Tokenizer": "tokenizer", **dict.fromkeys(("load", "load_tokenizer", "save"), "loading")}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"zoo.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"zoo.{name}")
    raise AttributeError(f"module 'zoo' has no attribute {name!r}")
