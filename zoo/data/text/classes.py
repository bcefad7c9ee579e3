"""Makes classes of a table's labels, as they are spelt there."""

import logging
import re
import reprlib
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike

import numpy as np
from numpy.typing import NDArray

from zoo.base.errors import ZooError
from zoo.data.text import rows
from zoo.data.text.fields import listed

MAX_CLASSES = 10_000
FEW_CLASSES = 20  # Up to so many numbers are classes, however seldom they repeat.
RARE = 1 / 3  # A spelling with less than this share of the usual one's rows is a slip.

DECIMAL = re.compile(r"[-+]?(\d*\.\d+|\d+,(\d\d?|\d{4,})|\d+(?=e-))(e[-+]?\d+)?", re.IGNORECASE)
_NONE = {"-1", "-100"}  # As the datasets library and PyTorch mark a row with no label.
_AMOUNT = re.compile(r"[-+]?[$€£]?\d[\d,.]* ?[%$€£]?")
_SHORT_WORDS = ("no", "ok", "ja", "si", "sí", "up")

log = logging.getLogger(__name__)


@dataclass
class Label:
    """Where a spelling first is, and how many rows have it."""

    file: PathLike[str]
    line: int
    code: int
    count: int = 0


class Labels:
    """The spellings that a table's labels have, each with a code, until all have been seen."""

    def __init__(self) -> None:
        self.found: dict[str, Label] = {}

    def enter(self, name: str, file: PathLike[str], line: int, count: int = 1) -> int:
        if name not in self.found:
            if len(self.found) == MAX_CLASSES:
                raise ZooError(
                    f"{file} has over {MAX_CLASSES:,} labels. Name their column with "
                    "--column label=NAME."
                )
            self.found[name] = Label(file, line, len(self.found))
        self.found[name].count += count
        return self.found[name].code

    def numbered(
        self, classes: Sequence[str], case: str
    ) -> tuple[tuple[str, ...], NDArray[np.int64]]:
        """The `classes`, or with none given those that it finds; and the class of each code."""
        classes = tuple(classes or find_classes(self.found, case))
        numbers = number_labels(self.found, classes)
        return classes, np.array([numbers[name] for name in self.found], np.int64)


def find_classes(labels: Mapping[str, Label], case: str) -> list[str]:
    """Sorted, and each by its first spelling. `case` is the setting data.label_case."""
    _check_are_classes(labels)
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
    lone = [name for name, *others in groups.values() if not others and labels[name].count == 1]
    for name in lone[:1]:
        message = "%s: no other row has the label %r. Is it a class?"
        log.warning(message, rows.place(labels[name].file, labels[name].line), name)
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


def seldom_repeat(names: Collection[str], rows: int) -> bool:
    """Whether these are numbers, and too many for the classes of so many rows."""
    return all(map(_AMOUNT.fullmatch, names)) and len(names) > max(rows / 2, FEW_CLASSES)


def lists_several(name: str, names: Collection[str]) -> bool:
    """Whether the label is several numbers, or is made of others. But 1 000 is one number."""
    parts = [part.strip() for part in re.split("[|;,]", name)]
    is_mixture = len(parts) > 1 and all(part in names for part in parts)
    return is_mixture or bool(re.fullmatch(r"\d+( \d{1,2}| \d{4,})+", name))


def _check_are_classes(labels: Mapping[str, Label]) -> None:
    """Labels may also be amounts, several classes in one cell, or a mark that there is none."""
    total = sum(label.count for label in labels.values())
    numbers = sum(bool(_AMOUNT.fullmatch(name)) for name in labels)
    are_amounts = seldom_repeat(labels, total)
    counts_up = labels.keys() - _NONE == set(map(str, range(len(labels) - 1)))
    for name, label in labels.items():
        is_stray = name == "-100" or (name == "-1" and len(labels) > 3 and label.count < total / 20)
        if DECIMAL.fullmatch(name) or are_amounts:
            fault = (
                f"is {'one of many numbers that seldom repeat' if are_amounts else 'a decimal'}. "
                "For regression, add --set task.name=scored_text; for classes, round them to a "
                "few whole numbers, or give them names"
            )
        elif lists_several(name, labels):
            fault = (
                "lists several classes. Add --set task.name=multilabel_text, or name the mixture"
            )
        elif (is_stray and counts_up) or (name in _NONE and numbers == 1 < len(labels)):
            fault = "marks a row with no label. Remove those rows, or give their class a name"
        else:
            continue
        raise ZooError(f"{rows.place(label.file, label.line)}: the label {name[:80]} {fault}.")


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
