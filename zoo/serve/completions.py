"""POST /v1/completions."""

import codecs
from dataclasses import dataclass
from typing import Any

from zoo.decoding.sampling import MAX_ALTERNATIVES, Score
from zoo.errors import ZooError
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch
from zoo.serve.job import Job, Json, Served, finite
from zoo.serve.options import MAX_CHOICES, check_characters, fit_context, read_options
from zoo.serve.reply import Delta

DEFAULT_TOKENS = 16  # as OpenAI's


@dataclass(frozen=True)
class _Prompt:
    text: str
    tokens: list[int]
    implied: int = 0  # leading tokens that the text does not spell


class CompletionJob(Job):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Fields, served: Served) -> None:
        super().__init__(served, read_options(body, served.vocabulary))
        body.refuse("suffix", "The model only continues a text.", "")
        body.refuse("best_of", "Ask for n choices with logprobs, and pick one.", 1, self.options.n)
        body.refuse("response_format", "Use /v1/chat/completions.", {"type": "text"})
        self._echo = body.get("echo", bool, False)
        asked = body.integer("max_tokens", 0)
        if (alternatives := body.integer("logprobs", 0, MAX_ALTERNATIVES)) is not None:
            served.spelling.load("logprobs")
        self._prompts = _read_prompts(body, served, MAX_CHOICES // self.options.n)
        self._opened: set[int] = set()
        for prompt in self._prompts:
            room = fit_context(len(prompt.tokens), asked, served.context, "prompt")
            max_tokens = min(room, DEFAULT_TOKENS) if asked is None else room
            scores_prompt = self._echo and alternatives is not None
            self.add_replies(prompt.tokens, max_tokens, alternatives, scores_prompt)

    def choice(self, delta: Delta) -> Json:
        prompt = self._prompts[delta.index // self.options.n]
        sequence = self.replies[delta.index].sequence
        echoes = self._echo and delta.index not in self._opened
        self._opened.add(delta.index)
        logprobs = None
        if sequence.alternatives is not None:
            rows: list[tuple[int, int, Score | None]] = []
            if echoes:  # Nothing predicts the first token.
                scores = [None, *sequence.scores[: len(prompt.tokens) - 1]]
                rows += zip(prompt.tokens, self._offsets(prompt), scores, strict=True)
            rows += [(token, len(prompt.text) + at, score) for token, at, score in delta.scored]
            logprobs = self._logprobs(rows)
        return {
            "index": delta.index,
            "text": prompt.text + delta.text if echoes else delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    def chunk_choices(self, delta: Delta) -> list[Json]:
        return [self.choice(delta)]

    def _offsets(self, prompt: _Prompt) -> list[int]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offsets, offset = [0] * prompt.implied, 0
        for token in prompt.tokens[prompt.implied :]:
            offsets.append(min(offset, len(prompt.text)))
            offset += len(decoder.decode(self.served.spelling.spell(token)[1]))
        return offsets

    def _logprobs(self, rows: list[tuple[int, int, Score | None]]) -> Json:
        def name(token: int) -> str:
            return self.served.spelling.spell(token)[0]

        def likeliest(token: int, score: Score) -> dict[str, float]:
            table: dict[str, float] = {}
            for each, logprob in (*score.alternatives, (token, score.logprob)):
                table.setdefault(name(each), finite(logprob))
            return table

        return {
            "tokens": [name(token) for token, _, _ in rows],
            "token_logprobs": [score and finite(score.logprob) for _, _, score in rows],
            "top_logprobs": [score and likeliest(token, score) for token, _, score in rows],
            "text_offset": [offset for _, offset, _ in rows],
        }


def _read_prompts(body: Fields, served: Served, most: int) -> list[_Prompt]:
    given = body.require("prompt") if "prompt" not in body.table else body.table["prompt"]
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else ["" if given is None else given]
    if len(prompts) > most:
        raise ApiError(
            f"n times the number of prompts is over the limit of {MAX_CHOICES}. Send fewer.",
            "prompt",
        )
    return [_read_prompt(prompt, served) for prompt in prompts]


def _read_prompt(given: Any, served: Served) -> _Prompt:
    tokenizer = served.tokenizer
    if isinstance(given, str):
        check_characters(len(given), served.context, "prompt")
        try:  # With no start token, a text begins where another has ended.
            tokens = tokenizer.encode(given) or [tokenizer.end_token]
        except ZooError as error:
            raise ApiError(f"prompt: {error}", "prompt") from error
        first = tokenizer.decode(tokens[:1])
        is_implied = not given or (
            tokens[0] == tokenizer.start_token and not given.startswith(first)
        )
        return _Prompt(given, tokens, int(is_implied))
    if not isinstance(given, list) or not given:
        raise mismatch("prompt", "a string, an array of token ids, or an array of those", given)
    for token in given:
        if type(token) is not int or not 0 <= token < served.vocabulary:
            raise mismatch("prompt", f"of token ids from 0 to {served.vocabulary - 1}", token)
    return _Prompt(tokenizer.decode(given), given)
