"""A model by its name, or a preset with random weights, which needs no file or network."""

import json
from typing import Any

import engine
from zoo import hub
from zoo.devices.hardware import DTYPES
from zoo.loading import load_language
from zoo.models import FAMILIES
from zoo.models.decoders.initialization import DEVIATION
from zoo.models.decoders.interface import LanguageModel
from zoo.quantize.models import fill, own_tensors
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.chat_template import PLAIN_TEMPLATE

CONTEXT = 8192  # of every preset, as the small ones would not hold a prompt with tools


def preset(name: str, **changes: Any) -> Any:
    """Of FAMILY:SIZE, such as Qwen3:8b, or of a size of Llama. None for any other name."""
    family, _, size = name.rpartition(":")
    kind = FAMILIES.get(family or "Llama")
    return kind.config.preset(size, **changes) if kind and size in kind.config.PRESETS else None


def language_model(
    name: str, device: str, dtype: str, quantize: str | None
) -> tuple[LanguageModel, Tokenizer]:
    if not (config := preset(name, context=CONTEXT)):  # A GGUF file's 16-bit matrices stay so.
        return load_language(name, device, None if dtype == "fp32" else dtype, quantize)
    hub.check_room(config, device, DTYPES[dtype], quantize)
    return random_model(config, device, dtype, quantize).eval(), _padded_tokenizer(
        config.vocabulary
    )


def random_model(
    config: Any, device: str, dtype: str, quantize: str | None = None, adapted: bool = False
) -> LanguageModel:
    """One to be `adapted` is as the trainer loads it: only its matrices have the dtype."""
    model = hub.outline(config)
    shapes = {key: parameter.shape for key, parameter in own_tensors(model).items()}

    def make(key: str) -> engine.Tensor:
        if len(shapes[key]) == 1:
            return engine.ones(shapes[key], device=device)
        return (engine.randn(shapes[key], device=device) * DEVIATION).to(DTYPES[dtype])

    engine.manual_seed(0)
    fill(model, make, engine.float32 if adapted else DTYPES[dtype], quantize, keep_narrow=adapted)
    return model


def _padded_tokenizer(vocabulary: int) -> Tokenizer:
    """The bytes, then made-up words, so that the whole head is computed and each token has text."""
    table = json.loads(Tokenizer.byte_level().definition)
    (end,) = table["added_tokens"]
    table["model"]["vocab"] |= {end["content"]: end["id"]}
    table["model"]["vocab"] |= {f"w{token}": token for token in range(end["id"] + 1, vocabulary)}
    return Tokenizer(json.dumps(table), {"eos_token": end["content"]}, (), PLAIN_TEMPLATE)
