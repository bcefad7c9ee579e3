"""Continuous batching: decides which sequences each step reads and decodes, and in which pages."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from engine import Tensor
from zoo.decoding.pages import Lease, Pages
from zoo.decoding.runner import PAGE, Decoded, Row, Runner
from zoo.decoding.sampling import NOT_FINITE, Chooser, Score, read_scores
from zoo.errors import NotFiniteError, ZooError


@dataclass(eq=False)
class Continuation:
    """A prompt and what has been generated after it."""

    tokens: list[int]
    max_tokens: int
    chooser: Chooser
    end_tokens: Collection[int] = ()
    alternatives: int | None = None  # that each score lists; None asks for no scores
    scores_prompt: bool = False
    scores: list[Score] = field(default_factory=list)  # with the prompt, from its second token
    finish_reason: str | None = None  # "stop" at an end token, "length", or "error"
    error: ZooError | None = None
    reused: int | None = None  # tokens of the prompt that were found in the cache
    cached: int = 0  # tokens whose keys and values the pages hold
    lease: Lease = field(default_factory=Lease)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def unread(self) -> int:
        """The last token is left to a decoding step, so that prefill needs no logits."""
        return len(self.tokens) - 1 - self.cached


class _Step(NamedTuple):
    rows: list[Continuation | None]  # None for a sequence that has left
    decoded: Decoded


class Scheduler:
    """Sequences start in the order in which they came. One thread may use it.

    When pages run out, the youngest sequence gives up its own and waits to be read again. The cache
    holds a whole context, so the oldest always goes on.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, self.pages = runner, Pages(runner.capacity.pages)
        self.waiting: deque[Continuation] = deque()
        self.running: list[Continuation] = []  # the oldest first
        self.preemptions = 0
        self._ahead: _Step | None = None  # that is under way. A newcomer waits for the next.

    def add(self, sequence: Continuation) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Continuation) -> None:
        """Frees its slot and its pages, if it has any."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.pages.release(sequence.lease)
            if self._ahead and sequence in (rows := self._ahead.rows):
                rows[rows.index(sequence)] = None
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def step(self) -> list[Continuation]:
        """Reads a chunk's worth of prompts, then decodes a token of each sequence that is read.

        Returns the sequences that have a new token or have finished.
        """
        budget, changed = self.runner.capacity.chunks[-1], []
        while budget > 0 and (sequence := self._next_to_read()):
            if sequence.unread:
                budget -= self._read(sequence)
            if not sequence.unread and not sequence.max_tokens:
                changed.append(self._finish(sequence, "length"))
        return changed + self._decode()

    def _next_to_read(self) -> Continuation | None:
        """Prompts are read one by one, so that each can reuse those before it."""
        if self.running and self.running[-1].unread:
            return self.running[-1]
        if not self.waiting or len(self.running) == self.runner.capacity.slots:
            return None
        sequence = self.waiting[0]
        reusable = len(sequence.scores) if sequence.scores_prompt else len(sequence.tokens) - 1
        # A page to spare for each of the others, or the newcomer would soon have to leave again.
        lease = self.pages.lease(sequence.tokens, reusable, spare=len(self.running))
        if lease is None:
            return None
        sequence.lease, sequence.cached = lease, len(lease.digests) * PAGE
        if sequence.reused is None:
            sequence.reused = sequence.cached
        self.running.append(self.waiting.popleft())
        return sequence

    def _read(self, sequence: Continuation) -> int:
        """Returns the chunk's size."""
        size, tokens = self.runner.chunk_size(sequence.unread), sequence.tokens
        start, end = sequence.cached, sequence.cached + min(size, sequence.unread)
        features = self.runner.prefill(tokens[start:end], start, sequence.lease.pages)
        if sequence.scores_prompt and (known := len(sequence.scores)) < end:
            following = tokens[start + 1 : end + 1]
            scores = self.runner.score(features, following, sequence.alternatives or 0)
            sequence.scores += scores[known - start :]
        sequence.cached = end
        self.pages.publish(sequence.lease, tokens, end)
        return size

    def _decode(self) -> list[Continuation]:
        self._make_room()
        ready = [sequence for sequence in self.running if not sequence.unread]
        for sequence in ready:
            try:
                sequence.chooser.update_mask()
            except ZooError as error:
                self._finish(sequence, "error", error)
        changed = [sequence for sequence in ready if sequence.finish_reason]
        ready = [sequence for sequence in ready if not sequence.finish_reason]
        step, self._ahead = self._ahead, None
        if not (step and any(step.rows)):
            if not ready:
                return changed
            step = _Step(list(ready), self.runner.decode([_row(sequence) for sequence in ready]))
        choosers = [row.chooser if row else None for row in step.rows]
        chosen = self.runner.choose(step.decoded, choosers)
        counts = [row.alternatives if row else None for row in step.rows]
        is_scored = any(count is not None for count in counts)
        scored = self.runner.score_choices(step.decoded, chosen) if is_scored else None
        if self.runner.runs_ahead and len(ready) == sum(row is not None for row in step.rows):
            self._ahead = self._following(step.rows, chosen)
        tokens = chosen.tolist()
        scores = read_scores(scored, [count or 0 for count in counts]) if scored else []
        for number, row in enumerate(step.rows):
            if row:
                changed.append(row)
                try:
                    self._append(row, tokens[number], scores[number : number + 1])
                except ZooError as error:
                    self._finish(row, "error", error)
        return changed

    def _following(self, rows: Sequence[Continuation | None], chosen: Tensor) -> _Step | None:
        """Starts the next step before this one's tokens are read, so the device never idles."""
        runner = self.runner
        rows = [row if row and row.generated + 1 < row.max_tokens else None for row in rows]
        going = [row for row in rows if row]
        if not going or runner.batch_size(len(going)) < len(chosen):
            return None
        for sequence in going:
            length = len(sequence.tokens) + 1
            if length > runner.capacity.context or not self.pages.extend(sequence.lease, length):
                return None
        return _Step(rows, runner.decode([_row(row, 1) if row else None for row in rows], chosen))

    def _make_room(self) -> None:
        number = 0
        while number < len(self.running):
            sequence = self.running[number]
            if self.pages.extend(sequence.lease, len(sequence.tokens)):
                number += 1
            else:
                self.remove(youngest := self.running[-1])
                self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _append(self, sequence: Continuation, token: int, scores: list[Score]) -> None:
        if token == NOT_FINITE:
            raise NotFiniteError(
                "the model's logits are NaN or infinite. Pass --dtype fp32 or bf16; "
                "if that does not help, its weights are damaged."
            )
        sequence.chooser.accept(token)
        sequence.tokens.append(token)
        sequence.cached += 1
        if sequence.alternatives is not None:
            sequence.scores += scores
        self.pages.publish(sequence.lease, sequence.tokens, sequence.cached)
        if token in sequence.end_tokens:
            self._finish(sequence, "stop")
        elif sequence.generated == sequence.max_tokens:
            self._finish(sequence, "length")

    def _finish(
        self, sequence: Continuation, reason: str, error: ZooError | None = None
    ) -> Continuation:
        sequence.finish_reason, sequence.error = reason, error
        self.remove(sequence)
        return sequence


def _row(sequence: Continuation, ahead: int = 0) -> Row:
    return Row(sequence.tokens[-1], sequence.cached + ahead, sequence.lease.pages)
