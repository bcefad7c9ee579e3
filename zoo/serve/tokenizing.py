"""POST /tokenize and /detokenize, with vLLM's fields and with llama.cpp's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from zoo.base.errors import ZooError
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch
from zoo.serve.intake import Intake
from zoo.serve.job import Json
from zoo.serve.messages import read_messages
from zoo.serve.options import check_characters, most_characters
from zoo.serve.prompts import Conversation, read_prompt
from zoo.serve.tools import read_tools
from zoo.tokenizer import Tokenizer


def tokenizing_routes(
    intake: Intake, choose: Callable[[Fields], Tokenizer], context: int
) -> list[web.RouteDef]:
    async def answer(
        work: Callable[[Fields, Tokenizer, int], Json], request: web.Request
    ) -> web.StreamResponse:
        async with intake.admit(request, lambda body, _: work(body, choose(body), context)) as done:
            return await intake.send(request, done.job)

    return [
        web.post("/tokenize", partial(answer, _tokenize)),
        web.post("/detokenize", partial(answer, _detokenize)),
    ]


def _tokenize(body: Fields, tokenizer: Tokenizer, context: int) -> Json:
    """A text may be longer than the context, since finding that out is a reason to ask."""
    name = body.spelling("prompt", "content", "messages")
    if name == "messages":
        messages, effort = read_messages(body, context), (body, "reasoning_effort")
        chat = Conversation(messages, read_tools(body), name, effort)
        tokens = read_prompt(body, chat, tokenizer, context)
    else:
        check_characters(len(text := body.require(name, str)), context, name)
        marking = body.spelling("add_special_tokens", "add_special")
        is_marked = body.get(marking, bool, name == "prompt")  # as each of the two servers has it
        try:
            tokens = tokenizer.encode(text, is_marked, body.get("parse_special", bool, True))
        except ZooError as error:
            raise ApiError(f"{name}: {error}", name) from error
    found: Json = {"count": len(tokens), "max_model_len": context, "tokens": iter(tokens)}
    if body.get("with_pieces", bool):
        found["tokens"] = ({"id": each, "piece": tokenizer.decode([each])} for each in tokens)
    if body.get("return_token_strs", bool):
        found["token_strs"] = map(tokenizer.spelling, tokens)
    return found


def _detokenize(body: Fields, tokenizer: Tokenizer, context: int) -> Json:
    tokens = read_tokens(body.require("tokens", list), tokenizer.vocabulary, "tokens")
    if len(tokens) > (most := most_characters(context)):
        raise mismatch("tokens", f"at most {most} token ids", len(tokens))
    text = tokenizer.decode(tokens)
    return {"prompt": text, "content": text}


def read_tokens(given: list[Any], vocabulary: int, param: str) -> list[int]:
    for token in given:
        if type(token) is not int or not 0 <= token < vocabulary:
            raise mismatch(param, f"of token ids from 0 to {vocabulary - 1}", token)
    return given
