"""PyTorch's `nn.utils`."""

from typing import TYPE_CHECKING

from engine.frontend import absent
from engine.nn.utils import parametrizations, rnn
from engine.nn.utils.clipping import clip_grad_norm_, clip_grad_value_, get_total_norm
from engine.nn.utils.reparameterizing import (
    remove_spectral_norm,
    remove_weight_norm,
    spectral_norm,
    weight_norm,
)

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "get_total_norm",
    "parametrizations",
    "remove_spectral_norm",
    "remove_weight_norm",
    "rnn",
    "spectral_norm",
    "weight_norm",
]


if not TYPE_CHECKING:
    __getattr__ = absent.explainer(__name__)
