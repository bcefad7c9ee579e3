"""Chooses each row's next token from logits, on their device and with no sort of the vocabulary.

Every setting is a row's own and arrives as data, so one plan serves all requests. A batch runs only
the stages that one of its rows needs, and a stage leaves the other rows as they were.
"""

import copy
import math
import random
import struct
from array import array
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

import engine
import engine.nn.functional as F
from engine import Tensor
from zoo.base.errors import ZooError

NOT_FINITE = -1  # chosen from a row with a NaN or an infinite peak
MAX_ALTERNATIVES = 20
BARRED = -1e30  # as a bias. It is finite, so that a constraint can still insist on the token.
SETTINGS = 6  # int32 columns of a row of `packed`: temperature, top-k, top-p, min-p and a key

_BLOCK = 128  # tokens; a draw and a search both pick among blocks first
_OFFSETS = 256  # that one call adds to each row
_DIGIT_BITS = 2  # of a threshold, found in each pass
_WEIGHT_BITS = 30  # a float32 from 0 to 1 has no higher bit set
_TINY = 1e-30  # float32 can still divide by it


@dataclass(frozen=True)
class Sampling:
    """Penalties and biases, then temperature, top-k, top-p and min-p. Ties at a cut all stay."""

    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    presence_penalty: float = 0.0  # taken from the logit of a token that the reply has
    frequency_penalty: float = 0.0  # taken once for each time that the reply has it
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_p: float = 0.0  # the least chance that stays, relative to the likeliest token's
    repetition_penalty: float = 1.0  # shrinks the logit of a token that the prompt or reply has
    repetition_window: int | None = None  # the last tokens that count for it; None is all
    min_tokens: int = 0  # before an end token may come

    def __post_init__(self) -> None:
        if not (math.isfinite(self.temperature) and 0 <= self.temperature <= 1e6):
            raise ZooError(f"the temperature must be from 0 to 1,000,000, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise ZooError(f"top-k must be at least 1, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise ZooError(f"top-p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 <= self.min_p <= 1:
            raise ZooError(f"min-p must be from 0 to 1, not {self.min_p}.")
        if not 1e-3 <= (penalty := self.repetition_penalty) <= 1e3:
            raise ZooError(f"the repetition-penalty must be from 0.001 to 1,000, not {penalty}.")


class Constraint(Protocol):
    """Limits which tokens may come next. Its methods may raise a ZooError."""

    def allowed(self, seconds: float) -> bytes | None:
        """A bit for each token, from the lowest of the first byte; None if not known in time."""

    def accept(self, token: int) -> None: ...


class Score(NamedTuple):
    """Log-probabilities by the model's own logits: a token's, and those of the likeliest tokens."""

    logprob: float
    packed: bytes  # int32 tokens, then as many float32. As objects they would take 14 times more.

    @property
    def alternatives(self) -> list[tuple[int, float]]:
        half = len(self.packed) // 2
        tokens, values = array("i", self.packed[:half]), array("f", self.packed[half:])
        return list(zip(tokens, values, strict=True))


class Chooser:
    """One reply's settings, random numbers and penalties. Replies of one seed differ by number."""

    def __init__(
        self, sampling: Sampling, number: int = 0, constraint: Constraint | None = None
    ) -> None:
        self.sampling, self.constraint = sampling, constraint
        self.offsets = dict(sampling.logit_bias)
        self.mask: bytes | None = None
        self._counts: Counter[int] = Counter()
        self._history = array("i")  # kept only for a repetition penalty
        self._barred: Collection[int] = ()
        self._generated = 0
        self._random = random.Random(None if sampling.seed is None else f"{sampling.seed} {number}")
        self._keys = array("i")  # two for each token, which its forks share
        temperature = sampling.temperature and max(sampling.temperature, _TINY)
        cuts = min(sampling.top_k or 0, 2**31), max(sampling.top_p, _TINY), sampling.min_p
        self._settings = struct.unpack("4i", struct.pack("4f", temperature, *cuts))

    def begin(self, prompt: Sequence[int], end_tokens: Collection[int]) -> None:
        if self.sampling.repetition_penalty != 1:
            self._history = array("i", prompt)
        if self.sampling.min_tokens:
            self._barred = end_tokens
            self.offsets |= dict.fromkeys(end_tokens, BARRED)

    @property
    def repeated(self) -> Sequence[int]:
        """The tokens that the repetition penalty applies to."""
        window = self.sampling.repetition_window
        return self._history[0 if window is None else max(len(self._history) - window, 0) :]

    def next_settings(self, skipped: int = 0) -> tuple[int, ...]:
        """The SETTINGS columns for a coming token. Its key depends only on its place."""
        keys, place = self._keys, 2 * (self._generated + skipped)
        while len(keys) < place + 2:
            keys.append(self._random.getrandbits(31))
        return *self._settings, keys[place], keys[place + 1]

    def after(self, token: int | None) -> "Chooser":
        """As it would be after this token. None stands for one that no penalty counts."""
        fork = copy.copy(self)
        if token is None:
            fork._generated += 1
        else:
            fork.offsets, fork._counts = self.offsets.copy(), self._counts.copy()
            fork._history = self._history[:]
            fork.accept(token)
        return fork

    def update_mask(self, seconds: float) -> bool:
        """Whether the next token can be chosen, after a wait of at most `seconds`."""
        if not self.constraint:
            return True
        self.mask = self.constraint.allowed(seconds)
        return self.mask is not None

    def accept(self, token: int) -> None:
        sampling = self.sampling
        self._generated += 1
        if self._generated == sampling.min_tokens:
            self.offsets |= {end: sampling.logit_bias.get(end, 0.0) for end in self._barred}
        if sampling.repetition_penalty != 1:
            self._history.append(token)
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._counts[token] += 1
            penalty = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
            self.offsets[token] = sampling.logit_bias.get(token, 0.0) - penalty
        if self.constraint:
            self.constraint.accept(token)


class Sampler:
    """Keeps the stages' plans. Logits are float32 [rows, vocabulary]; spare rows are padding."""

    def __init__(self) -> None:
        self._add = engine.jit(_add_offsets, pure=True)
        self._mask = engine.jit(_apply_mask, pure=True)
        self._cut = engine.jit(cut, pure=True)
        self._draw = engine.jit(_draw_padded, pure=True)
        self._score = engine.jit(score, pure=True)
        self._penalize = engine.jit(_penalize, pure=True)
        self._cut_rare = engine.jit(cut_rare, pure=True)

    def choose(
        self, logits: Tensor, plain: Tensor, is_drawn: bool, choosers: Sequence[Chooser]
    ) -> Tensor:
        """`plain` is what `greedy` gives, or `draw` if it `is_drawn`. It is the answer if no row
        asks for more. It may be padded, and then the answer is too."""
        given = logits
        if any(chooser.sampling.repetition_penalty != 1 for chooser in choosers):
            repeats = _pack_repeats(choosers, *logits.shape)
            logits = self._penalize(logits, engine.tensor(repeats, device=logits.device))
        if any(chooser.offsets for chooser in choosers):
            for entries in _pack_offsets(choosers, len(logits)):
                logits = self._add(logits, engine.tensor(entries, device=logits.device))
        if any(chooser.mask for chooser in choosers):
            masks = _pack_masks(choosers, *logits.shape)
            logits = self._mask(logits, engine.tensor(masks, device=logits.device))
        drawn = [chooser.sampling for chooser in choosers if chooser.sampling.temperature]
        is_cut = any(x.top_k or x.top_p < 1 or x.min_p for x in drawn)
        if logits is given and not (is_cut if is_drawn else drawn):
            return plain
        settings = np.zeros((len(logits), SETTINGS), np.int32)
        columns = array("i", chain.from_iterable(each.next_settings() for each in choosers))
        settings.reshape(-1)[: len(columns)] = columns
        packed = engine.tensor(settings, device=logits.device)
        if any(sampling.top_k for sampling in drawn):
            logits = self._cut(logits, packed, True)
        if any(sampling.top_p < 1 for sampling in drawn):
            logits = self._cut(logits, packed, False)
        if any(sampling.min_p for sampling in drawn):
            logits = self._cut_rare(logits, packed)
        return self._draw(logits, packed, len(plain))

    def score(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores: tuple[Tensor, Tensor, Tensor] = self._score(logits, tokens)
        return scores


def greedy(logits: Tensor) -> Tensor:
    peak, token = logits.max(-1)
    return engine.where(peak.isfinite(), token, NOT_FINITE)


def draw(logits: Tensor, packed: Tensor) -> Tensor:
    """Draws a block by its weight and then a token in it, so few random numbers are needed.

    Each draw is a race, which a rounding error in the logits changes only at a near tie.
    """
    blocks = _in_blocks(_weigh(logits, packed), 0.0)
    count = blocks.shape[1]
    waits = _exponentials(packed[:, 4:5], packed[:, 5:6], count + _BLOCK)
    block = (blocks.sum(-1) / waits[:, :count]).argmax(-1)
    weights = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    drawn = block * _BLOCK + (weights / waits[:, count:]).argmax(-1)
    likeliest = greedy(logits)
    return engine.where((packed[:, 0] == 0) | (likeliest == NOT_FINITE), likeliest, drawn)


def _draw_padded(logits: Tensor, packed: Tensor, size: int) -> Tensor:
    return F.pad(draw(logits, packed), (0, size - len(logits)))


def cut(logits: Tensor, packed: Tensor, by_count: bool) -> Tensor:
    """Lowers to -inf the logits beyond each row's top-k, or else beyond its top-p."""
    weights = _weigh(logits, packed)
    if by_count:
        amounts, wanted = engine.ones_like(weights), _setting(packed, 1)
        applies = wanted > 0
    else:
        share = _setting(packed, 2)
        amounts, wanted, applies = weights, share * weights.sum(-1, keepdim=True), share < 1
    bits = weights.view(engine.int32)
    dropped = applies & (bits < _threshold(bits, amounts, wanted)) & (weights < 1)
    return engine.where(dropped, -math.inf, logits)


def cut_rare(logits: Tensor, packed: Tensor) -> Tensor:
    """Lowers to -inf the logits whose chance is below each row's min-p."""
    weights = _weigh(logits, packed)
    return engine.where((weights < _setting(packed, 3)) & (weights < 1), -math.inf, logits)


def score(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens' log-probabilities, each row's likeliest tokens, and theirs.

    The k largest logits lie in the k blocks with the largest peaks, so only those are sorted.
    """
    total = logits.logsumexp(-1, keepdim=True)
    blocks = _in_blocks(logits, -math.inf)
    best = blocks.amax(-1).topk(min(MAX_ALTERNATIVES, blocks.shape[1])).indices
    candidates = blocks.gather(1, best[:, :, None].expand(-1, -1, _BLOCK)).flatten(1)
    values, places = candidates.topk(min(MAX_ALTERNATIVES, logits.shape[1]))
    alternatives = best.gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK
    chosen = logits.gather(1, tokens[: len(logits), None].long().clamp(min=0))
    return (chosen - total)[:, 0], alternatives, values - total


def read_scores(scores: tuple[Tensor, Tensor, Tensor], counts: Sequence[int]) -> list[Score]:
    """The first rows of `score`'s result, each with its count of alternatives."""
    rows = zip(counts, *(part.tolist() for part in scores), strict=False)
    return [
        Score(chosen, array("i", tokens[:count]).tobytes() + array("f", values[:count]).tobytes())
        for count, chosen, tokens, values in rows
    ]


def _setting(packed: Tensor, column: int) -> Tensor:
    return packed[:, column : column + 1].view(engine.float32)


def _weigh(logits: Tensor, packed: Tensor) -> Tensor:
    """Each token's chance, relative to the likeliest's."""
    temperature = _setting(packed, 0).clamp(min=_TINY)
    return ((logits - logits.amax(-1, keepdim=True)) / temperature).exp()


def _in_blocks(rows: Tensor, filling: float) -> Tensor:
    return F.pad(rows, (0, -rows.shape[1] % _BLOCK), value=filling).unflatten(1, (-1, _BLOCK))


def _exponentials(low: Tensor, high: Tensor, count: int) -> Tensor:
    """[rows, count] waiting times, each a hash of its row's key and its column alone."""
    bits = engine.arange(count, device=low.device).to(engine.uint32)
    for word in (low, high):  # MurmurHash3's finalizer, once for each half of the key
        bits = bits ^ word.to(engine.uint32)
        bits = (bits ^ bits >> 16) * 0x85EBCA6B
        bits = (bits ^ bits >> 13) * 0xC2B2AE35
        bits = bits ^ bits >> 16
    return -(((bits >> 9).float() + 0.5) / 2**23).log()


def _threshold(bits: Tensor, amounts: Tensor, wanted: Tensor) -> Tensor:
    """The bits of the lightest of the fewest heaviest weights whose `amounts` add up to `wanted`.

    Floats that are not negative order as their bits do, so the exact threshold is found a digit at
    a time, from the highest: each digit is the largest that still leaves enough.
    """
    digits = engine.arange(1, 2**_DIGIT_BITS, dtype=engine.int32, device=bits.device)
    threshold = bits.new_zeros(len(bits), 1)
    for shift in reversed(range(0, _WEIGHT_BITS, _DIGIT_BITS)):
        candidates = threshold + (digits << shift)
        kept = engine.where(bits[:, None] >= candidates[:, :, None], amounts[:, None], 0.0).sum(-1)
        threshold = threshold + ((kept >= wanted).sum(-1, keepdim=True).int() << shift)
    return threshold


def _pack_offsets(choosers: Sequence[Chooser], rows: int) -> list[Any]:
    """Arrays [2, rows, _OFFSETS] of tokens and of their offsets' bits."""
    calls = math.ceil(max(len(chooser.offsets) for chooser in choosers) / _OFFSETS)
    entries = np.zeros((2, rows, calls * _OFFSETS), np.int32)
    for row, chooser in enumerate(choosers):
        if count := len(chooser.offsets):
            entries[0, row, :count] = list(chooser.offsets)
            entries[1, row, :count].view(np.float32)[:] = list(chooser.offsets.values())
    return np.split(entries, calls, axis=2)


def _add_offsets(logits: Tensor, entries: Tensor) -> Tensor:
    return logits.scatter_add(1, entries[0].long(), entries[1].view(engine.float32))


def _pack_masks(choosers: Sequence[Chooser], rows: int, vocabulary: int) -> Any:
    masks = np.full((rows, math.ceil(vocabulary / 32)), -1, np.int32)
    for row, chooser in enumerate(choosers):
        if chooser.mask:
            masks[row] = np.frombuffer(chooser.mask, "<i4", masks.shape[1])
    return masks


def _apply_mask(logits: Tensor, masks: Tensor) -> Tensor:
    return engine.where(_unpack_bits(masks, logits.shape[1]), logits, -math.inf)


def _pack_repeats(choosers: Sequence[Chooser], rows: int, vocabulary: int) -> Any:
    """Each row has its penalty's bits, and then a bit for each token."""
    words = math.ceil(vocabulary / 32)
    packed = np.zeros((rows, 1 + words), np.int32)
    for row, chooser in enumerate(choosers):
        if chooser.repeated:
            tokens, flags = np.asarray(chooser.repeated), np.zeros(32 * words, bool)
            flags[tokens[tokens < vocabulary]] = True  # A prompt may use a padded head's rows.
            packed[row, :1].view(np.float32)[:] = chooser.sampling.repetition_penalty
            packed[row, 1:] = np.packbits(flags, bitorder="little").view("<i4")
    return packed


def _penalize(logits: Tensor, packed: Tensor) -> Tensor:
    penalty = _setting(packed, 0)
    shrunk = engine.where(logits < 0, logits * penalty, logits / penalty)
    return engine.where(_unpack_bits(packed[:, 1:], logits.shape[1]), shrunk, logits)


def _unpack_bits(words: Tensor, count: int) -> Tensor:
    places = engine.arange(32, dtype=engine.int32, device=words.device)
    return (words[:, :, None] >> places & 1).flatten(1)[:, :count] != 0
