"""PyTorch's `nn.utils`."""

from typing import TYPE_CHECKING

from engine.frontend import absent
from engine.nn.utils import rnn
from engine.nn.utils.clipping import clip_grad_norm_, clip_grad_value_, get_total_norm

__all__ = ["clip_grad_norm_", "clip_grad_value_", "get_total_norm", "rnn"]


if not TYPE_CHECKING:
    __getattr__ = absent.explainer(__name__)
