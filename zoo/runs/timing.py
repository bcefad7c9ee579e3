"""The seconds of training up to each checkpoint, kept apart so that equal runs' files are equal."""

import json
import math
from pathlib import Path

from zoo.base.errors import ZooError, check_format
from zoo.devices import ranks
from zoo.files.atomic import write_atomically
from zoo.files.json_file import read_object

FORMAT = 1


def read(path: Path) -> dict[int, float]:
    """By step. No result depends on them, so a lost or damaged file only restarts the clock."""
    try:
        table = read_object(path)
    except (ZooError, OSError):
        return {}
    check_format(table.get("format", FORMAT), FORMAT, path)
    entries = table["seconds"].items() if isinstance(table.get("seconds"), dict) else ()
    return {
        int(step): seconds
        for step, seconds in entries
        if step.isdecimal() and len(step) < 20 and type(seconds) is float and 0 < seconds < math.inf
    }


@ranks.on_first
def record(path: Path, step: int, seconds: float, kept: int) -> None:
    """Beside those of the `kept` checkpoints before it, which stay until this one is written."""
    earlier = sorted(entry for entry in read(path).items() if entry[0] < step)[-kept:]
    table = {"format": FORMAT, "seconds": dict([*earlier, (step, seconds)])}
    write_atomically(path, json.dumps(table).encode() + b"\n")
