"""How a checkpoint asks to be sampled, wherever its user does not say."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from zoo.decoding.sampling import Sampling
from zoo.models.decoders.generation import generation_defaults
from zoo.models.decoders.interface import LanguageModel


@dataclass(frozen=True)
class Defaults:
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stops: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: LanguageModel, temperature: float = 1.0) -> Self:
        """`temperature` is for a checkpoint that names none."""
        settings = {"temperature": temperature, **generation_defaults(model)}
        max_tokens, stops = settings.pop("max_tokens", None), settings.pop("stop", ())
        return cls(Sampling(**settings), max_tokens, tuple(filter(None, stops)))

    def sampling_with(self, **given: Any) -> Sampling:
        """None leaves a setting as it is, and a top-k of 0 keeps all tokens."""
        chosen = {name: value for name, value in given.items() if value is not None}
        if chosen.get("top_k") == 0:
            chosen["top_k"] = None
        cuts = chosen.get("top_k") or chosen.get("min_p") or chosen.get("top_p", 1) < 1
        if cuts and not self.sampling.temperature:  # A greedy default would make the cut idle.
            chosen.setdefault("temperature", 1.0)
        chosen["logit_bias"] = {**self.sampling.logit_bias, **chosen.get("logit_bias", {})}
        return replace(self.sampling, **chosen)
