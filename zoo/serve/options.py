"""The parameters that chats and plain completions share."""

import re
from dataclasses import dataclass

from zoo.decoding.sampling import Sampling
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch, read_number

MAX_CHOICES = 128  # of one request: `n` times its prompts
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_BIASES = 1024
MAX_CHARACTERS = 2**19  # of a prompt, unless the context could hold more
CHARACTERS_FOR_A_TOKEN = 32  # far more than any text averages


@dataclass(frozen=True)
class Options:
    sampling: Sampling
    n: int
    stops: tuple[str, ...]
    stream: bool
    include_usage: bool
    ignore_eos: bool


def read_options(body: Fields, vocabulary: int) -> Options:
    body.get("model", str)  # Any name will do, so that a program needs only a new base URL.
    sampling = Sampling(
        temperature=body.number("temperature", 1.0, 0, 2),
        top_k=max(body.integer("top_k", -1) or 0, 0) or None,
        top_p=max(body.number("top_p", 1.0, 0, 1), 1e-30),
        seed=body.integer("seed", -(2**63), 2**64 - 1),
        presence_penalty=body.number("presence_penalty", 0.0, -2, 2),
        frequency_penalty=body.number("frequency_penalty", 0.0, -2, 2),
        logit_bias=_read_biases(body, vocabulary),
    )
    return Options(
        sampling,
        n=body.integer("n", 1, MAX_CHOICES) or 1,
        stops=_read_stops(body),
        stream=body.get("stream", bool, False),
        include_usage=body.child("stream_options").get("include_usage", bool, False),
        ignore_eos=body.get("ignore_eos", bool, False),
    )


def check_characters(count: int, context: int, param: str) -> None:
    """Counting the tokens of megabytes would take seconds, and a hundred times their memory."""
    if count > (most := max(MAX_CHARACTERS, CHARACTERS_FOR_A_TOKEN * context)):
        raise ApiError(
            f"This model's maximum context length is {context} tokens. The prompt has {count} "
            f"characters, which is over the limit of {most}. Shorten it.",
            param,
            "context_length_exceeded",
        )


def fit_context(prompt: int, max_tokens: int | None, context: int, param: str) -> int:
    """The most tokens that may follow the prompt. With no `max_tokens`, all that fit."""
    wanted = 1 if max_tokens is None else max_tokens
    if prompt + wanted > context:
        asked = f", and up to {max_tokens} more were asked for" if max_tokens else ""
        remedy = f"Ask for at most {context - prompt}" if prompt < context else "Shorten it"
        raise ApiError(
            f"This model's maximum context length is {context} tokens. The prompt has {prompt} "
            f"tokens{asked}. {remedy}.",
            param,
            "context_length_exceeded",
        )
    return context - prompt if max_tokens is None else max_tokens


def _read_stops(body: Fields) -> tuple[str, ...]:
    given = body.table.get("stop")
    stops = [] if given is None else given if isinstance(given, list) else [given]
    fit = all(isinstance(stop, str) and len(stop) <= MAX_STOP_CHARACTERS for stop in stops)
    if not fit or len(stops) > MAX_STOPS:
        wanted = f"a string or up to {MAX_STOPS} of them, of up to {MAX_STOP_CHARACTERS} characters"
        raise mismatch("stop", wanted, given)
    return tuple(filter(None, stops))


def _read_biases(body: Fields, vocabulary: int) -> dict[int, float]:
    given = body.get("logit_bias", dict, {})
    if len(given) > MAX_BIASES:
        raise mismatch("logit_bias", f"of at most {MAX_BIASES} tokens", len(given))
    for key in given:
        if not re.fullmatch(r"[0-9]{1,9}", key) or int(key) >= vocabulary:
            raise mismatch("logit_bias", f"keyed by token ids from 0 to {vocabulary - 1}", key)
    return {int(key): read_number(bias, "logit_bias", -100, 100) for key, bias in given.items()}
