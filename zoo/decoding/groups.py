"""Samples groups of replies to prompts, from weights that change between the calls."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zoo.decoding.capacity import Capacity, chunking, computed_dtype, pages_for
from zoo.decoding.continuation import Continuation
from zoo.decoding.rounded import Rounded
from zoo.decoding.runner import Runner
from zoo.decoding.sampling import Chooser, Sampling
from zoo.decoding.scheduler import Scheduler
from zoo.models.decoders.interface import LanguageModel
from zoo.tokenizer import Tokenizer


class Sampled(NamedTuple):
    tokens: list[int]  # With its end, if it has one.
    text: str  # Without.
    is_cut: bool


class GroupSampler:
    """Its plans last from call to call, and it holds no weights in between."""

    def __init__(
        self, model: LanguageModel, tokenizer: Tokenizer, context: int, slots: int
    ) -> None:
        self._tokenizer, self._context = tokenizer, context
        pages, dtype = slots * (pages_for(context) + 1), computed_dtype(model)
        capacity = Capacity(context, pages, slots, *chunking(model), dtype)
        self._rounded = Rounded(model, dtype)
        self._runner = Runner(self._rounded.model, tokenizer.vocabulary, capacity)

    def sample(
        self,
        prompts: Sequence[tuple[list[int], Sequence[str]]],
        size: int,
        max_tokens: int,
        sampling: Sampling,
    ) -> list[Sampled]:
        """`size` replies to each prompt in turn, which comes with any texts that end a reply.

        A group shares its prompt's pages. Those of earlier calls are forgotten.
        """
        scheduler, ends = Scheduler(self._runner), self._tokenizer.end_tokens
        stops: dict[Continuation, Sequence[str]] = {}
        for prompt, texts in prompts:
            limit = min(max_tokens, self._context - len(prompt))
            for _ in range(size):
                sequence = Continuation(list(prompt), limit, Chooser(sampling, len(stops)), ends)
                stops[sequence] = texts
        # The groups' first replies go ahead, so that their prompts are read together.
        slots, sequences = self._runner.capacity.slots, list(stops)
        for number in sorted(range(len(stops)), key=lambda n: (n // slots, n % size > 0)):
            scheduler.add(sequences[number])
        with self._rounded.current():
            self._finish(scheduler, stops)
        return [self._reply(sequence, texts) for sequence, texts in stops.items()]

    def _finish(self, scheduler: Scheduler, stops: Mapping[Continuation, Sequence[str]]) -> None:
        while not scheduler.is_idle:
            for sequence in scheduler.step():
                if sequence.error:
                    raise sequence.error
                if any(
                    stop in self._tail(sequence, len(stop.encode())) for stop in stops[sequence]
                ):
                    sequence.finish_reason = "stop"
                    scheduler.remove(sequence)

    def _tail(self, sequence: Continuation, count: int) -> str:
        return self._tokenizer.decode(sequence.tokens[-min(count + 1, sequence.generated) :])

    def _reply(self, sequence: Continuation, stops: Sequence[str]) -> Sampled:
        tokens = sequence.tokens[sequence.prompt_length :]
        said = tokens[:-1] if tokens[-1] in sequence.end_tokens else tokens
        text = self._tokenizer.decode(said, special=False)
        for stop in stops:
            text = text.partition(stop)[0]
        return Sampled(tokens, text, sequence.finish_reason == "length")
