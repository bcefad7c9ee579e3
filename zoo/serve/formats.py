"""Reads the form that a request demands of its replies, and writes it as llguidance's grammar."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch
from zoo.serve.grammar import SECONDS, Grammar
from zoo.serve.tools import Schema, Tools, call_schema

Compile = Callable[[str, str], Grammar]  # of a grammar's text, and the field that it is from

# With free white space, a weak model fills its reply with nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Forced text would be tokenized, and a special token's spelling in it would become that token.
_OPTIONS = '%llguidance {"no_forcing": true}'
_PROSE = r"/\s*[^{\s](?s:.*)/"  # any text that could not be taken for a call
_LITERAL_KEYS = ("const", "enum")  # whose values are data, and no schemas


@dataclass(frozen=True)
class Format:
    """Either a JSON schema, or a rule's right side in Lark's syntax."""

    param: str
    schema: Schema | None = None
    rule: str = ""


def read_format(body: Fields) -> Format | None:
    """In OpenAI's, vLLM's or llama.cpp's words."""
    outputs = body.child("structured_outputs")
    for name in ("grammar", "structural_tag", "whitespace_pattern"):
        outputs.refuse(name, "Give json, regex or choice.", "")
    outputs.refuse("disable_additional_properties", "Say so in the schema.", False)
    found = [
        _read_response_format(body.child("response_format")),
        *(_read_schema(body, name) for name in ("json_schema", "guided_json")),
        _read_schema(outputs, "json"),
        _read_regex(body, "guided_regex"),
        _read_regex(outputs, "regex"),
        _read_choice(body, "guided_choice"),
        _read_choice(outputs, "choice"),
    ]
    if outputs.get("json_object", bool):
        found.append(Format(outputs.path("json_object"), {"type": "object"}))
    if outputs.table and not any(each and each.param.startswith("structured_") for each in found):
        wanted = "an object with json, json_object, regex or choice"
        raise mismatch("structured_outputs", wanted, outputs.table)
    if len(given := [each for each in found if each]) > 1:
        first, second = given[0].param, given[1].param
        raise ApiError(f"{first} and {second} both give the reply's form. Send only one.", second)
    return given[0] if given else None


def compile_format(
    form: Format | None,
    compile_text: Compile,
    tools: Tools | None = None,
    tag: str = "",
    key: str = "parameters",
) -> Grammar | None:
    """For a reply in the form, or a call with its arguments at `key`, which `tag` may lead."""
    if not (tools and tools.functions and (tools.required or tools.strict or form)):
        return compile_text(_grammar(form), form.param) if form else None
    if form:  # By itself, so that its faults are told as its own, and none is passed over.
        compile_text(_grammar(form), form.param)
    calls = _call_schemas(tools, key, compile_text)
    start = f"{tag}? value" if tag else "value"
    if not tools.required:
        if form and form.schema is not None:
            calls.append(form.schema)
        else:
            start += f" | {form.rule if form else _PROSE}"
    # Whatever must be enforced whole has compiled with no leniency by now.
    return compile_text(_json_grammar(calls, start, lenient=True), "tools")


def _read_response_format(form: Fields) -> Format | None:
    if not form.table:
        return None
    kind = form.choice("type", ("text", "json_object", "json_schema"))
    if kind == "text":
        return None
    holder = form  # llama.cpp takes the schema beside the type.
    if kind == "json_schema" and form.get("schema", dict) is None:
        form.require("json_schema")
        holder = form.child("json_schema")
        if "schema" not in holder.table and holder.table.keys() & {"type", "properties", "$ref"}:
            holder.require("schema")  # The schema has been put one level too high.
    return Format("response_format", holder.get("schema", dict, {"type": "object"}))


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
    rule = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return Format(fields.path(name), rule=rule.replace("\x7f", r"\u007f"))


def _call_schemas(tools: Tools, key: str, compile_text: Compile) -> list[Schema]:
    """A tool that is not strict only advises, so it may have keywords that cannot be enforced."""
    schemas, deadline = [], time.monotonic() + 4 * SECONDS
    for name, function in tools.functions.items():
        schema = call_schema(name, function.get("parameters"), key)
        is_strict = function.get("strict", False)
        try:
            compile_text(_json_grammar([schema], lenient=not is_strict), "tools")
        except ApiError as error:
            if is_strict or error.code == "too_complex":
                raise
            compile_text(
                _json_grammar([schema := _without_patterns(schema)], lenient=True), "tools"
            )
        if time.monotonic() > deadline:
            message = f"tools take over {4 * SECONDS:g} seconds to compile. Send fewer."
            raise ApiError(message, "tools", "too_complex")
        schemas.append(schema)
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


def _grammar(form: Format) -> str:
    if form.schema is None:
        return f"{_OPTIONS}\nstart: {form.rule}"
    return _json_grammar([form.schema])


def _json_grammar(schemas: Sequence[Schema], start: str = "value", lenient: bool = False) -> str:
    """Its rule `value` is a value of any of the schemas."""
    # With an id of its own, each schema's references stay within it.
    parts = [{"$id": f"urn:zoo:{number}"} | schema for number, schema in enumerate(schemas)]
    whole = schemas[0] if len(schemas) == 1 else {"anyOf": parts}
    whole = whole | {"x-guidance": _LAYOUT | {"lenient": lenient}}
    return f"{_OPTIONS}\nstart: {start}\nvalue: %json {json.dumps(whole)}"
