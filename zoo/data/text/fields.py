"""The rule that every reader of rows follows, so that no field is dropped in silence.

A field is used; or it has a meaning that the reader does not honour, and is refused by name; or it
is harmless, like an id; or it is unknown, and the run names it in its first lines.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from zoo.data.layout import TRAIN, split_named
from zoo.data.text.rows import ColumnError

NAMED = 12  # Of the unused fields. Rows may hold any number of them.

SPLIT_FIELDS = ("split", "set", "subset", "partition")
# What says where a row came from, and nothing of what is to be learnt from it.
_HARMLESS = re.compile(
    r"(.*[_ .-])?(g?u?u?id|idx|index|no|nr|hash|source|url|link|date|time|timestamp|datetime|year)"
    r"|(created|updated|modified|published)(_at|_on|_utc)?|date[_ ].*|unnamed: \d+|__\w+__|#|"
    r"|meta|metadata|origin|dataset|file|filename|path|licen[cs]e|lang|language|version"
    r"|author|user|username|annotator|notes?"
)


def is_harmless(name: str) -> bool:
    return bool(_HARMLESS.fullmatch(name))


def is_blank(value: Any) -> bool:
    """Tables and the datasets library give every row every field. False and 0 are values."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or value in ([], {})


class Ledger:
    """Keeps account of the fields of a data set's rows."""

    def __init__(self, refused: Mapping[str, str]) -> None:
        """`refused` ends the sentence "its field 'NAME' ..." with a meaning and a remedy."""
        self._refused = refused
        self._used: dict[str, None] = {}  # These two are ordered sets.
        self._unknown: dict[str, None] = {}
        self._splits: set[str] = set()

    def enter(self, fields: Mapping[str, Any], used: Collection[str]) -> None:
        """Accounts for a row, or for an object within one, of which the reader took `used`."""
        for name, value in fields.items():
            if is_blank(value):
                continue
            if name in used:
                self._used[name] = None
            elif name in self._refused:
                raise ColumnError(f"its field {name!r} {self._refused[name]}. {_ignoring(name)}")
            elif name in SPLIT_FIELDS and (split := split_named(str(value))[0]):
                self._check_split(name, split)
            elif len(self._unknown) <= NAMED and not is_harmless(name):
                self._unknown[name] = None

    def pass_over(self, names: Collection[str]) -> None:
        """They are named as unused, whatever they mean."""
        self._unknown |= dict.fromkeys(names)

    @property
    def used(self) -> str:
        return listed(self._used)

    @property
    def unknown(self) -> str:
        return listed(self._unknown)

    @property
    def unused(self) -> str:
        """A sentence to append, with a space before it, or nothing."""
        return f" Not used: {listed(self._unknown)}." if self._unknown else ""

    def _check_split(self, name: str, split: str) -> None:
        self._splits.add(split)
        if TRAIN in self._splits and len(self._splits) > 1:
            raise ColumnError(
                f"its field {name!r} sets rows to train on apart from others. Name them, as in "
                "--split train --validation-split test, or save each in a file of its name"
            )


def _ignoring(name: str) -> str:
    return f"To train as if the field were not there, add --set data.ignore_columns={name}"


def listed(names: Collection[str]) -> str:
    shown = [repr(name[:60]) for name in list(names)[:NAMED]]
    return ", ".join(shown) + (" and more" if len(names) > NAMED else "")
