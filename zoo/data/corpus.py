"""Reads a user's text or chats, and tokenizes them once into the token cache."""

import json
import logging
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from zoo.chat_template import PLAIN_TEMPLATE
from zoo.data import chats, rows
from zoo.data.chats import Chat
from zoo.data.layout import HELD_OUT
from zoo.data.text_files import find_files, first_line, read_pieces
from zoo.data.token_cache import Corpus, Piece, cached_corpus
from zoo.errors import ZooError
from zoo.tokenizer import Tokenizer

BATCH_CHARACTERS = 1 << 19  # Given to the tokenizer at once, which spreads them over its threads.
_ABOUT_DATA = re.compile(r"readme|licen[cs]e|dataset_infos?", re.IGNORECASE)
# Of the standard library: tests and tables of numbers, which teach little, and what is not its own.
_NOT_LIBRARY = {"test", "tests", "idle_test", "encodings", "site-packages", "dist-packages"}

log = logging.getLogger(__name__)


def data_files(path: str, patterns: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """The files to train on, and those that a folder with a `train` file sets aside."""
    files = find_files(Path(path), patterns)
    if tables := [file for file in files if holds_rows(file)]:
        files = [file for file in files if not _ABOUT_DATA.fullmatch(_stem(file))] or files
        if plain := sorted(set(files) - set(tables)):
            raise ZooError(
                f"{path} holds both rows ({tables[0].name}) and plain text ({plain[0].name}). "
                f"Pass --data with one file, or add --set 'data.files=*{tables[0].suffix}'."
            )
    splits = {file: _split_of(file, Path(path)) for file in files}
    held_out = [name for name in HELD_OUT if name in splits.values()]
    if "train" not in splits.values() or not held_out:
        return files, []
    aside = [file.name for file in files if splits[file] in held_out]
    log.info(f"Not training on {len(aside):,} files named as held out: {', '.join(aside[:4])}.")
    train = [file for file in files if splits[file] not in held_out]
    return train, [file for file in files if splits[file] == held_out[0]]


def _split_of(file: Path, root: Path) -> str | None:
    """By a folder directly under the root, or by a word in the name, as in wiki.valid.raw."""
    names = ("train", *HELD_OUT)
    parts = Path(os.path.relpath(file.resolve(), root.expanduser().resolve())).parts
    if len(parts) > 1 and parts[0].lower() in names:
        return parts[0].lower()
    if file.suffix == ".py":  # There, train and test say what the code does.
        return None
    return next((word for word in re.split(r"[._-]", file.name.lower()) if word in names), None)


def standard_library() -> tuple[Path, list[Path]]:
    """The folder and the source files of this Python's standard library."""
    root, files = Path(sysconfig.get_path("stdlib")), []
    for parent, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - _NOT_LIBRARY)
        files += [Path(parent, name) for name in sorted(names) if re.fullmatch(r"\w+\.py", name)]
    if not files:
        raise ZooError(f"this Python has no source files in {root}. Pass --data with some text.")
    return root, files


def load_corpus(files: Sequence[Path], tokenizer: Tokenizer, special: bool) -> Corpus:
    """With `special`, a special token's spelling in a text is that token.

    A tokenizer with no chat template is given the plain one if the files hold chats.
    """
    stamps = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files]
    has_rows = holds_rows(files[0])
    examples = _examples(files) if has_rows else iter(())
    first = next(examples, None)
    are_chats = first is not None and not isinstance(first[2], str)
    if are_chats and tokenizer.chat_template is None:
        log.info("The tokenizer has no chat template, so a plain one is used.")
        tokenizer.chat_template = PLAIN_TEMPLATE

    def pieces() -> Iterator[Piece]:
        log.info(f"Tokenizing {sum(size for _, size, _ in stamps):,} bytes into the cache.")
        if not has_rows:
            return _text_pieces(map(read_pieces, files), tokenizer, special)
        every = _of_one_kind(chain([first] if first else [], examples), are_chats)
        if are_chats:
            return (_chat_piece(file, line, chat, tokenizer) for file, line, chat in every)
        return _text_pieces(([text] for _, _, text in every), tokenizer, special)

    # A copy may keep the size and the time of writing, but not the time of its last change.
    key = stamps, [file.stat().st_ctime_ns for file in files], tokenizer.fingerprint, special
    corpus = cached_corpus(key, are_chats, tokenizer.vocabulary, pieces)
    if len(corpus.tokens) < 2:
        name = files[0] if len(files) == 1 else os.path.commonpath(files)
        raise ZooError(f"{name} holds {len(corpus.tokens)} tokens, and at least 2 are needed.")
    return corpus


