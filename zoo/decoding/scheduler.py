"""Continuous batching: decides which sequences each step reads and decodes, and in which pages."""

import functools
import time
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from engine import Tensor
from zoo.base.errors import NotFiniteError, ZooError
from zoo.decoding.capacity import PAGE, RecentStates
from zoo.decoding.continuation import Continuation
from zoo.decoding.drafts import Drafter
from zoo.decoding.fairness import Queue, most_dispensable, rival
from zoo.decoding.pages import Lease, Pages
from zoo.decoding.runner import MOST_SCORED, OWN, Chunk, Decoded, Place, Row, Runner
from zoo.decoding.sampling import NOT_FINITE, Chooser, Score, read_scores
from zoo.decoding.speculation import Speculation

TURN = 256  # the least tokens that a sequence decodes before it gives way to a client with no slot

# A step waits for masks as long as the last step took, within these seconds.
_LEAST_PATIENCE, _MOST_PATIENCE = 0.002, 0.05


class _Step(NamedTuple):
    rows: list[Continuation | None]  # None for a sequence that has left
    decoded: Decoded


class _Chosen(NamedTuple):
    """On the device."""

    tokens: Tensor
    scores: tuple[Tensor, Tensor, Tensor] | None
    alternatives: list[int | None]

    def read(self) -> tuple[list[int], Sequence[Score | None]]:
        tokens, counts = self.tokens.tolist(), [count or 0 for count in self.alternatives]
        return tokens, read_scores(self.scores, counts) if self.scores else [None] * len(counts)


