"""Chooses the next token from logits, on their device and with no sort of the vocabulary."""

import math
from dataclasses import dataclass

import engine
from engine import Tensor
from zoo.errors import ZooError

NOT_FINITE = -1  # chosen from a row with a NaN or an infinite peak

_DIGIT_BITS = 2  # of a threshold, found in each pass
_WEIGHT_BITS = 30  # a float32 from 0 to 1 has no higher bit set
_LEAST_TEMPERATURE = 1e-30  # float32 can still divide by it


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p, as in transformers. Tokens tied at a cut all stay."""

    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (math.isfinite(self.temperature) and 0 <= self.temperature <= 1e6):
            raise ZooError(f"the temperature must be from 0 to 1,000,000, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise ZooError(f"top-k must be at least 1, not {self.top_k}. Leave it out to keep all.")
        if not 0 < self.top_p <= 1:
            raise ZooError(f"top-p must be above 0 and at most 1, not {self.top_p}.")

    def make_generator(self) -> engine.Generator:
        generator = engine.Generator()
        if self.seed is None:
            generator.seed()
        else:
            generator.manual_seed(self.seed)
        return generator

    def choose(self, logits: Tensor, generator: engine.Generator) -> Tensor:
        """Maps logits [batch, vocabulary] to tokens [batch]."""
        logits = logits.float()
        finite = logits.amax(-1).isfinite()
        if self.temperature == 0:
            return engine.where(finite, logits.argmax(-1), NOT_FINITE)
        weights = engine.where(finite[:, None], self.weigh(logits), 1.0)
        tokens = engine.multinomial(weights, 1, generator=generator)[:, 0]
        return engine.where(finite, tokens, NOT_FINITE)

    def weigh(self, logits: Tensor) -> Tensor:
        """Each token's chance, relative to the likeliest's."""

        def setting(value: float) -> Tensor:  # So another value needs no other kernel.
            return engine.runtime_scalar(lambda: value, device=logits.device)

        temperature = setting(max(self.temperature, _LEAST_TEMPERATURE))
        weights = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp()
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            weights = _keep_heaviest(weights, engine.ones_like(weights), setting(self.top_k))
        if self.top_p < 1:
            wanted = setting(max(self.top_p, 1e-30)) * weights.sum(-1, keepdim=True)
            weights = _keep_heaviest(weights, weights, wanted)
        return weights


def _keep_heaviest(weights: Tensor, amounts: Tensor, wanted: Tensor) -> Tensor:
    """Zeroes all but the fewest heaviest weights whose `amounts` add up to `wanted`.

    Floats that are not negative order as their bits do, so the exact threshold is found a digit at
    a time, from the highest: each digit is the largest that still leaves enough.
    """
    bits = weights.view(engine.int32)
    digits = engine.arange(1, 2**_DIGIT_BITS, dtype=engine.int32, device=weights.device)
    threshold = bits.new_zeros(len(bits), 1)
    for shift in reversed(range(0, _WEIGHT_BITS, _DIGIT_BITS)):
        candidates = threshold + (digits << shift)
        kept = engine.where(bits[:, None] >= candidates[:, :, None], amounts[:, None], 0.0).sum(-1)
        threshold = threshold + ((kept >= wanted).sum(-1, keepdim=True).int() << shift)
    return engine.where(bits >= threshold, weights, 0.0)
