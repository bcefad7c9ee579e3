"""Stores a tokenized data set in one file, which is mapped into memory and never read whole.

The file holds the tokens, then each example's start as int64 with the total after the last, then a
JSON note, and then the note's length in 8 bytes. All numbers are little-endian.
"""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.data import cache
from zoo.files import mapped
from zoo.files.atomic import remove_leftovers, replacing

FORMAT = 2
ABANDONED_SECONDS = 24 * 3600  # A partial file that has not grown for so long has no writer.
_MAX_NOTE_BYTES = 2**16
_START = np.dtype("<i8")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Piece:
    """Some tokens. One that is not to be trained on is stored as its complement, `~token`."""

    tokens: NDArray[np.int64]
    begins_example: bool


@dataclass(frozen=True)
class Corpus:
    """Documents or chats, end to end. Example i is `tokens[starts[i] : starts[i + 1]]`."""

    tokens: NDArray[Any]
    starts: NDArray[np.int64]
    chats: bool
    digest: str  # Of the tokens, so equal for copies of the data in other places or encodings.
    # The names of the rows' fields that were "used", and of the "unused". If a chat has no answer,
    # "unanswered" is the place of the first.
    fields: dict[str, str] = field(default_factory=dict)
    joined: bool = False  # Whether its chats are prompts and completions, in no template.
    release: Callable[[], None] = field(default=lambda: None, compare=False)  # Its mapped pages.

    def __len__(self) -> int:
        return len(self.starts) - 1


def cached_corpus(
    key: object,
    chats: bool,
    vocabulary: int,
    pieces: Callable[[], Iterable[Piece]],
    fields: Callable[[], dict[str, str]],
) -> Corpus:
    """The corpus that `key` describes, made from the pieces unless the cache has it.

    `fields` is called after the last piece.
    """
    path = cache.entry("tokens", (FORMAT, key)).with_suffix(".tokens")
    if path.exists():
        try:
            return _map(path)
        except (ValueError, KeyError, TypeError, OSError):
            log.warning("%s is damaged. Tokenizing again.", path)
    remove_leftovers(path.parent, idle_seconds=ABANDONED_SECONDS)
    _write(path, pieces(), fields, chats, "<u2" if vocabulary <= 2**16 and not chats else "<i4")
    return _map(path)


def _write(
    path: Path,
    pieces: Iterable[Piece],
    fields: Callable[[], dict[str, str]],
    chats: bool,
    dtype: str,
) -> None:
    digest, tokens, examples = hashlib.sha256(), 0, 0
    with (
        replacing(path) as scratch,
        scratch.open("wb") as file,
        tempfile.TemporaryFile(dir=scratch.parent) as starts,
    ):
        for piece in pieces:
            if piece.begins_example:
                starts.write(tokens.to_bytes(_START.itemsize, "little"))
                examples += 1
            content = piece.tokens.astype(dtype).tobytes()
            file.write(content)
            digest.update(content)
            tokens += len(piece.tokens)
        starts.write(tokens.to_bytes(_START.itemsize, "little"))
        starts.seek(0)
        file.write(bytes(-file.tell() % _START.itemsize))
        shutil.copyfileobj(starts, file)
        counts = {"tokens": tokens, "examples": examples, "dtype": dtype, "chats": chats}
        about = {"digest": digest.hexdigest(), "fields": fields()}
        note = json.dumps({"format": FORMAT, **counts, **about}).encode()
        file.write(note + len(note).to_bytes(8, "little"))


def _map(path: Path) -> Corpus:
    content = np.frombuffer(pages := mapped.map_file(path), np.uint8)
    length = int.from_bytes(content[-8:].tobytes(), "little")
    note = json.loads(content[-8 - min(length, _MAX_NOTE_BYTES) : -8].tobytes())
    token_bytes = note["tokens"] * np.dtype(note["dtype"]).itemsize
    first = token_bytes + -token_bytes % _START.itemsize
    last = first + (note["examples"] + 1) * _START.itemsize
    if note["format"] != FORMAT or last + length + 8 != os.path.getsize(path):
        raise ValueError("the file is not as its note says")
    tokens, starts = content[:token_bytes].view(note["dtype"]), content[first:last].view(_START)
    about = note["chats"], note["digest"], note["fields"]
    return Corpus(tokens, starts, *about, release=partial(mapped.release, pages))
