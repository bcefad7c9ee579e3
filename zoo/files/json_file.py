"""Reads and writes the JSON files of a model's folder, which people also edit by hand."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.base.errors import ZooError
from zoo.files.atomic import write_atomically
from zoo.files.text import read_text

MAX_BYTES = 2**24


def read_object(path: Path, optional: bool = False) -> dict[str, Any]:
    """The file's object. An `optional` file that does not exist counts as an empty one."""
    if optional and not path.exists():
        return {}
    remedy = "Mend the file, or download it again."
    try:
        value = json.loads(read_text(path, MAX_BYTES))
    except json.JSONDecodeError as error:
        raise ZooError(f"{path}, line {error.lineno}: not JSON ({error.msg}). {remedy}") from error
    except (RecursionError, ValueError) as error:
        raise ZooError(f"{path} nests too deeply or has too long a number. {remedy}") from error
    if not isinstance(value, dict):
        raise ZooError(f"{path} must hold one JSON object, in braces. {remedy}")
    return value


def write_object(path: Path, value: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(value, indent=2).encode() + b"\n")
