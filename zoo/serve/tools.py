"""Tool calls in Llama 3's format, {"name": ..., "parameters": {...}}: asked for, and read back."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch

MAX_TOOLS = 128
CALL_TAG = "<|python_tag|>"  # which Llama 3 may write before a call

Message = dict[str, Any]
Schema = dict[str, Any]

_MODES = ("none", "auto", "required")
_PLAIN_KEYS = {  # of a schema, that allow no property but those that it lists
    *("$id", "$schema", "$defs", "definitions"),
    *("type", "title", "description", "properties", "required"),
}
_BETWEEN = " \t\r\n;,"  # calls
_MAX_OPENING = 200  # characters of a call before its arguments
_OPENING = re.compile(
    r'[\s;,]*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"(?:name|function)"\s*:\s*"([\w.-]+)"\s*'
    r'(?:,\s*"(?:parameters|arguments)"\s*:\s*(?=\{)|(?=\}))'
)
_INSTRUCTION = (
    "You can call the functions below. To call one, reply with nothing but JSON in the form "
    '{"name": the function\'s name, "parameters": an object with its arguments}.'
)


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

    def schemas(self, check: Callable[[Sequence[Schema], str], object]) -> list[Schema]:
        """If `check` refuses a function's, it takes any object, unless it is strict."""
        found = []
        for name, function in self.functions.items():
            try:
                check([schema := _call_schema(name, function.get("parameters"))], "tools")
            except ApiError:
                if function.get("strict"):
                    raise
                schema = _call_schema(name, {"type": "object"})
            found.append(schema)
        return found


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


def _call_schema(name: str, parameters: dict[str, Any] | None) -> dict[str, Any]:
    arguments = {"$id": f"urn:zoo:function:{name}", **(parameters or {}), "type": "object"}
    if arguments.keys() <= _PLAIN_KEYS and (not parameters or "properties" in parameters):
        arguments["additionalProperties"] = False  # A function would not know what to do with them.
    return {
        "type": "object",
        "properties": {"name": {"const": name}, "parameters": arguments},
        "required": ["name", "parameters"],
        "additionalProperties": False,
    }


def knows_tools(template: str) -> bool:
    """Whether a chat template itself writes tools and their calls in this format."""
    return "tools" in template and '"parameters"' in template


def spell_out(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """For any other template: the tools, the calls and their results as ordinary messages."""
    plain = list(map(_as_text, messages))
    if tools.functions:
        lines = [json.dumps(each, ensure_ascii=False) for each in tools.functions.values()]
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, _INSTRUCTION, *lines])})
    return plain


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"The function returned: {message['content']}"}
    if "tool_calls" not in message:
        return message
    function = message["tool_calls"][0]["function"]
    call = {"name": function["name"], "parameters": function["arguments"]}
    return {"role": "assistant", "content": json.dumps(call, ensure_ascii=False)}


@dataclass(frozen=True)
class CallPiece:
    index: int
    name: str | None  # in a call's first piece
    arguments: str


class CallReader:
    """Tells calls from content while a reply arrives, and passes arguments on as they come."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self.calls = 0
        self._held = ""
        self._is_content = not tools.functions
        self._depth = 0  # in a call's brackets: 1 is the call's own, more its arguments'
        self._has_arguments = self._in_string = self._escaped = False

    @property
    def is_whole(self) -> bool:
        """Whether there are calls, and the last has ended."""
        return self.calls > 0 and not self._depth

    def push(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        """The content and the pieces of calls that are certain by now."""
        pieces = list[CallPiece]()
        self._held += text
        while self._held and not self._is_content:
            if self._depth:
                arguments = self._scan()
                pieces += [CallPiece(self.calls - 1, None, arguments)] if arguments else []
            elif opening := self._open():
                pieces.append(opening)
            elif last or not self._may_open():
                self._is_content = True
            else:
                break
        content = ""
        if self._is_content and (not self.calls or self._held.strip(_BETWEEN)):
            content, self._held = self._held, ""
        return content, [piece for piece in pieces if self._tools.parallel or not piece.index]

    def _may_open(self) -> bool:
        return len(self._held) < _MAX_OPENING and self._held.lstrip(_BETWEEN)[:1] in "{"

    def _open(self) -> CallPiece | None:
        found = _OPENING.match(self._held, 0, _MAX_OPENING)
        if not found or found[1] not in self._tools.functions:
            return None
        self._held = self._held[found.end() :]
        self._depth, self._has_arguments = 1, self._held[0] == "}"
        self.calls += 1
        return CallPiece(self.calls - 1, found[1], "{}" if self._has_arguments else "")

    def _scan(self) -> str:
        """Takes what is held, up to the end of the call, and returns the arguments' part of it."""
        arguments, taken = [], 0
        for letter in self._held:
            taken += 1
            if self._in_string:
                self._in_string = self._escaped or letter != '"'
                self._escaped = not self._escaped and letter == "\\"
            elif letter == '"':
                self._in_string = True
            else:
                self._depth += (letter in "{[") - (letter in "}]")
            if not self._has_arguments:
                arguments.append(letter)
                self._has_arguments = self._depth == 1
            if not self._depth:
                break
        self._held = self._held[taken:]
        return "".join(arguments)
