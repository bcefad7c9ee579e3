"""Loads what `--draft` names."""

import engine
from zoo.base.errors import ZooError
from zoo.decoding.drafts import LOOKUP, Draft
from zoo.devices.placement import Placement
from zoo.loading import load_language
from zoo.models.decoders.interface import LanguageModel
from zoo.tokenizer import Tokenizer

_OTHER_TOKENS = 0.01  # the share that two tokenizers may spell differently, as special ones


def load_draft(name: str | None, main: LanguageModel, tokenizer: Tokenizer) -> Draft | None:
    """A model goes where the main one is, in its dtype."""
    if name is None or name == LOOKUP:
        return LOOKUP if name else None
    dtype = None if main.device.type == "cpu" and main.dtype == engine.float32 else main.dtype
    model, own = load_language(name, Placement(str(main.device), "tensor"), dtype)
    shared = range(min(own.vocabulary, tokenizer.vocabulary))
    if sum(own.spelling(n) != tokenizer.spelling(n) for n in shared) > _OTHER_TOKENS * len(shared):
        raise ZooError(
            f"{name} has another tokenizer than the main model, so its guesses would be wrong. "
            "Take a smaller model of the same family, or pass --draft lookup."
        )
    return model
