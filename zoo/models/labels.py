"""A classifier's labels: as config.json has them, and which of them other data's stand for."""

import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.models.settings import read_labels

MAX_CLASSES = 2**20


def read_class_names(table: Mapping[str, Any]) -> tuple[str, ...]:
    """From transformers' config.json, with the names that it gives to classes that have none."""
    if (given := table.get("id2label")) is not None:
        return read_labels(given, "id2label")
    if type(count := table.get("num_labels", 2)) is not int or not 0 <= count <= MAX_CLASSES:
        raise ValueError(f"num_labels must be a whole number, not {reprlib.repr(count)}")
    return unnamed_classes(count)


def unnamed_classes(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{number}" for number in range(count))


def write_class_names(labels: Sequence[str]) -> dict[str, Any]:
    numbers = {label: number for number, label in enumerate(labels)}
    return {"id2label": dict(enumerate(labels)), "label2id": numbers} if labels else {}


def class_numbers(found: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """For each label that was `found`, its place among the `known` ones, if it has one.

    Case counts only where it tells two labels apart. Where no name matches, the labels 0 to n - 1
    are the numbers of a model's n classes, as in a data set whose model has `id2label`.
    """
    by_case = any(len({each.casefold() for each in side}) < len(side) for side in (found, known))
    spell = str if by_case else str.casefold
    places = {spell(label): number for number, label in enumerate(known)}
    numbers = [places.get(spell(label)) for label in found]
    if set(numbers) == {None} and set(found) == set(map(str, range(len(known)))):
        return [int(label) for label in found]
    return numbers


def told_apart(names: Sequence[str]) -> list[str]:
    """Classes of one name get their numbers too."""
    counts = Counter(names)
    return [f"{name} ({n})" if counts[name] > 1 else name for n, name in enumerate(names)]


def same_classes(found: Sequence[str], known: Sequence[str]) -> tuple[int, ...] | None:
    """As `class_numbers`, if the labels are all of the model's and no others."""
    numbers = tuple(number for number in class_numbers(found, known) if number is not None)
    return numbers if len(numbers) == len(found) == len(known) else None
