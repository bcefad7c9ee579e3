"""Renders a conversation by a model's chat template, within limits of time, memory and length."""

import atexit
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from zoo.errors import ContextError, ZooError
from zoo.tokenizer import sandbox

MAX_CHARACTERS = 2**23  # of a rendered conversation
MAX_SECONDS = 3.0  # of the processor

# Names that `encode_chat` or the renderer gives a meaning, so that no template argument may.
RESERVED_VARIABLES = frozenset(
    {"self", "messages", "add_generation_prompt", "continue_final_message", "max_characters"}
    | {"chat_template", "raise_exception", "strftime_now"}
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
_idle: defaultdict[int, list["_Sandbox"]] = defaultdict(list)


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
    process = _take_sandbox()
    outcome, result = process.ask(template, variables, (now or datetime.now()).isoformat(), limit)
    _idle[os.getpid()].append(process)
    if outcome == "long":
        raise ContextError(f"the conversation is over the limit of {limit:,} characters.")
    if outcome == "memory":
        raise TemplateLimitError(
            f"the chat template is over the limit of {sandbox.MAX_BYTES >> 30} GiB of memory. "
            + _CHECK
        )
    if outcome != "text":
        raise ZooError(_FAULTS[outcome].format(result))
    return list(result)


def _take_sandbox() -> "_Sandbox":
    """The system may have killed one while it was idle."""
    with suppress(IndexError):
        while not (process := _idle[os.getpid()].pop()).is_alive:
            process.close()
        return process
    return _Sandbox()


class _Sandbox:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", sandbox.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the caller. This ends when its input does.
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        try:
            sandbox.receive(self._replies)
        except EOFError:
            self.close()
            raise ZooError(
                f"cannot start the process for chat templates. Run `{sys.executable} -P "
                f"{sandbox.__file__}` to see why."
            ) from None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, *request: Any) -> Any:
        try:
            sandbox.send(self._requests, (MAX_SECONDS, *request))
            return sandbox.receive(self._replies)
        except BaseException as error:  # After Ctrl-C too, a late answer would go to the next.
            self.close()
            if not isinstance(error, EOFError | OSError):
                raise
            raise TemplateLimitError(
                f"the chat template did not finish within its time limit of {MAX_SECONDS:g} "
                f"seconds. {_CHECK}"
            ) from None

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:  # Closes the pipes, and waits.
            pass


@atexit.register
def _close_idle() -> None:
    for process in _idle.pop(os.getpid(), []):
        process.close()
