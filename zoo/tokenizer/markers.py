"""Keeps a model's markers, its special tokens, apart from text that only spells them.

The tokenizers library reads a special token's spelling either everywhere in a text or nowhere, and
a chat needs both: the template's are tokens, and the user's are text. So it reads them nowhere, and
each marker has an unguessable alias that stands in for it where it is meant. While a template runs,
the first letter of each spelling in the user's text is hidden in a code.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any

from tokenizers import AddedToken

from zoo.base.errors import ZooError

MAX_NESTING = 32  # of the lists and objects in a conversation


class Markers:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.secret = f"{secrets.randbits(96):029d}"
        self.ids: dict[str, int] = {}  # by spelling
        self._aliases: dict[str, str] = {}
        self._normalized_aliases: dict[str, str] = {}
        self._meanings: dict[int, int] = {}
        self._hidden_letter = re.compile(rf"{self.secret}(\d{{7}})")
        normalize = backend.normalizer.normalize_str if backend.normalizer else str
        self._needs_space = normalize("b") not in normalize("ab")
        added = backend.get_added_tokens_decoder()
        # The added tokens that are not markers.
        self.others = {str(each.content): int(token) for token, each in added.items()}
        self.add([each.content for _, each in sorted(added.items()) if each.special])
        backend.encode_special_tokens = True

    def add(self, spellings: Iterable[str]) -> None:
        """Makes markers of some of the other added tokens."""
        backend, added = self._backend, self._backend.get_added_tokens_decoder()
        aliases: list[tuple[AddedToken, int]] = []
        for spelling in spellings:
            token = self.ids[spelling] = self.others.pop(spelling)
            each = added[token]
            strip = {"lstrip": each.lstrip, "rstrip": each.rstrip}
            if not each.special:
                backend.add_special_tokens([AddedToken(spelling, normalized=False, **strip)])
            alias = self._aliases[spelling] = f"<{self.secret}:{token}>"
            aliases.append((AddedToken(alias, normalized=False, **strip), token))
            if each.normalized:
                alias = self._normalized_aliases[spelling] = f"<{self.secret};{token}>"
                aliases.append((AddedToken(alias, normalized=True, **strip), token))
        backend.add_tokens([alias for alias, _ in aliases])
        self._meanings |= {backend.token_to_id(alias.content): token for alias, token in aliases}
        self.spelling = any_of(self.ids)
        self._first_letter = re.compile(f"(?=({self.spelling.pattern})).", re.DOTALL)

    def with_aliases(self, text: str) -> str:
        """For the library, from a text whose every spelling of a marker is meant."""
        return self.spelling.sub(self._alias, text)

    def _alias(self, found: re.Match[str]) -> str:
        """The library finds a token that is marked as normalized in the normalized text. Llama 2's
        normalizer puts a space before that token too, so it is missed where none comes before."""
        before = found.string[max(found.start() - 1, 0) : found.start()]
        if found[0] in self._normalized_aliases and (before in " " or not self._needs_space):
            return self._normalized_aliases[found[0]]
        return self._aliases[found[0]]

    def tokens(self, ids: list[int]) -> list[int]:
        """The library's, with each alias turned into its marker."""
        if self._meanings.keys().isdisjoint(ids):
            return ids
        return [self._meanings.get(token, token) for token in ids]

    def hide(self, value: Any, but: Collection[str] = (), depth: int = 0) -> Any:
        """A copy in plain JSON types, in which no marker is spelled but those named."""
        if depth > MAX_NESTING:
            raise ZooError(f"the conversation nests deeper than the limit of {MAX_NESTING} levels.")
        if isinstance(value, str):
            return self._first_letter.sub(
                lambda hit: hit[0] if hit[1] in but else f"{self.secret}{ord(hit[0]):07d}",
                checked_text(str.__str__(value)),
            )
        if hasattr(value, "items"):
            return {self.hide(key): self.hide(item, but, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item, but, depth + 1) for item in value]
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        raise ZooError(f"a conversation holds only JSON's types, not a {type(value).__name__}.")

    def reveal(self, text: str) -> str:
        """Undoes `hide`."""
        return self._hidden_letter.sub(lambda found: chr(int(found[1]) % 0x110000), text)

    def prepare(self, rendered: str, cuts: Iterable[int] = ()) -> tuple[str, list[int]]:
        """A template's text for the library, and where the ascending `cuts` in it have gone."""
        found = self.spelling.finditer(rendered)
        pieces, moved, done, length = list[str](), list[int](), 0, 0
        marker = next(found, None)
        for cut in (*cuts, len(rendered)):
            begun = len(pieces)
            while marker and marker.start() < cut:
                pieces += [self.reveal(rendered[done : marker.start()]), self._alias(marker)]
                done, marker = marker.end(), next(found, None)
            pieces.append(self.reveal(rendered[done:cut]))
            done, length = max(done, cut), length + sum(map(len, pieces[begun:]))
            moved.append(length)
        return checked_text("".join(pieces)), moved[:-1]


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of them that comes first."""
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.end]
        raise ZooError(f"the text is not valid Unicode at {near!a}. Give it as UTF-8.") from error
    return text
