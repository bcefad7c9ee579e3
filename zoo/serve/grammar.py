"""Holds replies to grammars, which llguidance compiles and follows in sandboxes."""

import copy
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from zoo.base.sandbox import Lost, Sandbox
from zoo.serve.errors import ApiError, server_failed
from zoo.serve.matching import Matchers
from zoo.tokenizer import Tokenizer

PROCESSES = 4  # at most. Each starts when a request first needs it.
SECONDS = 5.0  # of the processor, to compile a grammar or to find one mask

log = logging.getLogger(__name__)


class _Host:
    """A sandbox, and the thread that talks to it."""

    def __init__(self, make: Callable[[], Matchers]) -> None:
        self.sandbox, self.thread = Sandbox(make), ThreadPoolExecutor(1, "grammar")
        self.tenants: weakref.WeakValueDictionary[int, Grammar] = weakref.WeakValueDictionary()
        self.lock = threading.Lock()  # for the tenants
        weakref.finalize(self, self.sandbox.close)

    def residents(self) -> list["Grammar"]:
        with self.lock:
            return list(self.tenants.values())


class Grammars:
    """A request has a process to itself while there are enough, and else shares its client's."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        make = partial(Matchers, tokenizer.definition, tokenizer.vocabulary, tokenizer.end_tokens)
        self._hosts = [_Host(make) for _ in range(PROCESSES)]
        self._keys, self._choosing = itertools.count(), threading.Lock()

    def compile(self, text: str, param: str, client: Hashable) -> "Grammar":
        """Blocks, so call it off the event loop. `param` is the field that the grammar is from."""
        grammar = self._lodge(text, param, client)
        grammar.host.thread.submit(grammar.attempt, grammar.load).result()
        return grammar

    def translate(self, text: str, param: str, client: Hashable) -> str:
        """From GBNF or Lark's syntax, into Lark's. It blocks too."""
        grammar = self._lodge(text, param, client)
        call = grammar.host.sandbox.call, SECONDS, "translate", text
        return str(grammar.host.thread.submit(grammar.attempt, *call).result())

    def _lodge(self, text: str, param: str, client: Hashable) -> "Grammar":
        def crowding(host: _Host) -> tuple[bool, bool, int]:
            residents = host.residents()
            has_strangers = any(each.client != client for each in residents)
            return has_strangers, any(each.is_slow for each in residents), len(residents)

        with self._choosing:
            return Grammar(min(self._hosts, key=crowding), next(self._keys), text, param, client)


class Grammar:
    """It lives in its host until nothing refers to it. Only the host's thread calls the sandbox."""

    def __init__(self, host: _Host, key: int, text: str, param: str, client: Hashable) -> None:
        self.host, self.client = host, client
        self._key, self._text, self._param = key, text, param
        self._failure: ApiError | None = None
        self._began: float | None = None  # of the work that is under way
        with host.lock:
            host.tenants[key] = self

    @property
    def is_slow(self) -> bool:
        began = self._began
        return began is not None and time.monotonic() - began > SECONDS / 50

    def load(self) -> None:
        living = {each._key for each in self.host.residents()}
        self.host.sandbox.call(SECONDS, "compile", self._key, self._text, living)

    def advance(self, number: int, tokens: list[int]) -> bytes:
        """The mask after a reply's `tokens`, of which only the last is new."""
        call = partial(self.host.sandbox.call, SECONDS, "advance", self._key, number)
        mask: bytes | None = call(tokens[-1:], not tokens)
        if mask is None:  # Another grammar has ended the process.
            self.load()
            mask = call(tokens, True)
        assert mask is not None
        return mask

    def attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """After one failure, all of the grammar's replies fail at once."""
        # Memory may have run out through another's fault, so a second try comes in a new process.
        tries = 2 if len(self.host.tenants) > 1 else 1
        self._began = time.monotonic()
        try:
            while not self._failure:
                tries -= 1
                try:
                    return work(*arguments)
                except ValueError as error:
                    self._failure = self._refusal(str(error), "invalid_json_schema")
                except (Lost, MemoryError) as error:
                    if isinstance(error, Lost) and error.timed_out:
                        self._failure = self._refusal(f"it takes over {SECONDS:g} seconds")
                    elif not tries:
                        self._failure = self._refusal("it is too deep, or needs too much memory")
                except Exception:  # In a step, it would fail every other request too.
                    log.exception("A grammar's process failed.")
                    self._failure = server_failed()
        finally:
            self._began = None
        with self.host.lock:
            self.host.tenants.pop(self._key, None)
        raise copy.copy(self._failure)  # A traceback on the original would keep the grammar alive.

    def _refusal(self, reason: str, code: str = "too_complex") -> ApiError:
        message = f"{self._param} cannot be enforced ({reason}). Mend or simplify it."
        return ApiError(message, self._param, code)


class Matcher:
    """One reply's place in a grammar, as a `Constraint`. Each mask is found in the background."""

    def __init__(self, grammar: Grammar, number: int) -> None:
        self._grammar, self._number = grammar, number
        self._tokens: list[int] = []
        self._mask: Future[bytes] | None = None

    def allowed(self, seconds: float) -> bytes | None:
        try:
            return (self._mask or self._ask()).result(seconds)
        except TimeoutError:
            return None

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        self._ask()

    def _ask(self) -> Future[bytes]:
        grammar = self._grammar
        work = partial(grammar.advance, self._number, self._tokens)
        self._mask = grammar.host.thread.submit(grammar.attempt, work)
        return self._mask
