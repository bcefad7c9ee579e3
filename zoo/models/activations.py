"""Activation functions, by the names that config.json gives them."""

import reprlib
from collections.abc import Callable
from functools import partial

import engine.nn.functional as F
from engine import Tensor


def _quick_gelu(x: Tensor) -> Tensor:
    return x * (1.702 * x).sigmoid()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("gelu", "gelu_python"), F.gelu),
    **dict.fromkeys(
        ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), partial(F.gelu, approximate="tanh")
    ),
    "quick_gelu": _quick_gelu,
    "relu": F.relu,
    **dict.fromkeys(("silu", "swish"), F.silu),
}


def check_activation(name: object, key: str) -> None:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise ValueError(f"{key} is {reprlib.repr(name)}, and not one of {', '.join(ACTIVATIONS)}")
