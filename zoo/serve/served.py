"""The models that a server has, and which of them a request names."""

from collections.abc import Sequence
from dataclasses import dataclass

from zoo.decoding.defaults import Defaults
from zoo.lora.switched import BASE
from zoo.serve.errors import model_not_found
from zoo.serve.fields import Fields
from zoo.serve.grammar import Grammars
from zoo.serve.spelling import Spelling
from zoo.tokenizer import Tokenizer


@dataclass(frozen=True)
class Served:
    """What reading a request needs to know of a language model, or of one of its adapters."""

    name: str
    tokenizer: Tokenizer
    spelling: Spelling
    grammars: Grammars
    defaults: Defaults
    vocabulary: int
    context: int
    adapter: int = BASE


def choose_model(body: Fields, models: Sequence[Served]) -> Served:
    """The base comes first. If it is alone, any name will do, so that a program needs only a new
    base URL."""
    if not (name := body.get("model", str)) or len(models) == 1:
        return models[0]
    for each in models:
        if each.name == name:
            return each
    raise model_not_found(name, [each.name for each in models])
