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
PLAIN_KEYS = {  # of a schema, that allow no property but those that it lists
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

    def described(self, whole: bool = False) -> list[dict[str, Any]]:
        """If `whole`, each has a description and parameters, however empty."""
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        functions = (x | blank | x if whole else x for x in self.functions.values())
        return [{"type": "function", "function": each} for each in functions]


def read_tools(body: Fields, is_flat: bool = False) -> Tools:
    """In the Responses API a tool `is_flat`: its fields are in no object of their own."""
    if len(given := body.get("tools", list, [])) > MAX_TOOLS:
        raise mismatch("tools", f"at most {MAX_TOOLS} functions", len(given))
    functions = {}
    for tool in body.children("tools"):
        function = _read_function(tool, is_flat)
        name = function.require("name", str)
        if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) or name in functions:
            wanted = "unique, and of up to 64 letters, digits, dots, dashes and underscores"
            raise mismatch(function.path("name"), wanted, name)
        kinds = {"name": str, "description": str, "parameters": dict, "strict": bool}
        found = {key: function.get(key, kind) for key, kind in kinds.items()}
        functions[name] = {key: value for key, value in found.items() if value is not None}
    mode, names = _read_choice(body, functions, is_flat)
    if unknown := [name for name in names if name not in functions]:
        raise mismatch("tool_choice", "a function that is in tools", unknown[0])
    if mode == "required" and not names:
        raise ApiError("tool_choice requires a call, but there are no tools.", "tool_choice")
    offered = {} if mode == "none" else {name: functions[name] for name in names}
    return Tools(offered, mode == "required", body.get("parallel_tool_calls", bool, True))


def _read_function(tool: Fields, is_flat: bool) -> Fields:
    tool.choice("type", ["function"], "function")
    return tool if is_flat else tool.child("function")


def _read_choice(body: Fields, known: Collection[str], is_flat: bool) -> tuple[str, list[str]]:
    def name_of(tool: Fields) -> str:
        return str(_read_function(tool, is_flat).require("name", str))

    if not isinstance(body.table.get("tool_choice"), dict):
        return body.choice("tool_choice", _MODES, "auto"), list(known)
    choice = body.child("tool_choice")
    if choice.table.get("type") != "allowed_tools":
        return "required", [name_of(choice)]
    allowed = choice if is_flat else choice.child("allowed_tools")
    return allowed.choice("mode", _MODES[1:]), list(map(name_of, allowed.children("tools")))


def arguments_schema(name: str, parameters: Schema | None) -> Schema:
    arguments = {"$id": f"urn:zoo:function:{name}", **(parameters or {}), "type": "object"}
    if arguments.keys() <= PLAIN_KEYS and (not parameters or "properties" in parameters):
        arguments["additionalProperties"] = False  # A function would not know what to do with them.
    return arguments
