"""The random weights that a transformer starts its training from."""

import math

from engine import nn

DEVIATION = 0.02


def initialize(model: nn.Module, layers: int) -> None:
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
        elif name.endswith(("output.weight", "down.weight")):  # The branches' sum stays small.
            nn.init.normal_(parameter, std=DEVIATION / math.sqrt(2 * layers))
        elif parameter.ndim == 2:
            nn.init.normal_(parameter, std=DEVIATION)
