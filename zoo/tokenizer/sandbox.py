"""The process in which chat templates run. A template is untrusted code.

Jinja's sandbox keeps it from files and from Python's internals, but one expression can still take
hours or all memory, so this process has limits and may be lost. It is started as a script, and
imports nothing of the zoo.
"""

import faulthandler
import functools
import json
import marshal
import secrets
import signal
import sys
from collections.abc import Callable
from datetime import datetime
from typing import IO, Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_BYTES = 2**30
_MAX_REASON = 1000  # characters
_EDGE = secrets.token_hex(16)  # Written at both ends of a generation block, and taken out again.


def send(pipe: IO[bytes], message: Any) -> None:
    content = marshal.dumps(message)
    pipe.write(len(content).to_bytes(8, "little") + content)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """Raises EOFError if the other side has gone."""
    return marshal.loads(pipe.read(int.from_bytes(pipe.read(8), "little")))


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


def _render(template: str, variables: dict[str, Any], now: str, limit: int) -> tuple[str, Any]:
    """An outcome, and what goes with it. The text is cut at each edge of a generation block."""
    moment, pieces, length = datetime.fromisoformat(now), [], 0
    try:
        clock = {"strftime_now": lambda form: moment.strftime(form)}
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


def _end_after(seconds: float) -> None:
    """0 is never. Neither way runs any Python, so both end a computation that holds the GIL."""
    if sys.platform != "win32":  # The processor's time, which a busy machine does not use up.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def main() -> None:
    if sys.platform == "linux":  # The others have no such limit, or do not keep it.
        import resource

        inherited = resource.getrlimit(resource.RLIMIT_AS)[0]
        limit = MAX_BYTES if inherited < 0 else min(MAX_BYTES, inherited)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    send(sys.stdout.buffer, "ready")
    while True:
        seconds, *request = receive(sys.stdin.buffer)
        _end_after(seconds)
        outcome = _render(*request)
        _end_after(0)
        send(sys.stdout.buffer, outcome)


if __name__ == "__main__":
    main()
