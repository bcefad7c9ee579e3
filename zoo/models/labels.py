"""Finds which of a classifier's classes the labels of other data stand for."""

from collections import Counter
from collections.abc import Sequence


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
