"""Guesses at a sequence's next tokens: from its own earlier text, or by a smaller model.

A guess changes no result, only how many tokens a step gives; see `speculation`.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Final, Literal, Protocol

from engine import nn
from zoo.base.errors import ZooError
from zoo.decoding.capacity import PAGE, Capacity, RecentStates, chunking
from zoo.decoding.continuation import Continuation
from zoo.decoding.pages import Lease, Pages
from zoo.decoding.runner import Chunk, Place, Row, Runner
from zoo.models.decoders.interface import LanguageModel

LOOKUP: Final = "lookup"
Draft = LanguageModel | Literal["lookup"]

_MEMORY = 0.95  # the weight that a guess keeps with each later one
_KEY = 2  # last tokens, by which an earlier place is found
_PLACES = 8  # the latest with those tokens, that are compared
_LONG = 16  # tokens, beyond which a match is no more promising
_LEAST_GPU_COST = 0.15  # of a small model's step beside a large one's: launches do not shrink
_HOPELESS_COST = 0.55  # from which even good guesses do not pay

log = logging.getLogger(__name__)


@dataclass
class Acceptance:
    """Of a sequence's latest guesses."""

    right: float = 0.0
    wrong: float = 0.0

    def note(self, right: bool | None) -> None:
        """None only lets the past fade."""
        self.right = self.right * _MEMORY + (right is True)
        self.wrong = self.wrong * _MEMORY + (right is False)

    def chance(self, right: float, wrong: float) -> float:
        """After as many more of each."""
        return (self.right + right) / (self.right + right + self.wrong + wrong)


class Drafter(Protocol):
    cost: float  # of a guess, as a share of the main model's step
    most_sequences: int | None  # that it can guess for at once

    def chance(self, sequence: Continuation) -> float:
        """That a guess is right if those before it are."""

    def propose(self, counts: Mapping[Continuation, int]) -> dict[Continuation, list[int]]:
        """Up to so many guesses for each."""

    def note(self, sequence: Continuation, guessed: int, right: int) -> None: ...

    def forget(self, sequence: Continuation) -> None: ...

    def compile(self) -> None: ...

    def afresh(self) -> "Drafter": ...


@dataclass
class _Index:
    """Where a sequence's end has come before."""

    seen: int = 0  # tokens
    ends: dict[tuple[int, ...], list[int]] = field(default_factory=dict)  # of each `_KEY` tokens
    source: int = 0  # the place of the token that came next there
    matched: int = 0  # tokens before it
    acceptance: Acceptance = field(default_factory=Acceptance)

    def update(self, tokens: list[int], prompt: int) -> None:
        """It learns its acceptance rate from every token of the reply, asked or not."""
        for end in range(self.seen + 1, len(tokens) + 1):
            is_right = self.matched > 0 and tokens[self.source] == tokens[end - 1]
            if self.matched:
                self.acceptance.note(is_right)
            places = self.ends.setdefault(tuple(tokens[max(end - _KEY, 0) : end]), [])
            self.source, self.matched = self.source + 1, (self.matched + 1) * is_right
            if end >= prompt and self.matched < _LONG:
                for place in places[-_PLACES:]:
                    if (length := _common(tokens, place, end)) > self.matched:
                        self.source, self.matched = place, length
            places.append(end)
        self.seen = len(tokens)


def _common(tokens: list[int], first: int, second: int) -> int:
    """How many tokens before two places are the same."""
    most = min(first, _LONG)
    return next((n for n in range(most) if tokens[first - 1 - n] != tokens[second - 1 - n]), most)


class Lookup:
    """Guesses that the text goes on as it did where its last tokens came before."""

    cost = 0.0
    most_sequences: int | None = None

    def __init__(self) -> None:
        self._indices: dict[Continuation, _Index] = {}

    def chance(self, sequence: Continuation) -> float:
        index = self._indices.get(sequence) or self._indices.setdefault(sequence, _Index())
        index.update(sequence.tokens, sequence.prompt_length)
        return index.acceptance.chance(min(index.matched, _LONG), 4) if index.matched else 0.0

    def propose(self, counts: Mapping[Continuation, int]) -> dict[Continuation, list[int]]:
        """A text that runs into its own guesses repeats."""
        found = {x: x.tokens[self._indices[x].source :][:count] for x, count in counts.items()}
        return {x: (found[x] * count)[:count] for x, count in counts.items()}

    def note(self, sequence: Continuation, guessed: int, right: int) -> None:
        """The tokens tell it."""

    def forget(self, sequence: Continuation) -> None:
        self._indices.pop(sequence, None)

    def compile(self) -> None:
        """It has no plans."""

    def afresh(self) -> "Lookup":
        return Lookup()


@dataclass
class _Shadow:
    """A sequence in the small model's cache."""

    lease: Lease | None = None
    cached: int = 0
    acceptance: Acceptance = field(default_factory=Acceptance)


