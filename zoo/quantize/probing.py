"""Finds how large each input of each linear layer tends to be, with no sample text.

A few inputs are far larger than the rest on any text, above all at its first token, and the errors
of their weights decide a quantized model's quality. Made-up tokens show which they are.
"""

import math
from collections.abc import Callable, Collection
from functools import partial

import engine
from engine import Tensor, nn
from zoo.models.decoders.interface import LanguageModel
from zoo.quantize.layers import replace_layer

_TOKENS = 128
_COMMON = 10_000  # Tokenizers number the commonest tokens first.
_LEAST = 0.01  # of the importances, whose mean is 1


class _Waiting(nn.Module):
    """Stands in for a layer until its input comes."""

    def __init__(self, make: Callable[[Tensor], nn.Module]) -> None:
        super().__init__()
        self._make = make

    def forward(self, x: Tensor) -> Tensor:
        return self._make(x.realize())(x).realize()


def probe(
    model: LanguageModel,
    layers: Collection[str],
    make: Callable[[str, Tensor | None], object],
    device: str,
) -> Tensor:
    """Runs the model, and has each of these layers made just before it is used, from its inputs'
    importance. So no more than one is ever unquantized. Returns the importance for the head."""
    originals, was_training = {name: model.get_submodule(name) for name in layers}, model.training

    def made(name: str, x: Tensor | None) -> nn.Module:
        replace_layer(model, name, originals.pop(name))
        make(name, None if x is None else _importance(x))
        return model.get_submodule(name)

    for name in layers:
        replace_layer(model, name, _Waiting(partial(made, name)))
    common, golden = min(_COMMON, model.config.vocabulary - 1), (math.sqrt(5) - 1) / 2
    count = min(_TOKENS, model.config.context)
    tokens = [int(common ** ((n + 1) * golden % 1)) for n in range(count)]  # as Zipf's law has it
    with engine.no_grad():
        features = model.eval().features(engine.tensor([tokens], device=device))
    for name in list(originals):
        made(name, None)
    model.train(was_training)
    return _importance(features)


def _importance(x: Tensor) -> Tensor:
    """On the CPU. Where the model overflows, all inputs count alike."""
    squares = x.float().flatten(0, -2).square().mean(0).cpu()
    return ((squares / squares.mean()).nan_to_num(1.0) + _LEAST).realize()
