"""Holds replies to JSON schemas, and spells tokens as bytes, with llguidance."""

import json
import threading
from collections.abc import Sequence
from typing import Any

from zoo.serve.errors import ApiError
from zoo.tokenizer import Tokenizer

# With free white space, a weak model fills its reply with nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Forced text would be tokenized, and a special token's spelling in it would become that token.
_OPTIONS = '%llguidance {"no_forcing": true}'
_PROSE = r"/\s*[^{\s](?s:.*)/"  # any text that could not be taken for a call
_MAX_REASON = 400  # characters


class Matcher:
    """One reply's place in a grammar, as a `Constraint`."""

    def __init__(self, matcher: Any, param: str) -> None:
        self._matcher, self._param = matcher, param

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._param)

    def allowed(self) -> bytes:
        mask: bytes = self._matcher.compute_bitmask()
        self._check()
        return mask

    def accept(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0][:_MAX_REASON]
            raise ApiError(
                f"the schema in {self._param} cannot be enforced ({reason}). Mend or simplify it.",
                self._param,
                "invalid_json_schema",
            )


class Vocabulary:
    """The library's view of a tokenizer, which is built when a request first needs it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._loaded: Any = None
        self._loading = threading.Lock()

    def load(self, param: str) -> Any:
        """Takes up to a second at first, so call it off the event loop."""
        import llguidance

        with self._loading:
            if self._loaded is None:
                ends = list(self._tokenizer.end_tokens) or None
                try:
                    self._loaded = llguidance.LLTokenizer(
                        self._tokenizer.definition, self._tokenizer.vocabulary, ends
                    )
                except ValueError as error:
                    raise ApiError(
                        f"{param} is not supported with this model's tokenizer ({error}).",
                        param,
                        "unsupported_parameter",
                    ) from error
        return self._loaded

    def spell(self, token: int) -> tuple[str, bytes]:
        """A token's name and bytes. A part of a character is named as OpenAI names it."""
        content: bytes = self._loaded.decode_bytes([token])
        try:
            return content.decode(), content
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content), content

    def matcher(
        self, schemas: Sequence[dict[str, Any]], param: str, prose: bool = False, tag: str = ""
    ) -> Matcher:
        """For a value of any of the schemas, or else `prose`. The special token `tag` may lead."""
        import llguidance

        # With an id of its own, each schema's references stay within it.
        parts = [{"$id": f"urn:zoo:{number}"} | schema for number, schema in enumerate(schemas)]
        whole = (schemas[0] if len(schemas) == 1 else {"anyOf": parts}) | {"x-guidance": _LAYOUT}
        has_tag = tag and self._tokenizer.decode(self._tokenizer.encode(tag), special=False) == ""
        start = (f"{tag}? value" if has_tag else "value") + (f" | {_PROSE}" if prose else "")
        grammar = f"{_OPTIONS}\nstart: {start}\nvalue: %json {json.dumps(whole)}"
        matcher = Matcher(llguidance.LLMatcher(self.load(param), grammar, log_level=0), param)
        matcher.allowed()  # A schema's faults show now, before the reply has begun.
        return matcher
