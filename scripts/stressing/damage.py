"""Damages a file's bytes: blindly, or a value at a time so that the damage gets past the syntax."""

import json
import re
from contextlib import suppress
from random import Random
from typing import Any

_PIECES = (
    *(bytes([each]) for each in b"\"'\\,;\t|\n\r\0[]{}=#.-:\xff\x1a"),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\x1f\x8b", b"\xed\xa0\x80", b"\\ud800", b"\\u0000"),
    *("²".encode(), "٣".encode(), b"{{", b"{%", b"9" * 5000, b"[" * 3000, b'{"a":' * 3000),
)
_VALUES: tuple[Any, ...] = (
    *(0, -1, 1, 3, 2**31, 2**63, 10**400, 0.5, 1e308, -1e-320, float("nan"), float("inf")),
    *(True, None, "", " ", "x", "1", "é\0", "\ud800", [], [[]], [None], [0], ["x"], {}, {"a": {}}),
)
_NUMBERS = (0, 1, 2, 7, 255, 2**15, 2**16 - 1, 2**31 - 1, 0x7FC00000, 2**32 - 1, 2**63, 2**64 - 1)
_ASSIGNED = re.compile(rb"(?<== )[^\n]+|(?<=,)[^,\n]+")  # A value in TOML, or a table's cell.
_HEAD_BYTES = 400  # Binary formats keep most of their structure there.


def damage(content: bytes, random: Random) -> bytes:
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        changed = _change_a_value(content, random) if random.random() < 0.5 else None
        content = _change_bytes(content, random) if changed is None else changed
    return content


def _change_bytes(content: bytes, random: Random) -> bytes:
    reach = random.choice((_HEAD_BYTES, 16 * _HEAD_BYTES, len(content)))
    start = random.randint(0, min(reach, len(content)))
    before, after, length = content[:start], content[start:], random.choice((1, 2, 4, 8, 40))
    number = random.choice(_NUMBERS).to_bytes(8, "little")[:length]
    return before + random.choice(
        (
            b"",
            after[length:],
            after[:length] + after,
            random.choice(_PIECES) + after,
            random.randbytes(length) + after[length:],
            number + after[len(number) :],
            number[::-1] + after[len(number) :],
        )
    )


def _change_a_value(content: bytes, random: Random) -> bytes | None:
    """In a safetensors header, a JSON file, one of its lines, or else TOML or a table."""
    end = 8 + int.from_bytes(content[:8], "little")
    with suppress(ValueError, RecursionError):
        if content[8:9] == b"{" and end <= len(content):
            header = _changed_json(content[8:end], random)
            return len(header).to_bytes(8, "little") + header + content[end:]
        return _changed_json(content, random)
    lines = content.split(b"\n")
    with suppress(ValueError, RecursionError):
        number = random.randrange(len(lines))
        lines[number] = _changed_json(lines[number], random)
        return b"\n".join(lines)
    if b"\0" in content or not (places := list(_ASSIGNED.finditer(content))):
        return None
    value = json.dumps(random.choice(_VALUES)).replace("NaN", "nan").replace("Infinity", "inf")
    start, end = random.choice(places).span()
    return content[:start] + value.encode() + content[end:]


def _changed_json(content: bytes, random: Random) -> bytes:
    return json.dumps(_changed(json.loads(content), random)).encode()


def _changed(value: Any, random: Random) -> Any:
    if isinstance(value, str) and value.startswith('{"'):  # A checkpoint's note.
        return _changed_json(value.encode(), random).decode()
    if not isinstance(value, dict | list) or not value or random.random() < 0.1:
        return random.choice(_VALUES)
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value, dict) and "__metadata__" in value and random.random() < 0.5:
        key = "__metadata__"
    if random.random() < 0.1:
        del value[key]
    else:
        value[key] = _changed(value[key], random)
    return value