class Scheduler:
    """Gives out slots as `fairness` says. One thread may use it.

    A sequence that gives way, or that finds no page, gives up its own and waits to be read again.
    The cache holds a whole context, so one sequence always goes on.
    """

    def __init__(self, runner: Runner, drafter: Drafter | None = None) -> None:
        self.runner, self.pages = runner, Pages(runner.capacity.pages, runner.recent)
        self.speculation = Speculation(runner, drafter) if drafter else None
        self.waiting = Queue()
        self.running: list[Continuation] = []  # the oldest first
        self.preemptions = 0
        self._reading: deque[Continuation] = deque()  # those that run, and take turns to be read
        self._ahead: _Step | None = None  # that is under way. A newcomer joins the next.
        self._patience = _LEAST_PATIENCE
        self._outgrows = functools.cache(runner.model.config.outgrows_cache)
        self._gathered: dict[Continuation, Chunk] = {}  # that will be read together

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting)

    def afresh(self) -> "Scheduler":
        """With the same plans, but no sequences and no trust in the caches."""
        return Scheduler(
            self.runner, self.speculation.drafter.afresh() if self.speculation else None
        )

    def add(self, sequence: Continuation) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Continuation) -> None:
        """Frees its slot and its pages, if it has any. It may be added again."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.pages.release(sequence.lease)
            self._leave_step(sequence)
            if self.speculation:
                self.speculation.forget(sequence)
            if sequence in self._reading:
                self._reading.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def step(self) -> list[Continuation]:
        """Reads a chunk's worth of prompts, then decodes a token of each sequence that is read, or
        several if it has a draft.

        Returns the sequences that have new tokens or have finished.
        """
        changed = self._read_prompts()
        self._make_room()
        ready, failed = self._with_masks()
        began = time.perf_counter()
        changed += failed + self._decode(ready)
        self._patience = min(max(time.perf_counter() - began, _LEAST_PATIENCE), _MOST_PATIENCE)
        return changed

    def _read_prompts(self) -> list[Continuation]:
        """Returns those that ask for no more than that."""
        room, finished = self.runner.capacity.chunks[-1], []
        while room > 0:
            self._admit()
            if not self._reading:
                break
            if (sequence := self._reading.popleft()).unread:
                room -= self._gather(sequence, room)
            if sequence.unread:
                self._reading.append(sequence)
            elif not sequence.max_tokens:
                self._read_gathered()
                finished.append(self._finish(sequence, "length"))
        self._read_gathered()
        return finished

    def _admit(self) -> None:
        """A client's prompts are read one by one, so that each can reuse those before it."""
        if not self.waiting:
            return
        sequence = self.waiting.first(self.running, {each.client for each in self._reading})
        if sequence is None:
            return
        if any(_could_reuse(sequence, *each) for each in self._gathered.items()):
            self._read_gathered()
        while (lease := self._lease(sequence)) is None:
            if (loser := rival(sequence, self.running)) is None:
                return
            self._read_gathered()
            self._preempt(loser)
        sequence.lease, sequence.cached = lease, len(lease.digests) * PAGE
        if sequence.reused is None:
            sequence.reused = sequence.cached
        # A turn grows with what was read for it, so that reading again never takes all the time.
        sequence.turn_end = len(sequence.tokens) + max(TURN, sequence.unread // 4)
        sequence.late = 0
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._reading.append(sequence)

    def _lease(self, sequence: Continuation) -> Lease | None:
        if len(self.running) == self.runner.capacity.slots:
            return None
        # A page to spare for each of the others, or the newcomer would soon have to leave again.
        spare = len(self.running)
        regime = self.runner.model.config.cache_regime(len(sequence.tokens))
        salt = regime.to_bytes(8) + sequence.adapter.to_bytes(8) + sequence.salt
        return self.pages.lease(sequence.tokens, sequence.reusable, spare, salt)

    def _preempt(self, sequence: Continuation) -> None:
        self.remove(sequence)
        self.waiting.add(sequence, interrupted=True)
        self.preemptions += 1

    def _leave_step(self, sequence: Continuation) -> None:
        if self._ahead and sequence in (rows := self._ahead.rows):
            rows[rows.index(sequence)] = None

    def _gather(self, sequence: Continuation, room: int) -> int:
        """Adds its next chunk to those that will be read, and returns the room that it takes."""
        runner, tokens, known = self.runner, sequence.tokens, sequence.prompt_scores
        is_scored = known is not None and len(known) < sequence.prompt_length - 1
        wanted = min(sequence.unread, MOST_SCORED) if is_scored else sequence.unread
        size = runner.chunk_size(wanted, room)
        start, end = sequence.cached, sequence.cached + min(size, sequence.unread)
        if is_scored:
            self._read_gathered()
        chunk = Chunk(tokens[start:end], start, len(tokens), self._place(sequence, start, end))
        self._gathered[sequence], sequence.cached = chunk, end
        if is_scored or not runner.capacity.piece:
            features, last = self._read_gathered(), min(end, sequence.prompt_length - 1)
            if features is not None and known is not None and len(known) < last:
                following, count = tokens[start + 1 : last + 1], sequence.alternatives or 0
                scores = runner.score(features, following, count, sequence.adapter)
                known += scores[len(known) - start :]
        return size

    def _read_gathered(self) -> Tensor | None:
        """It comes before any of their pages change hands."""
        gathered, self._gathered = self._gathered, {}
        features = self.runner.prefill(list(gathered.values())) if gathered else None
        for sequence in gathered:
            self.pages.publish(sequence.lease, sequence.tokens, sequence.cached)
        return features

    def _place(self, sequence: Continuation, start: int, end: int) -> Place:
        lease = sequence.lease
        return Place(lease.pages, self.pages.slide(lease, start, end), sequence.adapter)

    def _with_masks(self) -> tuple[list[Continuation], list[Continuation]]:
        """The sequences that can choose a token now, and those whose constraint has failed.

        A slow constraint is waited for once a token, and then holds up only its own sequence.
        """
        reading = {sequence for sequence in self._reading if sequence.unread}
        read = [sequence for sequence in self.running if sequence not in reading]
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
        step, self._ahead, speculation = self._ahead, None, self.speculation
        if not (step and any(step.rows)):
            if not ready:
                return []
            if speculation and (drafts := speculation.propose(ready, self.pages)):
                return self._check(ready, drafts)
            step = _Step(list(ready), self.runner.decode(list(map(self._row, ready))))
        chosen = self._choose(step, [row.chooser if row else None for row in step.rows])
        if self.runner.runs_ahead and not (speculation and speculation.is_likely(ready)):
            self._ahead = self._following(step.rows, ready, chosen.tokens)
        rows, (tokens, scores) = step.rows, chosen.read()
        for row, token, score in zip(rows, tokens, scores, strict=False):
            if row:
                self._append(row, token, score)
        return list(filter(None, rows))

    def _choose(self, step: _Step, choosers: Sequence[Chooser | None]) -> _Chosen:
        tokens = self.runner.choose(step.decoded, choosers)
        counts = [row.alternatives if row else None for row in step.rows]
        is_scored = counts.count(None) < len(counts)
        scores = self.runner.score_choices(step.decoded, tokens) if is_scored else None
        return _Chosen(tokens, scores, counts)

    def _following(
        self, current: Sequence[Continuation | None], ready: Sequence[Continuation], chosen: Tensor
    ) -> _Step | None:
        """Starts the next step before this one's tokens are read, so the device never idles."""
        runner, sources = self.runner, {row: number for number, row in enumerate(current)}
        going = [x for x in ready if x not in sources or x.generated + 1 < x.max_tokens]
        if isinstance(runner.recent, RecentStates) and any(x.chooser.constraint for x in going):
            return None  # A late mask repeats its step, which would update the state twice.
        for sequence in going:
            if (length := len(sequence.tokens) + (sequence in sources)) > runner.capacity.context:
                return None
            if length % PAGE == 1 and not self.pages.extend(sequence.lease, length):
                return None
        rows = [self._row(sequence, sources.get(sequence, OWN)) for sequence in going]
        return _Step(list(going), runner.decode(rows, chosen)) if rows else None

    def _row(self, sequence: Continuation, source: int = OWN) -> Row:
        position = sequence.cached + (source != OWN)
        place = self._place(sequence, position, position + 1)
        return Row(sequence.tokens[-1], position, place, source, sequence.chooser)

    def _check(
        self, ready: Sequence[Continuation], drafts: Mapping[Continuation, list[int]]
    ) -> list[Continuation]:
        """Chooses a token after each start of each draft, just as a plain step would after those
        tokens. A choice counts if the draft was right up to there."""
        assert self.speculation
        owners, choosers = list[Continuation | None](), list[Chooser]()
        for sequence in ready:
            draft = drafts.get(sequence, [])
            owners += [sequence] * (1 + len(draft))
            choosers += accumulate(draft, Chooser.after, initial=sequence.chooser)
        is_cached = not isinstance(self.runner.recent, RecentStates)
        decoded = (self._decode_drafts if is_cached else self._predict_draft)(ready, drafts)
        chosen = zip(*self._choose(_Step(owners, decoded), choosers).read(), strict=False)
        for sequence in ready:
            draft, right = drafts.get(sequence, []), 0
            for guess, (token, score) in zip(
                [*draft, None], list(islice(chosen, 1 + len(draft))), strict=True
            ):
                if not self._append(sequence, token, score, is_cached) or token != guess:
                    break
                right += 1
            self.speculation.note(sequence, len(draft), right)
            if sequence.unread and sequence in self.running:
                self._reading.append(sequence)
        return list(ready)

    def _decode_drafts(
        self, ready: Sequence[Continuation], drafts: Mapping[Continuation, list[int]]
    ) -> Decoded:
        """The keys of a wrong guess are written over before anything reads them."""
        rows = []
        for sequence in ready:
            tokens, start = [sequence.tokens[-1], *drafts.get(sequence, ())], sequence.cached
            place = self._place(sequence, start, start + len(tokens))
            rows += [Row(token, position, place) for position, token in enumerate(tokens, start)]
        return self.runner.decode(rows)

    def _predict_draft(
        self, ready: Sequence[Continuation], drafts: Mapping[Continuation, list[int]]
    ) -> Decoded:
        """A state cannot forget, so the new one is thrown away, and the right tokens read again."""
        (sequence,), recent = ready, self.runner.recent
        assert recent
        tokens, start = [sequence.tokens[-1], *drafts[sequence]], sequence.cached
        place = self._place(sequence, start, start)
        place = place._replace(recent=(place.recent[0], recent.count))
        return self.runner.predict(Chunk(tokens, start, len(sequence.tokens), place))

    def _make_room(self) -> None:
        for sequence in [x for x in self.running if len(x.tokens) > len(x.lease.pages) * PAGE]:
            while sequence not in self.waiting:
                if self.pages.extend(sequence.lease, len(sequence.tokens)):
                    break
                self._preempt(most_dispensable(self.running))

    def _append(
        self, sequence: Continuation, token: int, score: Score | None, is_cached: bool = True
    ) -> bool:
        """Whether the sequence goes on in its slot. `is_cached` is of the token before."""
        try:
            if token == NOT_FINITE:
                raise NotFiniteError(
                    "the model's logits are NaN or infinite. Pass --dtype fp32 or bf16; "
                    "if that does not help, its weights are damaged."
                )
            sequence.chooser.accept(token)
        except ZooError as error:
            self._finish(sequence, "error", error)
            return False
        sequence.tokens.append(token)
        sequence.cached += is_cached
        if score and sequence.alternatives is not None:
            sequence.scores.append(score)
        if is_cached and not sequence.cached % PAGE:
            self.pages.publish(sequence.lease, sequence.tokens, sequence.cached)
        if token in sequence.end_tokens:
            self._finish(sequence, "stop")
        elif sequence.generated == sequence.max_tokens:
            self._finish(sequence, "length")
        elif self._outgrows(len(sequence.tokens)):
            self._preempt(sequence)
        else:
            return True
        return False

    def _finish(
        self, sequence: Continuation, reason: str, error: ZooError | None = None
    ) -> Continuation:
        sequence.finish_reason, sequence.error = reason, error
        self.remove(sequence)
        return sequence


def _could_reuse(sequence: Continuation, other: Continuation, chunk: Chunk) -> bool:
    """Whether the chunk fills a page that the sequence needs too."""
    end = chunk.start - chunk.start % PAGE + PAGE
    return len(sequence.tokens) > end and sequence.tokens[:end] == other.tokens[:end]
