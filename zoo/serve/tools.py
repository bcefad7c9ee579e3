"""Reads the tools that a request offers, and gives the schema of their arguments."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch

MAX_TOOLS = 128

Message = dict[str, Any]
Schema = dict[str, Any]

_MODES = ("none", "auto", "required")
_PLAIN_KEYS = {  # of a schema, that allow no property but those that it lists
    *("$id", "$schema", "$defs", "definitions"),
    *("type", "title", "description", "properties", "required"),
}


@dataclass(frozen=True)
class Tools:
    functions: dict[str, dict[str, Any]]  # that the reply may call, by name
    required: bool
    parallel: bool

    @property
    def strict(self) -> bool:
        return any(function.get("strict") for function in self.functions.values())

    def described(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": each} for each in self.functions.values()]


def read_tools(body: Fields) -> Tools:
    if len(given := body.get("tools", list, [])) > MAX_TOOLS:
        raise mismatch("tools", f"at most {MAX_TOOLS} functions", len(given))
    functions = {}
    for tool in body.children("tools"):
        name, function = _read_name(tool), tool.child("function")
        if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) or name in functions:
            wanted = "unique, and of up to 64 letters, digits, dots, dashes and underscores"
            raise mismatch(function.path("name"), wanted, name)
        kinds = {"name": str, "description": str, "parameters": dict, "strict": bool}
        found = {key: function.get(key, kind) for key, kind in kinds.items()}
        functions[name] = {key: value for key, value in found.items() if value is not None}
    mode, names = _read_choice(body, functions)
    if unknown := [name for name in names if name not in functions]:
        raise mismatch("tool_choice", "a function that is in tools", unknown[0])
    if mode == "required" and not names:
        raise ApiError("tool_choice requires a call, but there are no tools.", "tool_choice")
    offered = {} if mode == "none" else {name: functions[name] for name in names}
    return Tools(offered, mode == "required", body.get("parallel_tool_calls", bool, True))


def _read_name(tool: Fields) -> str:
    tool.choice("type", ["function"], "function")
    name: str = tool.child("function").require("name", str)
    return name


def _read_choice(body: Fields, known: Collection[str]) -> tuple[str, list[str]]:
    if not isinstance(body.table.get("tool_choice"), dict):
        return body.choice("tool_choice", _MODES, "auto"), list(known)
    choice = body.child("tool_choice")
    if choice.table.get("type") != "allowed_tools":
        return "required", [_read_name(choice)]
    allowed = choice.child("allowed_tools")
    return allowed.choice("mode", _MODES[1:]), list(map(_read_name, allowed.children("tools")))


def arguments_schema(name: str, parameters: Schema | None) -> Schema:
    arguments = {"$id": f"urn:zoo:function:{name}", **(parameters or {}), "type": "object"}
    if arguments.keys() <= _PLAIN_KEYS and (not parameters or "properties" in parameters):
        arguments["additionalProperties"] = False  # A function would not know what to do with them.
    return arguments
