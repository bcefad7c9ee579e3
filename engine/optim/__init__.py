"""Optimizers and schedules with PyTorch's names and values, all usable inside `engine.jit`."""

from typing import TYPE_CHECKING

from engine.frontend import absent
from engine.optim import lr_scheduler, swa_utils
from engine.optim.adam import Adam, AdamW
from engine.optim.adaptive import Adadelta, Adagrad, RMSprop
from engine.optim.layerwise import LAMB, LARS
from engine.optim.muon import Muon
from engine.optim.optimizer import Optimizer
from engine.optim.sgd import SGD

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
    "swa_utils",
]

if not TYPE_CHECKING:
    __getattr__ = absent.explainer(__name__)
