"""Writes llguidance's grammar, in Lark's syntax, for a reply in a model's dialect."""

import json
import re
from collections.abc import Mapping

from llguidance import regex_to_lark

from zoo.serve.dialects.arguments import Literals, Tags, branches, listed_values, properties_of
from zoo.serve.dialects.calls import NAME, PYTHON_TAG, CallForm
from zoo.serve.dialects.dialect import Dialect
from zoo.serve.errors import ApiError
from zoo.serve.tools import PLAIN_KEYS, Schema
from zoo.tokenizer.markers import any_of

# Forced text would be tokenized, and a special token's spelling in it would become that token.
_OPTIONS = '%llguidance {"no_forcing": true}'
# With free white space, a weak model fills its reply with nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY = "/(?s:.*)/"
_NO_OBJECT = r"/\s*[^{\s](?s:.*)/"  # any text that could not be taken for a bare call
_BREAK = r"/\n{1,2}/?"
_NOT_OF_A_BARE_STRING = {"format", "allOf", "not", "if"}


def json_rule(schema: Schema, lenient: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": lenient}})


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def plain_grammar(rule: str) -> str:
    return f"{_OPTIONS}\nstart: {rule}"


def reply_grammar(
    dialect: Dialect, answer: Schema | str | None, arguments: Mapping[str, Schema]
) -> str:
    """Any reasoning, and then the answer or calls with these functions' arguments.

    The `answer` is JSON of a schema, or a rule's right side, or if None any text.
    """
    rules = _Rules(dialect)
    start = rules.after_thought(rules.body(answer, arguments))
    return "\n".join([plain_grammar(start), *rules.lines])


class _Rules:
    """Each method returns a rule's right side, and adds the rules that it refers to."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._tools, self._tokens = dialect, dialect.tools, dialect.tokens
        self._token = re.compile(f"({any_of(dialect.tokens).pattern})")
        self.lines: list[str] = []

    def after_thought(self, body: str) -> str:
        thinking, body = self._dialect.thinking, self._add(body)
        form = thinking.form
        gap = self._literal(form.resuming) if form.resuming else _BREAK
        thought = f"{self._until(form.closing)} {gap}"
        if thinking.is_open:
            return f"{thought} {body}"
        opening = f"{'' if form.resuming else _BREAK} {self._literal(form.opening)}"
        return f"({opening} {thought})? {body}" if thinking.may_open else body

    def body(self, answer: Schema | str | None, arguments: Mapping[str, Schema]) -> str:
        calls, required = self._dialect.calls, self._tools.required
        if calls and calls.is_bare:
            return self._bare_body(answer, arguments)
        form = self._dialect.thinking.form
        headers = form.answering if self._dialect.thinking.may_open else ()
        header = f"({' | '.join(map(self._literal, headers))})" if headers else ""
        if not calls:
            assert answer is not None
            return f"{header} {self._answer(answer)}"
        values = {name: self._add(self._arguments(name, x)) for name, x in arguments.items()}

        def call(*heads: str, skipped: str = "") -> str:
            options = (
                f"{self._literal(head.replace(NAME, name).removeprefix(skipped))} {value}"
                for head in heads
                for name, value in values.items()
            )
            return self._add(" | ".join(options))

        is_many = self._tools.parallel and calls.following and not required
        # Some templates end the line. Without that choice, a line break would force another call.
        closings = (self._literal(calls.closing + end) or '""' for end in ("", "\n"))
        rest = f"{call(calls.following) + '*' if is_many else ''} ({' | '.join(closings)})"
        if required:
            return f"{call(*calls.firsts)} {rest}"
        if answer is not None:
            return f"{call(*calls.firsts)} {rest} | {header} {self._answer(answer)}"
        if header:  # Words before a call are a message of their own.
            words = self._until(form.closing + form.resuming)
            prose = self._add(_without(form.closing, _ANY), terminal=True)
            return f"({header} {words})? {call(*calls.firsts)} {rest} | {header} {prose}"
        trigger = calls.trigger
        called = call(calls.first.lstrip("\n"), skipped=trigger)
        prose = self._add(_without(trigger, "/(?s:.+)/"), terminal=True)
        return f"{self._until(trigger)} {called} {rest} | {prose}"

    def _bare_body(self, answer: Schema | str | None, arguments: Mapping[str, Schema]) -> str:
        """A call and an answer in JSON begin alike, so they must be parts of one schema."""
        schemas: list[Schema] = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "parameters": schema},
                "required": ["name", "parameters"],
                "additionalProperties": False,
            }
            for name, schema in arguments.items()
        ]
        other = ""
        if not self._tools.required and isinstance(answer, dict):
            schemas.append({"$id": "urn:zoo:reply"} | answer)  # Its references stay within it.
        elif not self._tools.required:
            other = f" | {self._answer(answer or _NO_OBJECT)}"
        tag = f"{self._literal(PYTHON_TAG)}? " if PYTHON_TAG in self._tokens else ""
        return tag + self._add(json_rule({"anyOf": schemas}, lenient=True)) + other

    def _answer(self, answer: Schema | str) -> str:
        return self._add(answer if isinstance(answer, str) else json_rule(answer))

    def _arguments(self, name: str, schema: Schema) -> str:
        calls: CallForm | None = self._dialect.calls
        if not (calls and (syntax := calls.syntax)):
            return json_rule(schema, lenient=True)
        self._refuse(name, schema.keys() - PLAIN_KEYS - {"additionalProperties"})
        required = schema.get("required", [])
        properties = properties_of(schema)
        properties = properties | {key: {} for key in required if key not in properties}
        if isinstance(syntax, Tags):
            pairs = {k: self._tagged(name, syntax, k, x, schema) for k, x in properties.items()}
            return " ".join(pair + "?" * (k not in required) for k, pair in pairs.items()) or '""'
        first, later = "", ""  # the pairs from here on, if none has come before and if one has
        for key in reversed(sorted(properties) if syntax.sorts_keys else properties):
            value = self._value(name, syntax, properties[key], schema)
            pair, mark = f"{quoted(key + syntax.assigning)} {value}", "?" * (key not in required)
            options = f"{pair} {later}" + (f" | {first}" if mark and first else "")
            first = self._add(f"({options})" + ("" if first else mark))
            later = self._add(f"({quoted(syntax.separator)} {pair}){mark} {later}")
        return f"{quoted(syntax.opening)} {first} {quoted(syntax.closing)}"

    def _tagged(self, name: str, syntax: Tags, key: str, schema: Schema, root: Schema) -> str:
        options, after = [], syntax.after_value
        for each in branches(schema, root):
            values, before = listed_values(each), syntax.before_string or syntax.before_value
            if values is not None and all(isinstance(value, str) for value in values):
                value = f"({' | '.join(map(quoted, values))}) {self._literal(after)}"
            elif values is None and each.get("type", "string") == "string":
                self._refuse(name, each.keys() & _NOT_OF_A_BARE_STRING)
                value = self._until(after, self._string(name, each))
            else:
                before, value = syntax.before_value, f"{self._part(each, root)} "
                value += self._literal(after)
            options.append(f"{self._literal(syntax.before_key + key + before)} {value}")
        return self._add(" | ".join(options))

    def _value(self, name: str, syntax: Literals, schema: Schema, root: Schema) -> str:
        options, quote = [], self._literal(syntax.quote)
        for each in branches(schema, root):
            values = listed_values(each)
            is_bare = each.get("type") == "string" and each.keys().isdisjoint(_NOT_OF_A_BARE_STRING)
            if syntax.quote and values and all(isinstance(value, str) for value in values):
                options.append(f"{quote} ({' | '.join(map(quoted, values))}) {quote}")
            elif syntax.quote and is_bare:
                options.append(f"{quote} {self._until(syntax.quote, self._string(name, each))}")
            else:
                options.append(self._part(each, root))
        return self._add(" | ".join(options))

    def _part(self, schema: Schema, root: Schema) -> str:
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return self._add(json_rule(definitions | schema, lenient=True))

    def _string(self, name: str, schema: Schema) -> str:
        """A pattern for a string that is written with no escapes."""
        lengths = f"{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}"
        if not (pattern := schema.get("pattern")) or not self._is_strict(name):
            return f"/(?s:.{{{lengths}}})/"
        before = "" if pattern.startswith("^") else _ANY
        after = "" if pattern.endswith("$") else _ANY
        core = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "")
        return f"/(?s:.{{{lengths}}})/ & ({before} /{core}/ {after})"

    def _is_strict(self, name: str) -> bool:
        return bool(self._tools.functions[name].get("strict"))

    def _refuse(self, name: str, keywords: set[str]) -> None:
        if keywords and self._is_strict(name):
            raise ApiError(
                f"tools cannot be enforced: {name} has the keyword {min(keywords)} where this "
                "model writes no JSON. Leave that out, or set strict to false.",
                "tools",
                "invalid_json_schema",
            )

    def _until(self, mark: str, pattern: str = _ANY) -> str:
        """Text of the pattern and then the mark, which is all one terminal as far as it is text:
        the lexer is greedy, and would not end a terminal for the mark's first letters."""
        plain = self._token.split(mark)[0]
        text = f"({_without(mark.strip(), pattern)}) {quoted(plain) if plain else ''}"
        return f"{self._add(text, terminal=True)} {self._literal(mark[len(plain) :])}"

    def _literal(self, text: str) -> str:
        parts = filter(None, self._token.split(text))
        return " ".join(f"<[{self._tokens[x]}]>" if x in self._tokens else quoted(x) for x in parts)

    def _add(self, right: str, terminal: bool = False) -> str:
        name = f"{'TEXT' if terminal else 'rule'}_{len(self.lines)}"
        self.lines.append(f"{name}: {right}")
        return name


def _without(mark: str, pattern: str) -> str:
    return f"{pattern} & ~({_ANY} {quoted(mark)} {_ANY})"
