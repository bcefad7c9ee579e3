"""A model's tokenizer: its files, and how it encodes text and conversations."""

import hashlib
import os
import re
import reprlib
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from zoo.errors import ZooError
from zoo.files.atomic import write_atomically
from zoo.files.json_file import read_object, write_object
from zoo.files.text import read_text
from zoo.tokenizer.chat_template import PLAIN_TEMPLATE, render

MAX_DEFINITION_BYTES = 2**28
MAX_TEMPLATE_BYTES = 2**20
MAX_MARKED_MESSAGES = 500  # Finding an answer renders all that comes before it.
MAX_NESTING = 32  # of the lists and objects in a conversation

Message = Mapping[str, Any]

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


class Tokenizer:
    """A tokenizer.json, with the special tokens and the chat template that go with it.

    The library reads a special token's spelling either everywhere in a text or nowhere, and a chat
    needs both: the template's are tokens, and the user's are text. So it reads them nowhere, and
    each special token has an unguessable alias that stands in for it where it is meant.
    """

    def __init__(
        self,
        definition: str,
        named: Mapping[str, str],
        end_tokens: Iterable[int] = (),
        chat_template: str | None = None,
    ) -> None:
        """`definition` is tokenizer.json's text, and `named` spells "eos_token" and its like."""
        self.chat_template = chat_template
        self.definition = definition
        backend: Any = tokenizers.Tokenizer.from_str(definition)
        self._backend = backend
        backend.no_padding()
        backend.no_truncation()
        self.vocabulary: int = max(backend.get_vocab().values()) + 1
        probe = backend.encode("a")
        self.start_token: int | None = (
            probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None
        )
        backend.post_processor = None

        self._named = {
            role: spelling
            for role, spelling in named.items()
            if backend.token_to_id(spelling) is not None
        }
        ends = [token for token in end_tokens if 0 <= token < self.vocabulary]
        if "eos_token" in self._named:
            ends.insert(0, backend.token_to_id(self._named["eos_token"]))
        elif ends:
            self._named["eos_token"] = backend.id_to_token(ends[0])
        if self.start_token is not None:
            self._named.setdefault("bos_token", backend.id_to_token(self.start_token))
        self.end_tokens: tuple[int, ...] = tuple(dict.fromkeys(ends))
        self._make_aliases()

    def _make_aliases(self) -> None:
        backend = self._backend
        self._secret = f"{secrets.randbits(96):029d}"
        self._aliases: dict[str, str] = {}
        self._meanings: dict[int, int] = {}
        for token, added in sorted(backend.get_added_tokens_decoder().items()):
            if added.special:
                alias = self._aliases[added.content] = f"<{self._secret}:{token}>"
                manner = {key: getattr(added, key) for key in ("lstrip", "rstrip", "normalized")}
                backend.add_tokens([AddedToken(alias, **manner)])
                self._meanings[backend.token_to_id(alias)] = token
        backend.encode_special_tokens = True
        spellings = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        self._spelling = re.compile(spellings)
        self._first_letter = re.compile(f"(?={spellings}).", re.DOTALL)
        self._hidden_letter = re.compile(rf"{self._secret}(\d{{7}})")

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str]) -> Self:
        folder = Path(folder)
        path = folder / "tokenizer.json"
        if not path.exists():
            raise ZooError(
                f"{folder} has no tokenizer.json. Copy in the one that the model was trained "
                "with; transformers' AutoTokenizer writes it with save_pretrained."
            )
        settings = read_object(folder / "special_tokens_map.json", optional=True)
        settings |= read_object(folder / "tokenizer_config.json", optional=True)
        named = {role: text for role in _ROLES if (text := _read_spelling(settings.get(role)))}
        ends, template = _read_end_tokens(folder), _read_template(folder, settings)
        definition = read_text(path, MAX_DEFINITION_BYTES)
        try:
            return cls(definition, named, ends, template)
        except Exception as error:  # The library raises nothing narrower.
            raise ZooError(f"{path} is not a tokenizer ({error}). Download it again.") from error

    @classmethod
    def byte_level(cls) -> Self:
        """Tokens 0 to 255 are the bytes of UTF-8, and 256 ends a text."""
        # The format spells a byte as a visible letter: its own, or else the next from U+0100.
        visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in visible]
        letters = {chr(byte): byte for byte in visible}
        letters |= {chr(256 + number): byte for number, byte in enumerate(others)}
        backend = tokenizers.Tokenizer(models.BPE(letters, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["<|endoftext|>"])
        return cls(backend.to_str(), {"eos_token": "<|endoftext|>"}, (), PLAIN_TEMPLATE)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the files that `from_folder` and transformers read."""
        folder = Path(folder)
        write_atomically(folder / "tokenizer.json", self.definition.encode())
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        write_object(folder / "tokenizer_config.json", settings | self._named)
        write_object(folder / "generation_config.json", self.hub_token_ids())
        if self.chat_template is not None:
            write_atomically(folder / "chat_template.jinja", self.chat_template.encode())

    def hub_token_ids(self) -> dict[str, Any]:
        """The special tokens as config.json and generation_config.json give them."""
        ids = {role: self._backend.token_to_id(text) for role, text in self._named.items()}
        several = len(self.end_tokens) > 1
        return {
            "bos_token_id": ids.get("bos_token"),
            "eos_token_id": list(self.end_tokens) if several else ids.get("eos_token"),
            "pad_token_id": ids.get("pad_token"),
        }

    @property
    def end_token(self) -> int:
        """The one that ends a document."""
        if not self.end_tokens:
            raise ZooError(
                "the tokenizer has no end token. Set eos_token in tokenizer_config.json."
            )
        return self.end_tokens[0]

    @property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same tokens."""
        parts = (self.definition, sorted(self._named.items()), self.end_tokens, self.chat_template)
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    def encode(self, text: str, start: bool = True, special: bool = True) -> list[int]:
        """With `start`, the tokens begin with the start token, if the model has one, just once.
        Without `special`, a special token's spelling is text like any other."""
        return self.encode_batch([text], start, special)[0]

    def encode_batch(
        self, texts: Iterable[str], start: bool = True, special: bool = True
    ) -> list[list[int]]:
        prepared = [checked_text(self._with_aliases(text) if special else text) for text in texts]
        rows = [self._tokens(found) for found in self._backend.encode_batch_fast(prepared)]
        if not start or (first := self.start_token) is None:
            return rows
        return [row if row[:1] == [first] else [first, *row] for row in rows]

    def decode(self, tokens: Iterable[int], special: bool = True) -> str:
        """Ids beyond the vocabulary, which pad some models' heads, have no text."""
        known = [token for token in tokens if 0 <= token < self.vocabulary]
        return str(self._backend.decode(known, skip_special_tokens=not special))

    def encode_chat(
        self, messages: Sequence[Message], add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The template alone writes special tokens, the start token too. `variables`, such as
        `tools`, are passed to it."""
        text = self._render(self._given(messages, variables), add_generation_prompt)
        return self._tokens(self._backend.encode_batch_fast([text])[0])  # This one frees the GIL.

    def encode_chat_marked(
        self, messages: Sequence[Message], **variables: Any
    ) -> tuple[list[int], list[bool]]:
        """A whole conversation's tokens, and for each whether the assistant would generate it."""
        if len(messages) > MAX_MARKED_MESSAGES:
            raise ZooError(f"the chat has over {MAX_MARKED_MESSAGES:,} messages. Split it.")
        given = self._given(messages, variables)
        text, answers = self._render(given, False), []
        for number, message in enumerate(messages):
            if message["role"] == "assistant" and number:  # Nothing asked for an opening.
                if not text.startswith(before := self._render(given, True, number)):
                    raise ZooError(
                        "the chat template changes earlier turns as a conversation grows, so the "
                        "answers cannot be found in it. Train with a template that only appends."
                    )
                is_last = number + 1 == len(messages)
                through = text if is_last else self._render(given, False, number + 1)
                if not text.startswith(through):
                    through = os.path.commonprefix([through, text])  # noqa: RUF071 (not paths)
                answers.append((len(before), len(through)))
        tokens, offsets = self._encode_apart(text, [start for start, _ in answers])
        marks = [False] * len(tokens)
        for start, end in answers:
            first = bisect_right(offsets, start, key=itemgetter(1))
            for index in range(first, bisect_left(offsets, end, key=itemgetter(0))):
                marks[index] = True
                if tokens[index] in self.end_tokens:  # What follows is the template's.
                    break
        return tokens, marks

    def _encode_apart(
        self, text: str, cuts: Iterable[int]
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Tokens and their spans. As in serving, none joins a prompt's end to an answer."""
        whole = self._backend.encode(text)
        spans = whole.offsets
        places = ((cut, bisect_right(spans, cut, key=itemgetter(1))) for cut in cuts)
        crossed = [cut for cut, index in places if index < len(spans) and spans[index][0] < cut]
        tokens: list[int] = []
        offsets: list[tuple[int, int]] = []
        for first, last in pairwise([0, *crossed, len(text)] if crossed else []):
            piece = self._backend.encode(text[first:last])
            tokens += self._tokens(piece)
            offsets += [(first + start, first + end) for start, end in piece.offsets]
        # Some tokenizers put a space before each piece, which would change the text.
        if crossed and self.decode(tokens) == self.decode(self._tokens(whole)):
            return tokens, offsets
        return self._tokens(whole), spans

    def _given(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> dict[str, Any]:
        """What the template sees."""
        given = {"tools": None, **variables, "messages": [_plain(message) for message in messages]}
        return {**self._named, **self._hide(given)}

    def _render(self, given: dict[str, Any], prompt: bool, count: int | None = None) -> str:
        """The first `count` messages' text, with aliases for the template's special tokens."""
        if self.chat_template is None:
            raise ZooError(
                "this model has no chat template: it continues text. Use `zoo generate`, choose "
                "an instruction-tuned model, or fine-tune this one on chats."
            )
        variables = given | {"messages": given["messages"][:count], "add_generation_prompt": prompt}
        text = self._with_aliases(render(self.chat_template, variables))
        return checked_text(self._hidden_letter.sub(lambda found: chr(int(found[1])), text))

    def _hide(self, value: Any, depth: int = 0) -> Any:
        """A copy in plain JSON types, with each special spelling's first letter in code."""
        if depth > MAX_NESTING:
            raise ZooError(f"the conversation nests deeper than the limit of {MAX_NESTING} levels.")
        if isinstance(value, str):
            checked_text(value)  # here, so that an error quotes none of the secret
            return self._first_letter.sub(lambda hit: f"{self._secret}{ord(hit[0]):07d}", value)
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(item, depth + 1) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise ZooError(f"a conversation holds only JSON's types, not a {type(value).__name__}.")

    def _with_aliases(self, text: str) -> str:
        return self._spelling.sub(lambda found: self._aliases[found[0]], text)

    def _tokens(self, encoding: tokenizers.Encoding) -> list[int]:
        tokens: list[int] = encoding.ids
        if self._meanings.keys().isdisjoint(tokens):
            return tokens
        return [self._meanings.get(token, token) for token in tokens]


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.end]
        raise ZooError(f"the text is not valid Unicode at {near!a}. Give it as UTF-8.") from error
    return text


def _plain(message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ZooError(f"a message needs a role and a content, unlike {reprlib.repr(message)}.")
    if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
        raise ZooError(f"a message's content must be text, unlike {reprlib.repr(message)}.")
    return message


def _read_spelling(entry: Any) -> str | None:
    spelling = entry.get("content") if isinstance(entry, dict) else entry
    return spelling if isinstance(spelling, str) else None


def _read_end_tokens(folder: Path) -> list[int]:
    for path in (folder / "generation_config.json", folder / "config.json"):
        if (given := read_object(path, optional=True).get("eos_token_id")) is not None:
            tokens = given if isinstance(given, list) else [given]
            if not all(type(token) is int for token in tokens):
                raise ZooError(
                    f"{path}: eos_token_id must be a whole number or a list of them, "
                    f"not {reprlib.repr(given)}."
                )
            return tokens
    return []


def _read_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path, MAX_TEMPLATE_BYTES)
    template = given = settings.get("chat_template")
    if isinstance(given, list):  # several, by name
        defaults = (e for e in given if isinstance(e, dict) and e.get("name") == "default")
        template = next(defaults, {}).get("template")
    if given is not None and not isinstance(template, str):
        raise ZooError(
            f"{folder / 'tokenizer_config.json'}: chat_template must be text, or a list with a "
            "template named default."
        )
    return template
