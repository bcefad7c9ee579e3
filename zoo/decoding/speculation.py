"""Speculative decoding: when to check a draft, and how long a one.

A step on a few rows takes little longer than on one, so it can also choose the tokens that would
follow some guesses. Each is chosen with the settings and random numbers of its own place, so the
reply is the one that plain decoding gives.
"""

from collections.abc import Sequence

from zoo.decoding.capacity import RecentStates
from zoo.decoding.continuation import Continuation
from zoo.decoding.drafts import Drafter
from zoo.decoding.pages import Pages
from zoo.decoding.runner import Runner
from zoo.models.decoders.interface import LanguageModel
from zoo.quantize.models import packed_matrices

_DEPTHS = (1, 3, 7, 15)  # with its last token, a sequence's rows then fill a batch
_LEAST_GAIN = 1.1  # in the estimated speed

# As shares of a step on one row: a further row, and the wait for the host on a GPU.
_GPU_ROW, _CPU_ROW, _QUANTIZED_CPU_ROW, _STALL = 0.02, 0.08, 0.2, 0.3


def drafted_rows(model: LanguageModel, slots: int) -> int:
    """For `Capacity.drafted`. Beyond them, a step is no longer bound by reading the weights."""
    return (_DEPTHS[-1] + 1) * (1 if model.device.type == "cpu" else min(slots, 4))


class Speculation:
    def __init__(self, runner: Runner, drafter: Drafter) -> None:
        self.drafter, self._runner, model = drafter, runner, runner.model
        self.guessed = self.right = 0  # tokens, in all
        self._has_states = isinstance(runner.recent, RecentStates)
        on_cpu = _QUANTIZED_CPU_ROW if packed_matrices(model) else _CPU_ROW
        self._row_cost = on_cpu if model.device.type == "cpu" else _GPU_ROW

    def is_likely(self, ready: Sequence[Continuation]) -> bool:
        """Whether the next step may have a draft, and so must wait for this one's tokens."""
        return bool(self._depths(ready))

    def propose(self, ready: Sequence[Continuation], pages: Pages) -> dict[Continuation, list[int]]:
        """Those that get a draft also get the pages for it."""
        depths = self._depths(ready).items()
        counts = {x: count for x, count in depths if pages.extend(x.lease, len(x.tokens) + count)}
        return self.drafter.propose(counts) if counts else {}

    def note(self, sequence: Continuation, guessed: int, right: int) -> None:
        self.guessed, self.right = self.guessed + guessed, self.right + right
        self.drafter.note(sequence, guessed, right)

    def forget(self, sequence: Continuation) -> None:
        self.drafter.forget(sequence)

    def _depths(self, ready: Sequence[Continuation]) -> dict[Continuation, int]:
        """A constraint cannot take a token back, so it gets no draft."""
        most = 1 if self._has_states else self.drafter.most_sequences or len(ready)
        rows = self._runner.capacity.drafted // len(ready)
        if rows < 2 or len(ready) > most:
            return {}
        free = (sequence for sequence in ready if not sequence.chooser.constraint)
        depths = {x: self._best_depth(self.drafter.chance(x), rows, len(ready)) for x in free}
        return {x: count for x, depth in depths.items() if (count := self._fitted(x, depth))}

    def _best_depth(self, chance: float, rows: int, sequences: int) -> int:
        """Of those that fit so many rows, or 0 if none repays its cost."""
        row = self._row_cost * sequences / (1 + self._row_cost * (sequences - 1))
        fixed = 1 + _STALL * self._runner.runs_ahead

        def speed(depth: int) -> float:
            checking = 2 * (fixed + row * _DEPTHS[-1]) if self._has_states else fixed + row * depth
            return (
                (1 - chance ** (depth + 1)) / (1 - chance) / (checking + self.drafter.cost * depth)
            )

        best = max((depth for depth in _DEPTHS if depth < rows), key=speed) if chance else 0
        return best if best and speed(best) >= _LEAST_GAIN else 0

    def _fitted(self, sequence: Continuation, depth: int) -> int:
        """A draft ends where the sequence must, or must be read again."""
        length, config = len(sequence.tokens), self._runner.model.config
        room = self._runner.capacity.context - length, sequence.max_tokens - sequence.generated - 1
        depth = max(min(depth, *room), 0)
        return next((n for n in range(depth) if config.outgrows_cache(length + n + 1)), depth)