class SmallModel:
    """It draws with the random numbers that the main model will use, so they often agree.

    It has a cache of its own, and reads a sequence only when it is asked to guess.
    """

    def __init__(self, runner: Runner, cost: float) -> None:
        self.runner, self.cost = runner, cost
        self._pages = Pages(runner.capacity.pages, runner.recent)
        self._shadows: dict[Continuation, _Shadow] = {}
        self._has_states = isinstance(runner.recent, RecentStates)
        self.most_sequences = 1 if self._has_states else None  # There is one spare state.

    def chance(self, sequence: Continuation) -> float:
        """A low acceptance rate fades, so that it tries again some time."""
        acceptance = self._shadows.setdefault(sequence, _Shadow()).acceptance
        acceptance.note(None)
        return acceptance.chance(1.6, 0.4)

    def propose(self, counts: Mapping[Continuation, int]) -> dict[Continuation, list[int]]:
        runner = self.runner
        counts = {x: count for x, count in counts.items() if self._catch_up(x, count)}
        rows, choosers, lasts = [], [], {}
        for sequence, count in counts.items():
            shadow, end = self._shadows[sequence], len(sequence.tokens)
            place = self._place(
                shadow, shadow.cached, shadow.cached if self._has_states else end + count - 1
            )
            if runner.recent and self._has_states:
                place = place._replace(recent=(place.recent[0], runner.recent.count))
            for position, token in enumerate(
                self._known(sequence, shadow.cached, end), shadow.cached
            ):
                rows.append(Row(token, position, place))
                choosers.append(sequence.chooser)
            lasts[sequence] = len(rows) - 1
        steps, chosen = [], None
        while lasts:
            chosen = runner.choose(runner.decode(rows, chosen), choosers)
            steps.append((lasts, chosen))
            going = {x: number for x, number in lasts.items() if len(steps) < counts[x]}
            rows = [self._after(rows[number], number) for number in going.values()]
            choosers = [choosers[number].after(None) for number in going.values()]
            lasts = {sequence: number for number, sequence in enumerate(going)}
        drafts: dict[Continuation, list[int]] = {sequence: [] for sequence in counts}
        for numbers, tokens in ((numbers, chosen.tolist()) for numbers, chosen in steps):
            for sequence, number in numbers.items():
                drafts[sequence].append(max(tokens[number], 0))
        return drafts

    def note(self, sequence: Continuation, guessed: int, right: int) -> None:
        if not guessed or (shadow := self._shadows.get(sequence)) is None or not shadow.lease:
            return
        for number in range(min(right + 1, guessed)):
            shadow.acceptance.note(number < right)
        if not self._has_states:  # It has not read its last guess.
            shadow.cached = len(sequence.tokens) - 1 - (right == guessed)
            self._pages.publish(shadow.lease, sequence.tokens, shadow.cached)

    def forget(self, sequence: Continuation) -> None:
        if (shadow := self._shadows.pop(sequence, None)) and shadow.lease:
            self._pages.release(shadow.lease)

    def compile(self) -> None:
        self.runner.compile()

    def afresh(self) -> "SmallModel":
        return SmallModel(self.runner, self.cost)

    def _catch_up(self, sequence: Continuation, count: int) -> bool:
        """Reads at most one chunk. Returns whether it can now guess so many tokens."""
        shadow, tokens, capacity = self._shadows[sequence], sequence.tokens, self.runner.capacity
        if len(tokens) + count > capacity.context:
            return False
        if not shadow.lease:
            shadow.lease = self._pages.lease(tokens, len(tokens) - 1, salt=sequence.salt)
            shadow.cached = len(shadow.lease.digests) * PAGE if shadow.lease else 0
        if not shadow.lease or not self._pages.extend(shadow.lease, len(tokens) + count):
            return False
        start, slack = shadow.cached, 0 if self._has_states else 1  # A row can take one more.
        if (unread := len(tokens) - 1 - start) > slack:
            end = start + min(unread, self.runner.chunk_size(unread, capacity.chunks[-1]))
            place = self._place(shadow, start, end)
            self.runner.prefill(
                [Chunk(self._known(sequence, start, end), start, len(tokens), place)]
            )
            self._pages.publish(shadow.lease, tokens, end)
            shadow.cached = end
        return len(tokens) - 1 - shadow.cached <= slack

    def _place(self, shadow: _Shadow, start: int, end: int) -> Place:
        assert shadow.lease
        return Place(shadow.lease.pages, self._pages.slide(shadow.lease, start, end))

    def _after(self, row: Row, source: int) -> Row:
        place = row.place
        if self._has_states:
            place = place._replace(recent=(place.recent[1],) * 2)
        return Row(0, row.position + 1, place, source)

    def _known(self, sequence: Continuation, start: int, end: int) -> list[int]:
        """A prompt may use the rows that pad the main model's embedding."""
        last = self.runner.vocabulary - 1
        return [min(token, last) for token in sequence.tokens[start:end]]


def drafter_for(draft: Draft | None, main: Runner) -> Drafter | None:
    if draft is None or draft == LOOKUP:
        return Lookup() if draft else None
    if not isinstance(draft, LanguageModel):
        raise ZooError(f"a draft is {LOOKUP!r} or a language model, not {draft!r}.")
    if draft.config.vocabulary < main.vocabulary or draft.device != main.model.device:
        raise ZooError(
            f"the draft model has {draft.config.vocabulary:,} tokens and is on {draft.device}, but "
            f"the main one has {main.vocabulary:,} and is on {main.model.device}. Take a smaller "
            "model of the same family, or pass --draft lookup."
        )
    least = 0 if draft.device.type == "cpu" else _LEAST_GPU_COST
    if (share := _nbytes(draft) / _nbytes(main.model)) > _HOPELESS_COST:
        log.warning(
            f"The draft model takes {share:.0%} of the main one's memory, so it will seldom be "
            "worth asking. Take a smaller one, or pass --draft lookup."
        )
    runner = Runner(draft, main.vocabulary, capacity_for(draft, main.capacity))
    return SmallModel(runner, max(share, least))


def capacity_for(draft: LanguageModel, main: Capacity) -> Capacity:
    chunks, piece = (main.chunks, None) if main.piece is None else chunking(draft, main.dtype)
    context = min(main.context, draft.config.context)
    return replace(main, context=context, chunks=chunks, piece=piece)


def _nbytes(model: nn.Module) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
