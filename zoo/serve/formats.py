"""Reads the form that a request demands of its replies, and writes it as llguidance's grammar."""

import json
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from zoo.serve.call_forms import PYTHON_TAG, CallForm
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch
from zoo.serve.grammar import SECONDS, Grammar
from zoo.serve.tools import Schema, Tools, arguments_schema
from zoo.tokenizer.markers import any_of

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
    calls: CallForm | None = None,
) -> Grammar | None:
    """For a reply in the form, or a call."""
    if not (tools and calls and tools.functions and (tools.required or tools.strict or form)):
        return compile_text(_grammar(form), form.param) if form else None
    if form:  # By itself, so that its faults are told as its own, and none is passed over.
        compile_text(_grammar(form), form.param)
    # Whatever must be enforced whole compiles with no leniency first.
    arguments = _argument_schemas(tools, compile_text)
    write = _bare_calls if calls.is_bare else _marked_calls
    return compile_text(write(arguments, calls, tools.required, form), "tools")


def _bare_calls(
    arguments: Mapping[str, Schema], calls: CallForm, required: bool, form: Format | None
) -> str:
    """A call and a reply in JSON begin alike, so they must be parts of one schema."""
    schemas: list[Schema] = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, "parameters": schema},
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        for name, schema in arguments.items()
    ]
    start = f"<[{calls.tokens[PYTHON_TAG]}]>? value" if PYTHON_TAG in calls.tokens else "value"
    if not required and form and form.schema is not None:
        schemas.append({"$id": "urn:zoo:reply"} | form.schema)  # Its references stay within it.
    elif not required:
        start += f" | {form.rule if form else _PROSE}"
    return f"{_OPTIONS}\nstart: {start}\nvalue: {_json({'anyOf': schemas}, lenient=True)}"


def _marked_calls(
    arguments: Mapping[str, Schema], calls: CallForm, required: bool, form: Format | None
) -> str:
    def literal(text: str) -> str:
        parts = filter(None, re.split(f"({any_of(calls.tokens).pattern})", text))
        return " ".join(
            f"<[{calls.tokens[part]}]>"
            if part in calls.tokens
            else json.dumps(part, ensure_ascii=False)
            for part in parts
        )

    rules, starts = [], []
    for number, (name, schema) in enumerate(arguments.items()):
        opening = literal(calls.opening + name + calls.middle)
        starts.append(f"{opening} arguments_{number} {literal(calls.closing)}")
        rules.append(f"arguments_{number}: {_json(schema, lenient=True)}")
    if not required:
        trigger = json.dumps(calls.trigger, ensure_ascii=False)
        rules.append(f"PROSE: /(?s:.+)/ & ~(/(?s:.*)/ {trigger} /(?s:.*)/)")
        rules.append(f"reply: {_rule(form) if form else 'PROSE'}")
        starts.append("reply")
    return "\n".join([_OPTIONS, f"start: {' | '.join(starts)}", *rules])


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


def _argument_schemas(tools: Tools, compile_text: Compile) -> dict[str, Schema]:
    """A tool that is not strict only advises, so it may have keywords that cannot be enforced."""
    schemas, deadline = {}, time.monotonic() + 4 * SECONDS
    for name, function in tools.functions.items():
        schema = arguments_schema(name, function.get("parameters"))
        is_strict = function.get("strict", False)
        try:
            compile_text(_grammar(Format("tools", schema), lenient=not is_strict), "tools")
        except ApiError as error:
            if is_strict or error.code == "too_complex":
                raise
            schema = _without_patterns(schema)
            compile_text(_grammar(Format("tools", schema), lenient=True), "tools")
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


def _grammar(form: Format, lenient: bool = False) -> str:
    return f"{_OPTIONS}\nstart: {_rule(form, lenient)}"


def _rule(form: Format, lenient: bool = False) -> str:
    return form.rule if form.schema is None else _json(form.schema, lenient)


def _json(schema: Schema, lenient: bool) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": lenient}})
