"""The soak's random requests, sound and malformed, for each route."""

import base64
import io
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image

Json = dict[str, Any]

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
WORDS = ("river", "stone", "why", "the", "猫", "🙂", "<|endoftext|>", "seven", "blue", "under")
ENFORCING = {"response_format", "text", "tools", "guided_regex"}  # fields that bring a grammar

_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_FUNCTION = {"name": "report", "parameters": _SCHEMA}
_SETTINGS = [
    {"temperature": 0},
    {"top_p": 0.8, "seed": 1},
    {"top_k": 5},
    {"min_p": 0.1, "repetition_penalty": 1.2},
    {"stop": ["e", "\n"]},
    {"presence_penalty": 1, "frequency_penalty": 0.5},
    {"logit_bias": {"65": 50}},  # A reply that repeats itself is one that a lookup can guess.
    {"bad_words": ["stone"]},
]
_FAULTS = [
    {"temperature": "hot"},
    {"max_tokens": 10**9},
    {"n": 10**6},
    {"stop": [7]},
    {"logit_bias": {"x": 1}},
    {"guided_json": {"type": "banana"}},
]


class Route(NamedTuple):
    body: Callable[[random.Random], Json]
    ending: str  # a field that only a whole response has
    faults: list[Json]
    extras: tuple[Json, ...] = ()


def _text(dice: random.Random) -> str:
    return " ".join(dice.choices(WORDS, k=dice.randint(1, 8)))


def _texts(dice: random.Random) -> list[str]:
    return [_text(dice) for _ in range(dice.randint(1, 4))]


def _pictures(dice: random.Random) -> list[str]:
    def picture() -> str:
        size, content = (dice.randint(8, 80), dice.randint(8, 80)), io.BytesIO()
        pixels = dice.randbytes(3 * size[0] * size[1])
        Image.frombytes("RGB", size, pixels).save(content, dice.choice(["PNG", "JPEG"]))
        return base64.b64encode(content.getvalue()).decode()

    return [picture() for _ in range(dice.randint(1, 4))]


def _reply(dice: random.Random, **prompt: Any) -> Json:
    return prompt | {"max_tokens": dice.randint(1, 24), "stream": dice.random() < 0.5}


def _pooling(inputs: Callable[[random.Random], list[str]], *faults: Json) -> dict[str, Route]:
    route = Route(lambda dice: {"input": inputs(dice)}, "usage", [{"input": []}, *faults])
    extras = {"encoding_format": "base64"}, {"dimensions": 4}, {"normalize": True}
    return {"/v1/embeddings": route._replace(extras=extras), "/v1/classify": route}


GENERATING = {
    CHAT: Route(
        lambda dice: _reply(dice, messages=[{"role": "user", "content": _text(dice)}]),
        "usage",
        [*_FAULTS, {"messages": []}, {"messages": [{"role": "wizard"}]}],
        (
            *_SETTINGS,
            {"n": 2},
            {"logprobs": True, "top_logprobs": 3},
            {"response_format": {"type": "json_object"}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
            {"tools": [{"type": "function", "function": _FUNCTION}], "tool_choice": "required"},
            {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 2},
        ),
    ),
    COMPLETIONS: Route(
        lambda dice: _reply(dice, prompt=_text(dice)),
        "usage",
        [*_FAULTS, {"prompt": []}, {"prompt": [-1]}],
        (
            *_SETTINGS,
            {"n": 2},
            {"echo": True, "logprobs": 1},
            {"prompt": [[1, 2, 3], [4]]},
            {"guided_regex": "[0-9]{1,9}"},
        ),
    ),
    RESPONSES: Route(
        lambda dice: _reply(dice, input=_text(dice)),
        "usage",
        [*_FAULTS, {"input": []}, {"tools": [{"type": "web_search"}]}],
        (
            *_SETTINGS,
            {"instructions": "Be brief."},
            {"top_logprobs": 2},
            {"text": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
            {"tools": [{"type": "function", **_FUNCTION}], "tool_choice": "required"},
        ),
    ),
}
OF_TEXTS = {
    **GENERATING,
    **_pooling(_texts, {"input": ["a", 5]}, {"input": "a " * 10_000}),
    "/v1/rerank": Route(
        lambda dice: {"query": _text(dice), "documents": _texts(dice)},
        "results",
        [{"query": None}, {"documents": [7]}],
        ({"top_n": 1}, {"return_documents": False}),
    ),
    "/tokenize": Route(
        lambda dice: {"prompt": _text(dice)},
        "tokens",
        [{"prompt": 7}],
        ({"return_token_strs": True},),
    ),
    "/detokenize": Route(
        lambda dice: {"tokens": dice.choices(range(8), k=20)}, "prompt", [{"tokens": [-1]}]
    ),
}
OF_PICTURES = _pooling(_pictures, {"input": "AAAA"}, {"input": "no picture"})
