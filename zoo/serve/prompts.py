"""Turns a chat request's messages, tools and template settings into the prompt's tokens."""

import json
from dataclasses import dataclass
from typing import Any

from zoo.base.errors import ContextError, ZooError
from zoo.serve.dialects.calls import with_whole_turns
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields
from zoo.serve.instructions import with_all_instructions
from zoo.serve.options import check_characters, most_characters
from zoo.serve.tools import Message, Tools
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.chat_template import RESERVED_VARIABLES


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Tools
    param: str  # the field that the messages came in
    effort: tuple[Fields, str]  # the object and the field that say how hard to reason


def read_prompt(body: Fields, chat: Conversation, tokenizer: Tokenizer, context: int) -> list[int]:
    messages, tools, param = chat.messages, chat.tools, chat.param
    if tokenizer.chat_template is None:
        raise ApiError(
            "this model has no chat template: it continues text. Use /v1/completions, or serve "
            "an instruction-tuned model.",
            param,
            "no_chat_template",
        )
    template = tokenizer.template_for(tools.functions)
    variables = _read_variables(body, template, *chat.effort)
    ending = _read_ending(body, messages[-1])
    text = json.dumps([messages, tools.functions, variables], ensure_ascii=False)
    check_characters(len(text), context, param)
    try:
        described = tools.functions and tools.described(tokenizer.tool_format.wants_whole_tools)
        variables |= {"tools": described or None, "max_characters": most_characters(context)}
        messages = with_all_instructions(messages, tokenizer, bool(described))
        messages = with_whole_turns(messages, tokenizer)
        prompt = tokenizer.encode_chat(messages, *ending, fit_tools=True, **variables)
    except ZooError as error:
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        raise ApiError(f"{param}: {error}", param, code) from error
    if not prompt:
        raise ApiError("the model's template makes no tokens of these messages.", param)
    return prompt


def _read_ending(body: Fields, last: Message) -> tuple[bool, bool]:
    """Whether a new turn is opened, and whether the last one stays open."""
    continues = body.get("continue_final_message", bool, False)
    opens = body.get("add_generation_prompt", bool, not continues)
    if continues and opens:
        message = "continue_final_message and add_generation_prompt cannot both be true."
        raise ApiError(message, "continue_final_message")
    if continues and "tool_calls" in last:
        message = "continue_final_message needs a last message of text, with no tool_calls."
        raise ApiError(message, "continue_final_message")
    return opens, continues


def _read_variables(body: Fields, template: str, holder: Fields, field: str) -> dict[str, Any]:
    given = body.child("chat_template_kwargs")
    for name in (*RESERVED_VARIABLES, "tools"):
        if name in given.table:
            path = given.path(name)
            raise ApiError(f"{path} is the server's to set. Leave it out.", path)
    variables: dict[str, Any] = {}
    if "documents" not in template:
        body.refuse("documents", "The model's template has no place for them.", [])
    elif documents := body.get("documents", list):
        variables["documents"] = documents
    effort = holder.get(field, str)
    if effort and "reasoning_effort" in template:
        variables["reasoning_effort"] = effort
    elif "enable_thinking" not in template:
        holder.refuse(field, "The model's template has no such setting.", "none")
    if effort:
        variables["enable_thinking"] = effort != "none"
    if (thinking := body.child("thinking")).table:  # as DeepSeek's and Anthropic's APIs take it
        thinking.refuse("budget_tokens", "Use thinking_token_budget.")
        kind = thinking.choice("type", ("enabled", "adaptive", "disabled"))
        variables["enable_thinking"] = kind != "disabled"
    switch = body.spelling("enable_thinking", "think")  # as Qwen's and Ollama's do
    if (thinks := body.get(switch, bool)) is not None:
        variables["enable_thinking"] = thinks
    return variables | given.table
