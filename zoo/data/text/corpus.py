"""Reads a user's text or chats, and tokenizes them once into the token cache."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from zoo.data import cache
from zoo.data.text import chats, rows
from zoo.data.text.chats import Chat
from zoo.data.text.files import holds_rows
from zoo.data.text.token_cache import Corpus, Piece, cached_corpus
from zoo.errors import ZooError
from zoo.files.text import BLOCK_CHARACTERS, read_blocks
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.chat_template import PLAIN_TEMPLATE

BATCH_CHARACTERS = 1 << 19  # Given to the tokenizer at once, which spreads them over its threads.
_TEXT_OVERHEAD = 64  # Even an empty text takes as much of its memory as so many characters.
_LAST_WORD_END = re.compile(r".*[^\W_](?= [^\W_])", re.DOTALL)

log = logging.getLogger(__name__)


def load_corpus(files: Sequence[Path], tokenizer: Tokenizer, special: bool) -> Corpus:
    """With `special`, a special token's spelling in a text is that token.

    A tokenizer with no chat template is given the plain one if the files hold chats.
    """
    has_rows = holds_rows(files[0])
    examples = _examples(files) if has_rows else iter(())
    first = next(examples, None)
    are_chats = first is not None and not isinstance(first[2], str)
    if are_chats and tokenizer.chat_template is None:
        log.info("The tokenizer has no chat template, so a plain one is used.")
        tokenizer.chat_template = PLAIN_TEMPLATE

    def pieces() -> Iterator[Piece]:
        log.info(f"Tokenizing {sum(map(os.path.getsize, files)):,} bytes into the cache.")
        if not has_rows:
            return _text_pieces(map(read_pieces, files), tokenizer, special)
        every = _of_one_kind(chain([first] if first else [], examples), are_chats)
        if are_chats:
            return (_chat_piece(file, line, chat, tokenizer) for file, line, chat in every)
        return _text_pieces(([text] for _, _, text in every), tokenizer, special)

    key = [cache.stamp(file) for file in files], tokenizer.fingerprint, special
    corpus = cached_corpus(key, are_chats, tokenizer.vocabulary, pieces)
    if len(corpus.tokens) < 2:
        name = files[0] if len(files) == 1 else os.path.commonpath(files)
        raise ZooError(f"{name} is empty, or has a single token, and at least 2 are needed.")
    return corpus


def read_pieces(path: Path) -> Iterator[str]:
    """The text in pieces that end between two words, so that no cut falls inside a token."""
    rest = ""
    for block in read_blocks(path):
        if rest:
            word_end = _LAST_WORD_END.match(rest)
            cut = word_end.end() if word_end else rest.rfind("\n") + 1
            if len(rest) - cut > BLOCK_CHARACTERS:
                cut = len(rest)
            if cut:
                yield rest[:cut]
            rest = rest[cut:]
        rest += block
    if rest:
        yield rest


def _examples(files: Sequence[Path]) -> Iterator[tuple[Path, int, Chat | str]]:
    for file in files:
        seen: dict[str | None, int] = {}  # The first line that asks its question in each field.
        for line, row in rows.read_rows(file, chats.has_layout, chats.LAYOUTS):
            try:
                seen.setdefault(chats.question_field(row), line)
                if "input" in seen and "instruction" in seen:
                    raise rows.row_error(file, seen["input"], "it has no instruction, as others do")
                yield file, line, chats.read_row(row)
            except rows.RowError as error:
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
        size += len(entry[0]) + _TEXT_OVERHEAD
    return batch
