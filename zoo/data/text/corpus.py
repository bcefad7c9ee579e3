"""Reads a user's text or chats, and tokenizes them once into the token cache."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from zoo.base.errors import ZooError
from zoo.data.sources.files import DataFile, blaming
from zoo.data.text import chats, rows
from zoo.data.text.chats import Chat
from zoo.data.text.fields import Ledger
from zoo.data.text.files import holds_rows
from zoo.data.text.token_cache import Corpus, Piece, cached_corpus
from zoo.files.text import BLOCK_CHARACTERS, read_blocks
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.answers import is_trained
from zoo.tokenizer.chat_template import PLAIN_TEMPLATE

BATCH_CHARACTERS = 1 << 19  # Given to the tokenizer at once, which spreads them over its threads.
TELLING_ROWS = 100  # The first so many tell whether prompts and completions are joined.
_TEXT_OVERHEAD = 64  # Even an empty text takes as much of its memory as so many characters.
_BESIDE_CONTENT = {"tool_calls", "reasoning_content"}
_LAST_WORD_END = re.compile(r".*[^\W_](?= [^\W_])", re.DOTALL)

log = logging.getLogger(__name__)


def load_corpus(files: Sequence[DataFile | Path], tokenizer: Tokenizer, special: bool) -> Corpus:
    """With `special`, text is read as transformers and trl read it: a special token's spelling is
    that token, every row has an end, and a prompt that runs on into its completion is in no
    template. Without, nothing in the text is a marker.

    A tokenizer with no chat template is given the plain one if the files hold chats.
    """
    given = list(map(DataFile.of, files))
    tables = dict.fromkeys(file for file in given if holds_rows(file.path))
    head = list(islice(_rows(tables), TELLING_ROWS))
    are_chats = bool(head) and head[0].is_chat
    joined = special and 2 * sum(chats.has_seam(row.value) for row in head) > len(head)
    if are_chats and (plain := [file for file in given if file not in tables]):
        raise ZooError(
            f"{head[0].file} holds chats, and {plain[0]} plain text. Pass --data with one kind, "
            "or mix the two with --weights."
        )
    if are_chats and not joined and tokenizer.chat_template is None:
        log.info("The tokenizer has no chat template, so a plain one is used.")
        tokenizer.chat_template = PLAIN_TEMPLATE
    ledger, places = chats.make_ledger(are_chats), dict[str, str]()

    def pieces() -> Iterator[Piece]:
        log.info(f"Tokenizing {sum(map(os.path.getsize, files)):,} bytes into the cache.")
        if not are_chats:
            texts = chain.from_iterable(map(documents, given))
            return _text_pieces(texts, tokenizer, special, special and given[-1] in tables)
        return map(chat_piece, _of_one_kind(_rows(given), are_chats, ledger))

    def chat_piece(row: _Row) -> Piece:
        if joined:
            piece = _pair_piece(row, ledger, tokenizer)
        else:
            piece = _chat_piece(row, ledger, tokenizer, special)
        if not places and (piece.tokens < 0).all():
            places["unanswered"] = row.file.place(row.line)
        return piece

    def documents(file: DataFile) -> Iterable[Iterable[str]]:
        if file not in tables:
            return [read_pieces(file.path)]
        return ([_document(row, ledger)] for row in _of_one_kind(_rows([file]), False, ledger))

    def fields() -> dict[str, str]:
        return {"used": ledger.used, "unused": ledger.unknown, **places}

    day = tokenizer.template_date if are_chats else None
    key = [file.stamp for file in given], tokenizer.fingerprint, special, joined, str(day)
    corpus = cached_corpus(key, are_chats, tokenizer.vocabulary, pieces, fields)
    if len(corpus.tokens) < 2:
        name = (
            files[0] if len(files) == 1 else os.path.commonpath(list(map(os.path.abspath, files)))
        )
        raise ZooError(f"{name} is empty, or has a single token, and at least 2 are needed.")
    return replace(corpus, joined=joined)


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


@dataclass(frozen=True)
class _Row:
    file: DataFile
    line: int
    value: dict[str, Any]
    is_chat: bool
    passed_over: Sequence[str]  # Fields that would have been read, had the user not named others.


def _rows(files: Iterable[DataFile]) -> Iterator[_Row]:
    for file in files:
        seen: dict[str | None, int] = {}  # The first line that asks its question in each field.
        made = file.mapping.made
        for line, value in file.rows(chats.has_layout, chats.LAYOUTS):
            with blaming(file, line):
                fields = rows.named_fields(value, "a row")
                rivals = chats.rivals_of(made, fields) if made else []
                fields = {name: cell for name, cell in fields.items() if name not in rivals}
                row = _Row(file, line, fields, chats.is_chat(fields), rivals)
            seen.setdefault(chats.question_field(fields), line)
            if "input" in seen and "instruction" in seen:
                raise rows.row_error(file, seen["input"], "it has no instruction, as others do")
            yield row


def _of_one_kind(every: Iterable[_Row], are_chats: bool, ledger: Ledger) -> Iterator[_Row]:
    for row in every:
        ledger.pass_over(row.passed_over)
        if row.is_chat != are_chats:
            with blaming(row.file, row.line):
                if row.is_chat:  # Or it has no layout at all, which this says.
                    chats.read_chat(row.value, chats.make_ledger(for_chats=True))
                kinds = ("plain text", "chats") if are_chats else ("a chat", "plain text")
                raise rows.RowError("it is {}, and the rows before are {}".format(*kinds))
        yield row


def _document(row: _Row, ledger: Ledger) -> str:
    with blaming(row.file, row.line):
        return chats.read_document(row.value, ledger)


def _pair_piece(row: _Row, ledger: Ledger, tokenizer: Tokenizer) -> Piece:
    with blaming(row.file, row.line):
        prompt, completion = chats.read_pair(row.value, ledger)
        tokens, answers = map(np.array, tokenizer.encode_completion_marked(prompt, completion))
    answers &= bool(completion.strip())
    return Piece(np.where(answers, tokens, ~tokens), begins_example=True)


def _chat_piece(row: _Row, ledger: Ledger, tokenizer: Tokenizer, special: bool) -> Piece:
    with blaming(row.file, row.line):
        chat = chats.read_chat(row.value, ledger)
        tokens, answers = map(np.array, _encode_chat(chat, tokenizer, special))
    own = (each for each in chat.messages if is_trained(each))
    if not any(each["content"].strip() or each.keys() & _BESIDE_CONTENT for each in own):
        answers[:] = False
    return Piece(np.where(answers, tokens, ~tokens), begins_example=True)


def _encode_chat(chat: Chat, tokenizer: Tokenizer, special: bool) -> tuple[list[int], list[bool]]:
    """Two texts may have been through the template already, and an answer may have its end."""
    messages = chat.messages
    if special and chat.is_pair:
        prompt, answer = (message["content"] for message in messages[-2:])
        if tokenizer.is_templated(prompt):
            if len(messages) > 2 or chat.variables or "reasoning_content" in messages[-1]:
                raise rows.RowError(
                    "its prompt has been through the chat template already, which leaves no place "
                    "for a system message, tools or reasoning. Give messages instead"
                )
            return tokenizer.encode_completion_marked(prompt, answer)
    if special:
        messages = [
            each | {"content": tokenizer.without_end(each["content"])}
            if each["role"] == "assistant"
            else each
            for each in messages
        ]
    return tokenizer.encode_chat_marked(messages, **chat.variables)


def _text_pieces(
    documents: Iterable[Iterable[str]], tokenizer: Tokenizer, special: bool, ends_last: bool
) -> Iterator[Piece]:
    """A document has the start token if the model uses one, and an end token if another follows.

    One that has either already is not given it again.
    """
    opening = [] if tokenizer.start_token is None else [tokenizer.start_token]
    texts = (
        (text, index == 0)
        for document in documents
        for index, text in enumerate(filter(None, document))
    )
    is_open, ending = False, tuple(map(tokenizer.spelling, tokenizer.end_tokens[:1]))
    while batch := _take(texts):
        encoded = tokenizer.encode_batch([text for text, _ in batch], start=False, special=special)
        for tokens, (text, first) in zip(encoded, batch, strict=True):
            if first and is_open:
                yield Piece(np.array([tokenizer.end_token]), begins_example=False)
            is_open = not (special and text.rstrip().endswith(ending))
            if first and not (special and tokens[:1] == opening):
                tokens = opening + tokens
            yield Piece(np.array(tokens, np.int64), first)
    if is_open and ends_last:
        yield Piece(np.array([tokenizer.end_token]), begins_example=False)


def _take(texts: Iterator[tuple[str, bool]]) -> list[tuple[str, bool]]:
    batch, size = [], 0
    while size < BATCH_CHARACTERS and (entry := next(texts, None)):
        batch.append(entry)
        size += len(entry[0]) + _TEXT_OVERHEAD
    return batch
