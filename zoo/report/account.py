"""All that a report says of a run, and report.json, which keeps what the run's other files lack."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from zoo.base.errors import ZooError, check_format
from zoo.files.atomic import write_atomically

FORMAT = 1
NOTE_FILE, PAGE_FILE = "report.json", "report.html"
_LAST_DATE = 2**35  # Seconds since 1970, which every system can show.
_OWN_SECTIONS = ("Curves", "Data", "Settings")
_KEPT = {
    **{"state": str, "message": str, "step": int, "steps": int, "began": float, "updated": float},
    **dict.fromkeys(("facts", "results", "sections"), dict),
}

Record = Mapping[str, float]  # A step's metrics, with its `step`.
State = Literal["running", "finished", "stopped", "diverged", "failed", "killed"]


@dataclass(frozen=True)
class Account:
    folder: Path
    settings: Mapping[str, Any]  # The table of config.toml.
    records: Sequence[Record] = ()
    state: State = "finished"
    message: str = ""  # Why it has not finished, and what to do.
    step: int = 0
    steps: int = 0  # That it is to take, or 0 if that is not known.
    began: float = 0.0  # In seconds since 1970, or 0 if it is not known.
    updated: float = field(default_factory=time.time)
    facts: Mapping[str, Any] = field(default_factory=dict)  # Of the model and the data.
    results: Mapping[str, Any] = field(default_factory=dict)
    sections: Mapping[str, str] = field(default_factory=dict)  # The task's HTML, by heading.

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def progress(self) -> str:
        return f"step {self.step:,}" + (f" of {self.steps:,}" if self.steps else "")

    def setting(self, key: str) -> Any:
        section, _, name = key.partition(".")
        return self.settings.get(section, {}).get(name)

    def write_note(self) -> None:
        note = {"format": FORMAT, **{name: getattr(self, name) for name in _KEPT}}
        write_atomically(self.folder / NOTE_FILE, json.dumps(note, default=str).encode() + b"\n")


def read_note(folder: Path) -> dict[str, Any]:
    """Fields of an Account. No result depends on the note, so a damaged one counts as none."""
    try:
        note = json.loads((folder / NOTE_FILE).read_bytes())
        check_format(note["format"], FORMAT, folder / NOTE_FILE)
        kept = {name: note[name] for name in _KEPT}
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        return {}
    is_sound = (
        all(isinstance(kept[name], kind) for name, kind in _KEPT.items())
        and kept["state"] in get_args(State)
        and all(0 <= kept[name] < _LAST_DATE for name in ("began", "updated"))
    )
    return kept if is_sound else {}


def sections_of_page(folder: Path) -> dict[str, str]:
    """Where there is no note, as in a run of zoo 0.1.0, only the page has the task's sections."""
    try:
        page = (folder / PAGE_FILE).read_text("utf-8", "replace")
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ZooError(f"cannot read {folder / PAGE_FILE}: {error.strerror}.") from error
    _, *parts = re.split(r"<h2>([\w ,-]+)</h2>\n", page.partition("</body>")[0])
    found = dict(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))
    return {name: html for name, html in found.items() if name not in _OWN_SECTIONS}