def _stem(file: Path) -> str:
    return file.name.lower().partition(".")[0]


def holds_rows(file: Path) -> bool:
    """By its name, or else by its first line, as when Notepad has added .txt."""
    if rows.suffix(file) in (*rows.JSON_SUFFIXES, *rows.TABLE_SUFFIXES):
        return True
    line = first_line(file)
    if re.fullmatch(r"\w+(\t\w+)+", line):
        return chats.has_layout(line.lower().split("\t"))
    try:
        return line.startswith("{") and chats.has_layout([*map(rows.field_name, json.loads(line))])
    except (ValueError, RecursionError):
        return False


def _examples(files: Sequence[Path]) -> Iterator[tuple[Path, int, Chat | str]]:
    for file in files:
        table = rows.table_rows(file, chats.has_layout, chats.LAYOUTS)
        seen: dict[str | None, int] = {}  # The first line that asks its question in each field.
        for line, row in rows.json_rows(file) if rows.is_json(file) else table:
            try:
                seen.setdefault(chats.question_field(row), line)
                if "input" in seen and "instruction" in seen:
                    raise rows.row_error(file, seen["input"], "it has no instruction, as others do")
                yield file, line, chats.read_row(row)
            except chats.RowError as error:
                raise rows.row_error(file, line, error) from None


def _of_one_kind(examples: Iterable[tuple], are_chats: bool) -> Iterator[tuple]:
    for file, line, example in examples:
        if isinstance(example, str) == are_chats:
            kinds = ("plain text", "chats") if are_chats else ("a chat", "plain text")
            raise rows.row_error(file, line, "it is {}, and the rows before are {}".format(*kinds))
        yield file, line, example


def _chat_piece(file: Path, line: int, chat: Chat, tokenizer: Tokenizer) -> Piece:
    try:
        tokens, answers = map(np.array, tokenizer.encode_chat_marked(chat))
    except ZooError as error:
        raise rows.row_error(file, line, str(error).rstrip(".")) from error
    if not any(turn["content"].strip() for turn in chat if turn["role"] == "assistant"):
        answers[:] = False
    return Piece(np.where(answers, tokens, ~tokens), begins_example=True)


def _text_pieces(
    documents: Iterable[Iterable[str]], tokenizer: Tokenizer, special: bool
) -> Iterator[Piece]:
    """A document has the start token if the model uses one, and an end token if another follows."""
    opening = [] if tokenizer.start_token is None else [tokenizer.start_token]
    texts = (
        (text, index == 0)
        for document in documents
        for index, text in enumerate(filter(None, document))
    )
    begun = False
    while batch := _take(texts):
        encoded = tokenizer.encode_batch([text for text, _ in batch], start=False, special=special)
        for tokens, (_, first) in zip(encoded, batch, strict=True):
            if first and begun:
                yield Piece(np.array([tokenizer.end_token]), begins_example=False)
            begun = True
            yield Piece(np.array(opening + tokens if first else tokens, np.int64), first)


def _take(texts: Iterator[tuple[str, bool]]) -> list[tuple[str, bool]]:
    batch, size = [], 0
    while size < BATCH_CHARACTERS and (entry := next(texts, None)):
        batch.append(entry)
        size += len(entry[0])
    return batch
