"""Reads sentences with a tag for each word: rows of two lists, or CoNLL's word to a line."""

import hashlib
import json
import logging
import re
from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from zoo.base.errors import ZooError
from zoo.data.order import Indices
from zoo.data.sources import DataFile
from zoo.data.spool import Spool
from zoo.data.text import cells, rows
from zoo.data.text.classes import Labels
from zoo.data.text.fields import Ledger, listed
from zoo.data.text.files import holds_rows
from zoo.data.text.labelled import declared_classes
from zoo.data.text.messages import first_of
from zoo.files.text import read_head
from zoo.models.labels import same_classes

WORD_COLUMNS = ("tokens", "words")
_TAG_COLUMN = re.compile(r"(.*_)?(tags|labels)|label|ner|[ux]?pos")
_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
_NOT_A_WORD = re.compile(r"-DOCSTART-|# ([\w.]+ =|id\s)")  # The marks of documents and sentences.

Sentence = tuple[int, list[str], list[str]]  # Its line, its words and their tags.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaggedTexts:
    words: Spool[list[str]]
    codes: Spool[NDArray[np.int32]]  # Of each word's tag, as it is spelt.
    sources: NDArray[np.int16]
    taken: dict[str, str]
    numbers: NDArray[np.int64]  # The class of each code.
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.words)

    def tags(self, index: int) -> NDArray[np.int64]:
        return self.numbers[self.codes[index]]

    def take(self, indices: Indices) -> Self:
        words, codes = self.words.take(indices), self.codes.take(indices)
        return replace(self, words=words, codes=codes, sources=self.sources[indices])

    def numbered_as(self, classes: Sequence[str]) -> Self:
        numbers = np.array(same_classes(self.classes, classes), np.int64)
        return replace(self, numbers=numbers[self.numbers], classes=tuple(classes))

    @property
    def strata(self) -> NDArray[Any]:
        return np.zeros(len(self))

    @property
    def digest(self) -> str:
        total = hashlib.sha256(json.dumps(self.classes).encode())
        for index, words in enumerate(self.words):
            total.update(json.dumps(words).encode() + self.tags(index).tobytes())
        return total.hexdigest()


def read_tagged(
    files: Sequence[DataFile], words: str, tags: str, classes: Sequence[str], case: str
) -> TaggedTexts:
    """`words` and `tags` are the columns that the user has named, if any."""
    texts: Spool[list[str]] = Spool(lambda each: json.dumps(each).encode(), json.loads)
    codes, sources, labels, ledger = Spool.of_numbers(), array("h"), Labels(), Ledger({})
    taken, declared = dict[str, str](), list[tuple[str, ...]]()
    for file in files:
        if is_conll(file):
            sentences, taken["label_column"] = _conll_sentences(file), "the last of each line"
            declared.append(())
        else:
            named = _columns(file, *_mapped(file, words, tags))
            sentences = _row_sentences(file, *named, ledger)
            taken |= dict(zip(("text_column", "label_column"), named, strict=True))
            declared.append(file.classes(named[1]))
        for line, own_words, own_tags in sentences:
            texts.extend([own_words])
            codes.extend([[labels.enter(tag, file, line) for tag in own_tags]])
            sources.append(file.source)
    if not texts:
        raise ZooError(f"{files[0]} has no sentences with words and tags.")
    classes, numbers = labels.numbered(classes or declared_classes(declared), case)
    taken |= {"unused_columns": ledger.unknown} if ledger.unknown else {}
    return TaggedTexts(texts, codes, np.asarray(sources), taken, numbers, classes)


def is_conll(file: DataFile) -> bool:
    """By its ending, or by lines that each end in the tag of an entity."""
    if (ending := rows.suffix(file.path)) in (".conll", ".iob", ".iob2", ".bio"):
        return True
    if holds_rows(file.path) and ending != ".tsv":
        return False
    lines = [_fields(line) for line in read_head(file.path).strip().splitlines()[:-1]]
    is_parted = [] in lines  # A blank line ends a sentence.
    tagged = [each[1:] and _ENTITY_TAG.fullmatch(each[-1]) for each in lines if each]
    return is_parted and bool(tagged) and all(tagged)


