"""Continuous batching: decides which sequences each step reads and decodes, and in which pages."""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from engine import Tensor
from zoo.decoding.capacity import PAGE, RecentStates
from zoo.decoding.continuation import Continuation
from zoo.decoding.fairness import Queue, most_dispensable, rival
from zoo.decoding.pages import Lease, Pages
from zoo.decoding.runner import Decoded, Row, Runner
from zoo.decoding.sampling import NOT_FINITE, Score, read_scores
from zoo.errors import NotFiniteError, ZooError

TURN = 256  # the least tokens that a sequence decodes before it gives way to a client with no slot

# A step waits for masks as long as the last step took, within these seconds.
_LEAST_PATIENCE, _MOST_PATIENCE = 0.002, 0.05


class _Step(NamedTuple):
    rows: list[Continuation | None]  # None for a sequence that has left
    decoded: Decoded


class Scheduler:
    """Gives out slots as `fairness` says. One thread may use it.

    A sequence that gives way, or that finds no page, gives up its own and waits to be read again.
    The cache holds a whole context, so one sequence always goes on.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, self.pages = runner, Pages(runner.capacity.pages, runner.recent)
        self.waiting = Queue()
        self.running: list[Continuation] = []  # the oldest first
        self.preemptions = 0
        self._reading: deque[Continuation] = deque()  # those that run, and take turns to be read
        self._ahead: _Step | None = None  # that is under way. A newcomer waits for the next.
        self._patience = _LEAST_PATIENCE

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting)

    def add(self, sequence: Continuation) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Continuation) -> None:
        """Frees its slot and its pages, if it has any. It may be added again."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.pages.release(sequence.lease)
            self._leave_step(sequence)
            if sequence in self._reading:
                self._reading.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def step(self) -> list[Continuation]:
        """Reads a chunk's worth of prompts, then decodes a token of each sequence that is read.

        Returns the sequences that have a new token or have finished.
        """
        budget, changed = self.runner.capacity.chunks[-1], []
        while budget > 0:
            self._admit()
            if not self._reading:
                break
            if (sequence := self._reading.popleft()).unread:
                budget -= self._read(sequence)
            if sequence.unread:
                self._reading.append(sequence)
            elif not sequence.max_tokens:
                changed.append(self._finish(sequence, "length"))
        self._reread_outgrown()
        self._make_room()
        ready, failed = self._with_masks()
        began = time.perf_counter()
        changed += failed + self._decode(ready)
        self._patience = min(max(time.perf_counter() - began, _LEAST_PATIENCE), _MOST_PATIENCE)
        return changed

    def _admit(self) -> None:
        """A client's prompts are read one by one, so that each can reuse those before it."""
        if not self.waiting:
            return
        sequence = self.waiting.first(self.running, {each.client for each in self._reading})
        if sequence is None:
            return
        while (lease := self._lease(sequence)) is None:
            if (loser := rival(sequence, self.running)) is None:
                return
            self._preempt(loser)
        sequence.lease, sequence.cached = lease, len(lease.digests) * PAGE
        if sequence.reused is None:
            sequence.reused = sequence.cached
        # A turn grows with what was read for it, so that reading again never takes all the time.
        sequence.turn_end = len(sequence.tokens) + max(TURN, sequence.unread // 4)
        sequence.late, sequence.read_length = 0, len(sequence.tokens)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._reading.append(sequence)

    def _lease(self, sequence: Continuation) -> Lease | None:
        if len(self.running) == self.runner.capacity.slots:
            return None
        # A page to spare for each of the others, or the newcomer would soon have to leave again.
        spare = len(self.running)
        regime = self.runner.model.config.cache_regime(len(sequence.tokens))
        salt = regime.to_bytes(8) + sequence.salt
        return self.pages.lease(sequence.tokens, sequence.reusable, spare, salt)

    def _preempt(self, sequence: Continuation) -> None:
        self.remove(sequence)
        self.waiting.add(sequence, interrupted=True)
        self.preemptions += 1

    def _leave_step(self, sequence: Continuation) -> None:
        if self._ahead and sequence in (rows := self._ahead.rows):
            rows[rows.index(sequence)] = None

    def _read(self, sequence: Continuation) -> int:
        """Returns the chunk's size."""
        size, tokens = self.runner.chunk_size(sequence.unread), sequence.tokens
        start, end = sequence.cached, sequence.cached + min(size, sequence.unread)
        tables = sequence.lease.pages, self.pages.slide(sequence.lease, start, end)
        features = self.runner.prefill(tokens[start:end], start, len(tokens), *tables)
        known, last = sequence.prompt_scores, min(end, sequence.prompt_length - 1)
        if known is not None and len(known) < last:
            following = tokens[start + 1 : last + 1]
            scores = self.runner.score(features, following, sequence.alternatives or 0)
            known += scores[len(known) - start :]
        sequence.cached = end
        self.pages.publish(sequence.lease, tokens, end)
        return size

    def _with_masks(self) -> tuple[list[Continuation], list[Continuation]]:
        """The sequences that can choose a token now, and those whose constraint has failed.

        A slow constraint is waited for once a token, and then holds up only its own sequence.
        """
        read = [sequence for sequence in self.running if not sequence.unread]
        if not (constrained := [sequence for sequence in read if sequence.chooser.constraint]):
            return read, []
        deadline, failed = time.perf_counter() + self._patience, []
        is_idle = not self._reading and all(sequence.is_late for sequence in read)
        for sequence in constrained:
            waits = is_idle or not sequence.is_late
            seconds = max(deadline - time.perf_counter(), 0) if waits else 0
            try:
                sequence.is_late = not sequence.chooser.update_mask(seconds)
            except ZooError as error:
                failed.append(self._finish(sequence, "error", error))
            if sequence.is_late:
                sequence.late += 1
                self._leave_step(sequence)
        return [each for each in read if not (each.is_late or each.finish_reason)], failed

    def _decode(self, ready: list[Continuation]) -> list[Continuation]:
        step, self._ahead, changed = self._ahead, None, list[Continuation]()
        if not (step and any(step.rows)):
            if not ready:
                return changed
            step = _Step(list(ready), self.runner.decode(list(map(self._row, ready))))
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
        if isinstance(runner.recent, RecentStates) and any(x.chooser.constraint for x in going):
            return None  # A late mask repeats its step, which would update the state twice.
        for sequence in going:
            length = len(sequence.tokens) + 1
            if length > runner.capacity.context or not self.pages.extend(sequence.lease, length):
                return None
        return _Step(
            rows, runner.decode([self._row(row, 1) if row else None for row in rows], chosen)
        )

    def _row(self, sequence: Continuation, ahead: int = 0) -> Row:
        lease, position = sequence.lease, sequence.cached + ahead
        recent = self.pages.slide(lease, position, position + 1)
        return Row(sequence.tokens[-1], position, lease.pages, recent)

    def _reread_outgrown(self) -> None:
        for sequence in list(self.running):
            length = len(sequence.tokens)
            if length > sequence.read_length and self.runner.model.config.outgrows_cache(length):
                self._preempt(sequence)

    def _make_room(self) -> None:
        for sequence in list(self.running):
            while sequence not in self.waiting:
                if self.pages.extend(sequence.lease, len(sequence.tokens)):
                    break
                self._preempt(most_dispensable(self.running))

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
