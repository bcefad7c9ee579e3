"""Makes classes of a table's labels, as they are spelt there."""

import logging
import re
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from zoo.data.text import rows
from zoo.data.text.fields import listed
from zoo.errors import ZooError

MAX_CLASSES = 10_000
RARE = 1 / 3  # A spelling with less than this share of the usual one's rows is a slip.

_DECIMAL = re.compile(r"[-+]?(\d*\.\d+|\d+,(\d\d?|\d{4,})|\d+(?=e-))(e[-+]?\d+)?", re.IGNORECASE)
_SHORT_WORDS = ("no", "ok", "ja", "si", "sí", "up")

log = logging.getLogger(__name__)


@dataclass
class Label:
    """Where a spelling first is, and how many rows have it."""

    file: Path
    line: int
    count: int = 0


def find_classes(labels: Mapping[str, Label], case: str) -> list[str]:
    """Sorted, and each by its first spelling. `case` is the setting data.label_case."""
    for name, label in labels.items():
        if _DECIMAL.fullmatch(name):
            raise ZooError(
                f"{label.file}, line {label.line}: the label {name} is a decimal. Such labels ask "
                "for regression, and only classes are trained. Round them, or give them names."
            )
    groups: dict[str, list[str]] = {}
    for name in labels:
        groups.setdefault(name if case == "distinct" else _key(name), []).append(name)
    for spellings in groups.values():
        first = labels[spellings[0]]
        if len(spellings) > 1:
            if case == "auto" and not _are_slips(spellings, labels, list(groups.values())):
                raise ZooError(
                    f"{first.file} has the labels {listed(spellings)}, which differ only in case. "
                    "If they are different classes, add --set data.label_case=distinct; if they "
                    "are one, --set data.label_case=merged."
                )
            log.info("The labels %s are one class.", listed(spellings))
        elif first.count == 1:
            message = "%s, line %d: no other row has the label %r. Is it a class?"
            log.warning(message, first.file, first.line, spellings[0])
    return sorted((spellings[0] for spellings in groups.values()), key=_place)


def number_labels(labels: Mapping[str, Label], classes: Sequence[str]) -> dict[str, int]:
    """A label is the class that is spelt so, or else the only one that differs in case."""
    alike: dict[str, list[int]] = {}
    for number, name in enumerate(classes):
        alike.setdefault(_key(name), []).append(number)
    if not any(map(str.isdecimal, classes)):  # A model may have words where a table has numbers.
        alike |= {str(number): [number] for number in range(len(classes))}
    exact, numbers = {name: [number] for number, name in enumerate(classes)}, {}
    for name, label in labels.items():
        if len(found := exact.get(name) or alike.get(_key(name), [])) != 1:
            fault = f"its label {name!r} is not among those trained on, {reprlib.repr([*classes])}"
            raise rows.row_error(label.file, label.line, fault)
        numbers[name] = found[0]
    return numbers


def _are_slips(spellings: list[str], labels: Mapping[str, Label], every: list[list[str]]) -> bool:
    """Case tells M from m, and Polish from polish. It does not where a word's other spellings are
    rare, or where most labels have several."""
    if len({unicodedata.normalize("NFKC", name) for name in spellings}) == 1:
        return True
    key = _key(spellings[0])
    is_yes_or_no = {_key(group[0]) for group in every} in ({"y", "n"}, {"t", "f"})
    if len(key) <= 2 and key not in _SHORT_WORDS and not is_yes_or_no:
        return False
    *others, usual = sorted(labels[name].count for name in spellings)
    is_rare = others[-1] == 1 or others[-1] < RARE * usual
    return is_rare or 2 * sum(len(group) > 1 for group in every) > len(every)


def _key(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold()


def _place(name: str) -> tuple[bool, int, str, str]:
    """Numbers come first, by their value."""
    is_number = bool(re.fullmatch(r"-?\d{1,18}", key := _key(name)))
    return not is_number, int(key) if is_number else 0, key, name
