"""Renders a conversation by a model's chat template, within limits of time, memory and length."""

import atexit
import os
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from zoo.base.errors import ContextError, ZooError
from zoo.base.sandbox import MEMORY, Lost, Sandbox
from zoo.tokenizer.rendering import Templates

MAX_CHARACTERS = 2**23  # of a rendered conversation
MAX_SECONDS = 3.0  # of the processor

# Names that `encode_chat` or the renderer gives a meaning, so that no template argument may.
RESERVED_VARIABLES = frozenset(
    {"self", "messages", "add_generation_prompt", "continue_final_message", "max_characters"}
    | {"fit_tools", "chat_template", "raise_exception", "strftime_now"}
)

# For teaching a base model to chat. It needs no tokens but those that every tokenizer has.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content | trim }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)

_CHECK = "Check the messages, and the template in the model's folder."
_FAULTS = {
    "refused": "the model's chat template refuses this conversation: {}",
    "failed": "the chat template failed on this conversation ({}). " + _CHECK,
    "syntax": (
        "the chat template, {} Mend chat_template.jinja, or chat_template in tokenizer_config.json."
    ),
}

# Sandboxes that no thread is using, by the process that started them: a fork shares none.
_idle: defaultdict[int, list[Sandbox]] = defaultdict(list)


class TemplateLimitError(ZooError):
    """A template has run out of time or memory."""


def render(
    template: str,
    variables: Mapping[str, Any],
    limit: int = MAX_CHARACTERS,
    now: datetime | None = None,
) -> list[str]:
    """The text, in pieces of which every second is the inside of a generation block."""
    limit = min(limit, MAX_CHARACTERS)
    try:
        sandbox = _idle[os.getpid()].pop()
    except IndexError:
        sandbox = Sandbox(Templates)
    try:
        request = template, variables, now or datetime.now(), limit
        outcome, result = sandbox.call(MAX_SECONDS, "render", *request)
    except Lost as error:
        outcome = "time" if error.timed_out else "memory"
    finally:
        _idle[os.getpid()].append(sandbox)
    if outcome == "time":
        raise TemplateLimitError(
            f"the chat template did not finish within its time limit of {MAX_SECONDS:g} seconds. "
            + _CHECK
        )
    if outcome == "long":
        raise ContextError(f"the conversation is over the limit of {limit:,} characters.")
    if outcome == "memory":
        raise TemplateLimitError(
            f"the chat template is over the limit of {MEMORY >> 30} GiB of memory. " + _CHECK
        )
    if outcome != "text":
        raise ZooError(_FAULTS[outcome].format(result))
    return list(result)


@atexit.register
def _close_idle() -> None:
    for sandbox in _idle.pop(os.getpid(), []):
        sandbox.close()
