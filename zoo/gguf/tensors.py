"""A model's weights as a GGUF file names and shapes them."""

from collections.abc import Mapping

from engine import Tensor
from zoo.gguf.architectures import form_of
from zoo.lora.layers import LoraExperts
from zoo.models.decoders.experts import ExpertLinear
from zoo.models.decoders.interface import LanguageModel


def stored_tensors(model: LanguageModel, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By our names, with their rows still in our order. Experts get a dimension of their own."""
    form, stored = form_of(model.config), {}
    for name, weight in weights.items():
        layer = model.get_submodule(name.rpartition(".")[0])
        is_stacked = isinstance(layer, ExpertLinear | LoraExperts)
        stored[name] = form.to_file(
            name, weight.unflatten(0, (layer.experts, -1)) if is_stacked else weight
        )
    return stored
