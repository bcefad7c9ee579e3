"""The parameters that chats and plain completions share."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zoo.decoding.defaults import Defaults
from zoo.decoding.sampling import BARRED, Sampling
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch, read_number
from zoo.serve.unsupported import EVERYWHERE
from zoo.tokenizer import Tokenizer

MAX_CHOICES = 128  # of one request: `n` times its prompts
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_BIASES = 1024
MAX_STOP_TOKENS = 256
MAX_SALT_CHARACTERS = 1024
REPEAT_WINDOW = 64  # tokens, as llama.cpp's for its repeat_penalty
MAX_CHARACTERS = 2**19  # of a prompt, unless the context could hold more
CHARACTERS_FOR_A_TOKEN = 32  # far more than any text averages

# The first that is given holds.
_LIMITS = ("max_output_tokens", "max_completion_tokens", "max_tokens", "n_predict")


@dataclass(frozen=True)
class Options:
    sampling: Sampling
    n: int
    stops: tuple[str, ...]
    stop_tokens: frozenset[int]
    keeps_stop: bool
    stream: bool
    include_usage: bool
    continuous_usage: bool
    ignore_eos: bool
    salt: bytes
    shown: Mapping[int, str] = field(default_factory=dict)  # special tokens that a reply spells


def read_options(
    body: Fields, tokenizer: Tokenizer, vocabulary: int, defaults: Defaults
) -> Options:
    body.refuse_all(EVERYWHERE)
    n = body.integer(body.spelling("n", "n_cmpl"), 1, MAX_CHOICES) or 1
    body.refuse("best_of", "Ask for n choices with logprobs, and pick one.", 1, n)
    streaming = body.child("stream_options")
    return Options(
        _read_sampling(body, vocabulary, defaults),
        n,
        stops=defaults.stops if body.table.get("stop") is None else _read_stops(body),
        stop_tokens=_read_stop_tokens(body, vocabulary),
        keeps_stop=body.get("include_stop_str_in_output", bool, False),
        stream=body.get("stream", bool, False),
        include_usage=streaming.get("include_usage", bool, False),
        continuous_usage=streaming.get("continuous_usage_stats", bool, False),
        ignore_eos=body.get("ignore_eos", bool, False),
        salt=_read_salt(body),
        shown={} if body.get("skip_special_tokens", bool, True) else _special_tokens(tokenizer),
    )


def read_limit(body: Fields, least: int) -> int | None:
    """The most tokens that a reply may have. As in llama.cpp, -1 is as many as fit."""
    limits = [(name, body.integer(name, -1)) for name in _LIMITS]
    for name, limit in limits:
        if limit is not None and 0 <= limit < least:
            raise mismatch(name, f"at least {least}, or -1 for all that fit", limit)
    return next((limit for _, limit in limits if limit is not None), None)


def truncated(prompt: list[int], body: Fields, context: int) -> list[int]:
    """As in vLLM, a prompt keeps its end, and -1 keeps what leaves room for the reply."""
    if (count := body.integer("truncate_prompt_tokens", -1)) == 0:
        raise mismatch("truncate_prompt_tokens", "at least 1, or -1 for all that fit", count)
    if count == -1:
        count = max(context - max(read_limit(body, 0) or 1, 1), 1)
    if body.choice("truncation_side", ("left", "right"), "left") == "right":
        return prompt[:count]
    return prompt if count is None else prompt[-count:]


def most_characters(context: int) -> int:
    """Counting the tokens of megabytes would take seconds, and a hundred times their memory."""
    return max(MAX_CHARACTERS, CHARACTERS_FOR_A_TOKEN * context)


def check_characters(count: int, context: int, param: str) -> None:
    if count > (most := most_characters(context)):
        raise ApiError(
            f"This model's maximum context length is {context} tokens. The prompt has {count} "
            f"characters, which is over the limit of {most}. Shorten it.",
            param,
            "context_length_exceeded",
        )


def fit_context(prompt: int, asked: int | None, usual: int | None, context: int, param: str) -> int:
    """The most tokens that may follow the prompt: as `asked`, or else as many as fit of `usual`."""
    max_tokens = None if asked == -1 else asked
    wanted = 1 if max_tokens is None else max_tokens
    if prompt + wanted > context:
        more = f", and up to {max_tokens} more were asked for" if max_tokens else ""
        remedy = f"Ask for at most {context - prompt}" if prompt < context else "Shorten it"
        raise ApiError(
            f"This model's maximum context length is {context} tokens. The prompt has {prompt} "
            f"tokens{more}. {remedy}.",
            param,
            "context_length_exceeded",
        )
    if asked is None and usual:
        return min(usual, context - prompt)
    return context - prompt if max_tokens is None else max_tokens


def _read_sampling(body: Fields, vocabulary: int, defaults: Defaults) -> Sampling:
    top_k, top_p = body.integer("top_k", -1), body.number("top_p", 0, 1)
    penalty = body.spelling("repetition_penalty", "repeat_penalty")
    if (window := body.integer("repeat_last_n", -1)) is None and penalty == "repeat_penalty":
        window = REPEAT_WINDOW
    seed = body.integer("seed", -(2**63), 2**64 - 1)
    return defaults.sampling_with(
        temperature=body.number("temperature", 0, 2),
        top_k=None if top_k is None else max(top_k, 0),
        top_p=None if top_p is None else max(top_p, 1e-30),
        min_p=body.number("min_p", 0, 1),
        seed=None if seed == -1 else seed,  # as in vLLM and llama.cpp
        presence_penalty=body.number("presence_penalty", -2, 2),
        frequency_penalty=body.number("frequency_penalty", -2, 2),
        repetition_penalty=body.number(penalty, 1e-3, 1e3),
        repetition_window=None if window == -1 else window,
        min_tokens=body.integer("min_tokens", 0),
        logit_bias=_read_biases(body, vocabulary),
    )


def _special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {n: text for text, n in tokenizer.added_tokens.items() if not tokenizer.has_text(n)}


def _read_salt(body: Fields) -> bytes:
    salt = body.get("cache_salt", str, "")
    if len(salt) > MAX_SALT_CHARACTERS:
        raise mismatch("cache_salt", f"of at most {MAX_SALT_CHARACTERS} characters", salt)
    if not body.get("cache_prompt", bool, True):
        return secrets.token_bytes(32)
    encoded: bytes = salt.encode(errors="surrogatepass")
    return encoded


def _read_stop_tokens(body: Fields, vocabulary: int) -> frozenset[int]:
    tokens = body.get("stop_token_ids", list, [])
    fit = all(type(token) is int and 0 <= token < vocabulary for token in tokens)
    if not fit or len(tokens) > MAX_STOP_TOKENS:
        wanted = f"up to {MAX_STOP_TOKENS} token ids from 0 to {vocabulary - 1}"
        raise mismatch("stop_token_ids", wanted, tokens)
    return frozenset(tokens)


def _read_stops(body: Fields) -> tuple[str, ...]:
    given = body.table.get("stop")
    stops = [] if given is None else given if isinstance(given, list) else [given]
    fit = all(isinstance(stop, str) and len(stop) <= MAX_STOP_CHARACTERS for stop in stops)
    if not fit or len(stops) > MAX_STOPS:
        wanted = f"a string or up to {MAX_STOPS} of them, of up to {MAX_STOP_CHARACTERS} characters"
        raise mismatch("stop", wanted, given)
    return tuple(filter(None, stops))


def _read_biases(body: Fields, vocabulary: int) -> dict[int, float]:
    given: Any = body.table.get("logit_bias")
    if isinstance(given, list) and all(isinstance(x, list) and len(x) == 2 for x in given):
        given = {str(token): bias for token, bias in given}  # llama.cpp's pairs
    else:
        given = body.get("logit_bias", dict, {})
    if len(given) > MAX_BIASES:
        raise mismatch("logit_bias", f"of at most {MAX_BIASES} tokens", len(given))
    for key in given:
        if not re.fullmatch(r"[0-9]{1,9}", key) or int(key) >= vocabulary:
            raise mismatch("logit_bias", f"keyed by token ids from 0 to {vocabulary - 1}", key)
    return {
        int(key): BARRED if bias is False else read_number(bias, "logit_bias", -100, 100)
        for key, bias in given.items()
    }
