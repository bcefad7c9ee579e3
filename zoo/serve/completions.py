"""POST /v1/completions."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from zoo.base.errors import ZooError
from zoo.decoding.sampling import MAX_ALTERNATIVES, Score
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch
from zoo.serve.formats import compile_format, read_format
from zoo.serve.job import ChoicesJob, Json, finite
from zoo.serve.options import (
    MAX_CHOICES,
    check_characters,
    fit_context,
    most_characters,
    read_limit,
    truncated,
)
from zoo.serve.reply import Delta
from zoo.serve.served import Served
from zoo.serve.tokenizing import read_tokens
from zoo.serve.unsupported import IN_COMPLETIONS

DEFAULT_TOKENS = 16  # as OpenAI's


@dataclass(frozen=True)
class _Prompt:
    text: str  # empty if it came as tokens, and the response will not need it
    tokens: list[int]
    implied: int = 0  # leading tokens that the text does not spell


class CompletionJob(ChoicesJob):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Fields, served: Served, client: bytes) -> None:
        super().__init__(body, served, client)
        body.refuse_all(IN_COMPLETIONS)
        self._echo = body.get("echo", bool, False)
        self._opened: set[int] = set()
        self._prompts: list[_Prompt] = []
        alternatives = body.integer("logprobs", 0, MAX_ALTERNATIVES)
        scores_prompt = self._echo and alternatives is not None
        asked, usual = read_limit(body, 0), served.defaults.max_tokens or DEFAULT_TOKENS
        grammar = compile_format(read_format(body), self)
        needs_text = self._echo or alternatives is not None
        for prompt in _read_prompts(body, served, MAX_CHOICES // self.options.n):
            if needs_text and not prompt.text and not prompt.implied:
                prompt = _Prompt(served.tokenizer.decode(prompt.tokens), prompt.tokens)
            max_tokens = fit_context(len(prompt.tokens), asked, usual, served.context, "prompt")
            self._prompts.append(prompt)
            self.add_replies(prompt.tokens, max_tokens, alternatives, grammar, scores_prompt)

    def choice(self, delta: Delta) -> Json:
        prompt = self._prompts[delta.index // self.options.n]
        sequence = self.replies[delta.index].sequence
        echoes = self._echo and delta.index not in self._opened
        self._opened.add(delta.index)
        is_scored = sequence.alternatives is not None
        return {
            "index": delta.index,
            "text": prompt.text + delta.text if echoes else delta.text,
            "logprobs": self._logprobs(prompt, delta, echoes) if is_scored else None,
            "finish_reason": delta.finish_reason,
        }

    def chunk_choices(self, delta: Delta) -> list[Json]:
        return [self.choice(delta)]

    def _offsets(self, prompt: _Prompt) -> Iterator[int]:
        decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
        yield from repeat(0, prompt.implied)
        for token in prompt.tokens[prompt.implied :]:
            yield min(offset, len(prompt.text))
            offset += len(decoder.decode(self.served.spelling.spell(token)[1]))

    def _logprobs(self, prompt: _Prompt, delta: Delta, echoes: bool) -> Json:
        def rows() -> Iterator[tuple[int, Score | None]]:
            if echoes:  # Nothing predicts the first token.
                scores = self.replies[delta.index].sequence.prompt_scores or ()
                yield from zip(prompt.tokens, [None, *scores], strict=True)
            yield from ((token, score) for token, _, score in delta.scored)

        def name(token: int) -> str:
            return self.served.spelling.spell(token)[0]

        def likeliest(token: int, score: Score) -> dict[str, float]:
            table: dict[str, float] = {}
            for each, logprob in (*score.alternatives, (token, score.logprob)):
                table.setdefault(name(each), finite(logprob))
            return table

        offsets = (len(prompt.text) + each.offset for each in delta.scored)
        return {
            "tokens": (name(token) for token, _ in rows()),
            "token_logprobs": (score and finite(score.logprob) for _, score in rows()),
            "top_logprobs": (score and likeliest(token, score) for token, score in rows()),
            "text_offset": chain(self._offsets(prompt) if echoes else (), offsets),
        }


def _read_prompts(body: Fields, served: Served, most: int) -> Iterator[_Prompt]:
    given = body.require("prompt") if "prompt" not in body.table else body.table["prompt"]
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else ["" if given is None else given]
    if len(prompts) > most:
        raise ApiError(
            f"n times the number of prompts is over the limit of {MAX_CHOICES}. Send fewer.",
            "prompt",
        )
    adds_special = body.get("add_special_tokens", bool, True)
    for each in prompts:
        prompt = _read_prompt(each, served, adds_special)
        kept = truncated(prompt.tokens, body, served.context)
        yield prompt if kept == prompt.tokens else _Prompt("", kept)


def _read_prompt(given: Any, served: Served, adds_special: bool) -> _Prompt:
    tokenizer = served.tokenizer
    if isinstance(given, str):
        check_characters(len(given), served.context, "prompt")
        try:  # With no start token, a text begins where another has ended.
            tokens = tokenizer.encode(given, start=adds_special) or [tokenizer.end_token]
        except ZooError as error:
            raise ApiError(f"prompt: {error}", "prompt") from error
        first = tokenizer.decode(tokens[:1])
        is_implied = not given or (
            tokens[0] == tokenizer.start_token and not given.startswith(first)
        )
        return _Prompt(given, tokens, int(is_implied))
    if not isinstance(given, list) or not given:
        raise mismatch("prompt", "a string, an array of token ids, or an array of those", given)
    if len(given) > most_characters(served.context):  # before millions are checked
        fit_context(len(given), 0, None, served.context, "prompt")
    return _Prompt("", read_tokens(given, served.vocabulary, "prompt"))
