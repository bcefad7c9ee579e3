"""Reads the texts and the pictures of a request, and what it says of those that are too long."""

import base64
import re
from typing import Any

from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch
from zoo.serve.options import check_characters

MAX_INPUTS = 2048  # of one request, as OpenAI's

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")


def read_list(body: Fields, name: str) -> list[Any]:
    """One input, or an array of them. An array of numbers is one input's token ids."""
    given = body.require(name)
    is_one = not isinstance(given, list) or (bool(given) and type(given[0]) is int)
    if not 1 <= len(inputs := [given] if is_one else given) <= MAX_INPUTS:
        raise mismatch(name, f"from 1 to {MAX_INPUTS} inputs", len(inputs))
    return inputs


def check_texts(texts: list[Any], context: int, param: str) -> list[str]:
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise mismatch(f"{param}[{number}]", "a string", text)
        check_characters(len(text), context, f"{param}[{number}]")
    return texts


def read_cut(body: Fields, context: int) -> int | None:
    """The tokens that a text is cut to, if the request allows that."""
    body.refuse("truncation_side", "A text keeps its start.", "right")
    body.refuse("truncation_direction", "A text keeps its start.", "right", "Right")
    name = body.spelling("truncate_prompt_tokens", "max_tokens_per_doc")
    if (count := body.integer(name, -1)) is None:
        return context if body.get("truncate", bool) else None
    if 0 <= count < min(8, context):
        raise mismatch(name, "at least 8, or -1 for all that fit", count)
    return context if count == -1 else min(count, context)


def too_long(param: str, tokens: int, context: int) -> ApiError:
    return ApiError(
        f"This model's maximum context length is {context} tokens, and {param} has {tokens}. "
        'Split it, or send "truncate": true to use only its start.',
        param,
        "context_length_exceeded",
    )


def read_pictures(body: Fields) -> list[bytes]:
    """From `input`, or as vLLM takes them, from the parts of `messages`."""
    if body.spelling("input", "messages") == "input":
        return [_picture(x, f"input[{n}]") for n, x in enumerate(read_list(body, "input"))]
    parts = [part for message in body.children("messages") for part in message.children("content")]
    if not 1 <= len(parts) <= MAX_INPUTS:
        raise mismatch("messages", f"of 1 to {MAX_INPUTS} pictures", len(parts))
    holders = [part.child(part.choice("type", ["image_url"])) for part in parts]
    return [_picture(each.require("url"), each.path("url")) for each in holders]


def _picture(given: Any, param: str) -> bytes:
    if isinstance(given, bytes):  # the whole body
        return given
    try:
        start = found.end() if (found := _DATA_URL.match(given)) else 0
        return base64.b64decode("".join(given[start:].split()), validate=True)
    except (TypeError, ValueError):
        wanted = "a picture in base64, or a data: URL of one (the server fetches nothing)"
        raise mismatch(param, wanted, given) from None
