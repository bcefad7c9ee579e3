"""A model zoo for training. Importing it is cheap: the engine loads when it is first needed.

A name is public if `__all__` lists it, here or in a module listed here. All else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zoo.base.errors import ZooError

if TYPE_CHECKING:
    from zoo import generate, lora, models, optim
    from zoo.data.sources import Sources, read_rows
    from zoo.loading import load, load_tokenizer, save
    from zoo.tasks.task import Evaluation, Task
    from zoo.tokenizer import Tokenizer
    from zoo.train.trainer import Trainer

__all__ = [
    "Evaluation",
    "Sources",
    "Task",
    "Tokenizer",
    "Trainer",
    "ZooError",
    "generate",
    "load",
    "load_tokenizer",
    "lora",
    "models",
    "optim",
    "read_rows",
    "save",
]

_HOMES = {
    "Evaluation": "tasks.task",
    "Task": "tasks.task",
    "Trainer": "train.trainer",
    "Tokenizer": "tokenizer",
    **dict.fromkeys(("Sources", "read_rows"), "data.sources"),
    **dict.fromkeys(("load", "load_tokenizer", "save"), "loading"),
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"zoo.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"zoo.{name}")
    raise AttributeError(f"module 'zoo' has no attribute {name!r}")