def holds_tags(file: DataFile, words: str, tags: str) -> bool:
    """Whether its first row has a list of words, and a column that may have their tags."""
    if is_conll(file):
        return True
    words, tags = _mapped(file, words, tags)
    try:
        fields = _first_row(file, words, tags)
    except ZooError:
        return False
    return any(cells.is_list(fields[name]) for name in _word_columns(fields, words))


def _mapped(file: DataFile, words: str, tags: str) -> tuple[str, str]:
    """What --column has made comes before any other name."""
    made = file.mapping.made
    return (
        first_of((*WORD_COLUMNS, "text"), made) or words,
        first_of(("tags", "labels", "label"), made) or tags,
    )


def _word_columns(names: Collection[str], words: str) -> list[str]:
    return [each for each in ([rows.field_name(words)] if words else WORD_COLUMNS) if each in names]


def _tag_columns(names: Collection[str], tags: str) -> list[str]:
    if tags:
        return [each for each in names if each == rows.field_name(tags)]
    usual = [each for each in names if _TAG_COLUMN.fullmatch(each)]
    return [each for each in usual if each in ("labels", "tags")] or usual


def _read(file: DataFile, words: str, tags: str) -> rows.Rows:
    def is_header(names: Collection[str]) -> bool:
        return bool(_word_columns(names, words) and _tag_columns(names, tags))

    return file.rows(is_header, _wanted(words, tags))


def _wanted(words: str, tags: str) -> str:
    return (
        f"the lists {words or 'tokens'} and {tags or 'tags'} (name others with "
        "--column text=NAME and --column label=NAME)"
    )


def _first_row(file: DataFile, words: str, tags: str) -> dict[str, Any]:
    for line, row in _read(file, words, tags):
        fields = rows.named_fields(row, "a row") if isinstance(row, dict) else {}
        if _word_columns(fields, words) and _tag_columns(fields, tags):
            return fields
        raise rows.row_error(file, line, rows.ColumnError(f"it needs {_wanted(words, tags)}"))
    raise ZooError(f"{file} has no rows. It needs {_wanted(words, tags)}.")


def _columns(file: DataFile, words: str, tags: str) -> tuple[str, str]:
    names = _first_row(file, words, tags)
    if len(rivals := _tag_columns(names, tags)) > 1:
        raise ZooError(
            f"{file} has several columns that may be the tags: {listed(rivals)}. "
            "Name one with --column label=NAME."
        )
    return _word_columns(names, words)[0], rivals[0]


def _row_sentences(file: DataFile, words: str, tags: str, ledger: Ledger) -> Iterator[Sentence]:
    blank = []
    for line, row in _read(file, words, tags):
        try:
            ledger.enter(fields := rows.named_fields(row, "a row"), (words, tags))
            own = [rows.cell_text(each, "a word") for each in _listed(fields.get(words), words)]
            names = [
                cells.label(each, "tag for a word") for each in _listed(fields.get(tags), tags)
            ]
            if len(own) != len(names):
                raise rows.RowError(f"it has {len(own)} {words}, but {len(names)} {tags}")
        except rows.RowError as error:
            raise rows.row_error(file, line, error) from None
        if own:
            yield line, own, names
        else:
            blank.append(line)
    if blank:
        log.warning(
            "%s: rows left out, with no words: %d, from line %d.", file, len(blank), blank[0]
        )


def _listed(value: Any, column: str) -> list[Any]:
    """A text has spaces between its items."""
    if cells.is_list(value):
        return cells.items(value, column)
    return [] if value is None else rows.cell_text(value, f"its {column}").split()


def _conll_sentences(file: DataFile) -> Iterator[Sentence]:
    """The word is a line's first field and the tag its last."""
    lines = enumerate(map(_fields, rows.lines(file.path)), 1)
    for is_sentence, group in groupby(lines, lambda each: bool(each[1])):
        if is_sentence:
            sentence = list(group)
            if lone := [number for number, fields in sentence if len(fields) < 2]:
                raise rows.row_error(file, lone[0], "it needs a word and then its tag")
            yield sentence[0][0], [f[0] for _, f in sentence], [f[-1] for _, f in sentence]


def _fields(line: str) -> list[str]:
    if _NOT_A_WORD.match(line):
        return []
    return [
        each.strip() for each in line.split("\t" if "\t" in line.strip() else None) if each.strip()
    ]
