"""Renders a conversation by a model's chat template, which is untrusted code, in a sandbox."""

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from zoo.errors import ZooError

MAX_CHARACTERS = 2**26  # of a rendered conversation

# For teaching a base model to chat. It needs no tokens but those that every tokenizer has.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content | trim }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)


def render(template: str, variables: Mapping[str, Any]) -> str:
    pieces, length = [], 0
    try:
        for piece in _compile(template).generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_CHARACTERS:
                raise ZooError(f"the conversation is over the limit of {MAX_CHARACTERS:,} letters.")
    except ZooError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise ZooError(
            f"the chat template, line {error.lineno}: {error.message} Mend chat_template.jinja, "
            "or chat_template in tokenizer_config.json."
        ) from error
    except Exception as error:  # A template can fail in any way that Python can.
        raise ZooError(
            f"the chat template failed on this conversation ({type(error).__name__}: {error}). "
            "Check the messages, and the template in the model's folder."
        ) from error
    return "".join(pieces)


class _GenerationTag(Extension):
    """Some templates wrap the assistant's text in {% generation %}, which adds nothing to it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    """With the settings and the helpers that transformers gives to templates."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    helpers = {"raise_exception": _refuse, "strftime_now": _format_now}
    return environment.from_string(template, globals=helpers)


def _refuse(reason: str) -> NoReturn:
    raise ZooError(f"the model's chat template refuses this conversation: {reason}")


def _format_now(form: str) -> str:
    return datetime.now().strftime(form)
