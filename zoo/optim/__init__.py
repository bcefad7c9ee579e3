"""Optimizers and schedules with PyTorch's names and values, all usable inside `engine.jit`."""

from zoo.optim import lr_scheduler
from zoo.optim.adam import Adam, AdamW
from zoo.optim.adaptive import Adadelta, Adagrad, RMSprop
from zoo.optim.layerwise import LAMB, LARS
from zoo.optim.muon import Muon
from zoo.optim.optimizer import Optimizer
from zoo.optim.sgd import SGD

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Muon",
    "Optimizer",
    "RMSprop",
    "lr_scheduler",
]

OPTIMIZERS: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "adam": Adam,
    "adamw": AdamW,
    "muon": Muon,
    "lars": LARS,
    "lamb": LAMB,
}
