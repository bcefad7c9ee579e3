"""Reads the form that a request demands of its replies, and compiles its grammar."""

import time
from dataclasses import dataclass
from typing import Any, Protocol

from llguidance import regex_to_lark

from zoo.serve.dialects.dialect import Dialect
from zoo.serve.dialects.rules import json_rule, plain_grammar, quoted, reply_grammar
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch
from zoo.serve.grammar import SECONDS, Grammar
from zoo.serve.tools import Schema, Tools, arguments_schema

_LITERAL_KEYS = ("const", "enum")  # whose values are data, and no schemas


class Compiler(Protocol):
    """`param` is the field that a text is from."""

    def compile(self, text: str, param: str) -> Grammar: ...

    def translate(self, text: str, param: str) -> str:
        """From GBNF or Lark's syntax, into Lark's."""


@dataclass(frozen=True)
class Format:
    """A JSON schema, or a rule's right side in Lark's syntax, or a whole grammar."""

    param: str
    schema: Schema | None = None
    rule: str = ""
    grammar: str = ""


def read_format(body: Fields, text: Fields | None = None) -> Format | None:
    """In OpenAI's, vLLM's, SGLang's or llama.cpp's words. `text` is the Responses API's object."""
    outputs = body.child("structured_outputs")
    for name in ("structural_tag", "whitespace_pattern"):
        outputs.refuse(name, "Give json, regex, choice or grammar.", "")
    outputs.refuse("disable_additional_properties", "Say so in the schema.", False)
    found = [
        text and _read_response_format(text, "format"),
        _read_response_format(body, "response_format"),
        *(_read_schema(body, name) for name in ("json_schema", "guided_json")),
        _read_schema(outputs, "json"),
        _read_regex(body, "guided_regex"),
        _read_regex(body, "regex") if body.get("regex", str) else None,
        _read_regex(outputs, "regex"),
        _read_choice(body, "guided_choice"),
        _read_choice(outputs, "choice"),
        *(_read_grammar(body, name) for name in ("grammar", "guided_grammar", "ebnf")),
        _read_grammar(outputs, "grammar"),
    ]
    if outputs.get("json_object", bool):
        found.append(Format(outputs.path("json_object"), {"type": "object"}))
    if outputs.table and not any(each and each.param.startswith("structured_") for each in found):
        wanted = "an object with json, json_object, regex, choice or grammar"
        raise mismatch("structured_outputs", wanted, outputs.table)
    if len(given := [each for each in found if each]) > 1:
        first, second = given[0].param, given[1].param
        raise ApiError(f"{first} and {second} both give the reply's form. Send only one.", second)
    return given[0] if given else None


def is_enforced(form: Format | None, tools: Tools) -> bool:
    return bool(form or tools.required or tools.strict)


def compile_format(
    form: Format | None, compiler: Compiler, dialect: Dialect | None = None
) -> Grammar | None:
    """For a reply in the form. In a `dialect`, it may reason first, or be calls."""
    answer = _answer(form, compiler) if form else None
    if form and not (dialect and dialect.calls is None):
        # By itself, so that its faults are told as its own, and none is passed over.
        rule = answer if isinstance(answer, str) else json_rule(answer or {})
        alone = compiler.compile(plain_grammar(rule), form.param)
        if dialect is None:
            return alone
    if dialect is None or not is_enforced(form, dialect.tools):
        return None
    # Whatever must be enforced whole compiles with no leniency first.
    arguments = _argument_schemas(dialect.tools, compiler)
    param = form.param if form and not arguments else "tools"
    return compiler.compile(reply_grammar(dialect, answer, arguments), param)


def _answer(form: Format, compiler: Compiler) -> Schema | str:
    if form.grammar:
        return f"%lark {{\n{compiler.translate(form.grammar, form.param)}\n}}"
    return form.rule if form.schema is None else form.schema


def _read_response_format(fields: Fields, name: str) -> Format | None:
    form = fields.child(name)
    if not form.table:
        return None
    kind = form.choice("type", ("text", "json_object", "json_schema"))
    if kind == "text":
        return None
    holder = form  # llama.cpp and the Responses API take the schema beside the type.
    if kind == "json_schema" and form.get("schema", dict) is None:
        form.require("json_schema" if name == "response_format" else "schema")
        holder = form.child("json_schema")
        if "schema" not in holder.table and holder.table.keys() & {"type", "properties", "$ref"}:
            holder.require("schema")  # The schema has been put one level too high.
    return Format(fields.path(name), holder.get("schema", dict, {"type": "object"}))


def _read_schema(fields: Fields, name: str) -> Format | None:
    schema = fields.get_json(name, dict)
    return None if schema is None else Format(fields.path(name), schema)


def _read_regex(fields: Fields, name: str) -> Format | None:
    if (pattern := fields.get(name, str)) is None:
        return None
    try:
        rule = f"/{regex_to_lark(pattern, '')}/" if pattern else '""'
    except UnicodeError:
        raise mismatch(fields.path(name), "valid Unicode", pattern) from None
    return Format(fields.path(name), rule=rule)


def _read_choice(fields: Fields, name: str) -> Format | None:
    if (choices := fields.get(name, list)) is None:
        return None
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise mismatch(fields.path(name), "an array of one or more strings", choices)
    return Format(fields.path(name), rule=" | ".join(map(quoted, choices)))


def _read_grammar(fields: Fields, name: str) -> Format | None:
    grammar = fields.get(name, str)
    return Format(fields.path(name), grammar=grammar) if grammar else None


def _argument_schemas(tools: Tools, compiler: Compiler) -> dict[str, Schema]:
    """A tool that is not strict only advises, so it may have keywords that cannot be enforced."""
    schemas, deadline = {}, time.monotonic() + 4 * SECONDS
    for name, function in tools.functions.items():
        schema = arguments_schema(name, function.get("parameters"))
        is_strict = function.get("strict", False)
        try:
            compiler.compile(plain_grammar(json_rule(schema, lenient=not is_strict)), "tools")
        except ApiError as error:
            if is_strict or error.code == "too_complex":
                raise
            schema = _without_patterns(schema)
            compiler.compile(plain_grammar(json_rule(schema, lenient=True)), "tools")
        if time.monotonic() > deadline:
            message = f"tools take over {4 * SECONDS:g} seconds to compile. Send fewer."
            raise ApiError(message, "tools", "too_complex")
        schemas[name] = schema
    return schemas


def _without_patterns(value: Any) -> Any:
    """Leniency passes over unknown keywords, but not over a regex that looks around."""
    if isinstance(value, list):
        return list(map(_without_patterns, value))
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in _LITERAL_KEYS else _without_patterns(item)
        for key, item in value.items()
        if key != "pattern" or not isinstance(item, str)
    }
