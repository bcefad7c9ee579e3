"""The side of chat templates that runs in a sandbox. A template is untrusted code.

Jinja's own sandbox keeps it from files and from Python's internals, but one expression can still
take hours or all memory.
"""

import functools
import json
import secrets
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_REASON = 1000  # characters
_EDGE = secrets.token_hex(16)  # Written at both ends of a generation block, and taken out again.


class _Refusal(Exception):
    pass


class _GenerationTag(Extension):
    """{% generation %} marks what the assistant writes."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_mark"), [], [], body).set_lineno(line)

    def _mark(self, caller: Callable[[], str]) -> str:
        return _EDGE + caller().replace(_EDGE, "") + _EDGE


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    """With the settings and the helpers that transformers gives to templates."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(template, globals={"raise_exception": _refuse})


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: str) -> NoReturn:
    raise _Refusal(reason)


class Templates:
    def render(
        self, template: str, variables: dict[str, Any], now: datetime, limit: int
    ) -> tuple[str, Any]:
        """An outcome, and what goes with it. The text is cut at each edge of a generation block."""
        pieces, length = [], 0
        try:
            clock = {"strftime_now": lambda form: now.strftime(form)}
            for piece in _compile(template).generate(variables | clock):
                pieces.append(piece)
                if (length := length + len(piece) - len(_EDGE) * piece.count(_EDGE)) > limit:
                    return "long", None
            return "text", "".join(pieces).split(_EDGE)
        except MemoryError:
            return "memory", None
        except _Refusal as error:
            return "refused", str(error)[:_MAX_REASON]
        except jinja2.TemplateSyntaxError as error:
            return "syntax", f"line {error.lineno}: {error.message}"
        except Exception as error:  # A template can fail in any way that Python can.
            return "failed", f"{type(error).__name__}: {error}"[:_MAX_REASON]
