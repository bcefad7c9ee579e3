"""BERT's tokenizer, which marks off one text or a pair: [CLS] first [SEP] second [SEP]."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers.implementations import BertWordPieceTokenizer
from tokenizers.processors import BertProcessing

from zoo.errors import ZooError
from zoo.files.atomic import write_atomically
from zoo.files.json_file import read_object, write_object
from zoo.files.text import read_text
from zoo.tokenizer.base import MAX_DEFINITION_BYTES, Tokenizer, checked_text

MARKS = {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]", "pad_token": "[PAD]"}

Spans = list[tuple[int, int]]  # Of each token, its first character and the one after its last.


class PairTokenizer(Tokenizer):
    def __init__(
        self,
        definition: str,
        named: Mapping[str, str],
        end_tokens: Iterable[int] = (),
        chat_template: str | None = None,
    ) -> None:
        """Whatever the files say, [SEP] ends a text."""
        super().__init__(definition, {"unk_token": "[UNK]", **named, **MARKS, "eos_token": "[SEP]"})
        if missing := [mark for role, mark in MARKS.items() if role not in self._named]:
            raise ValueError(f"BERT needs the token {missing[0]}")
        self.opening, self.separator, self.mask, _ = (
            int(self._backend.token_to_id(mark)) for mark in MARKS.values()
        )

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str]) -> Self:
        """Older models have only a vocab.txt."""
        folder = Path(folder)
        if (folder / "tokenizer.json").exists() or not (folder / "vocab.txt").exists():
            return super().from_folder(folder)
        words = read_text(folder / "vocab.txt", MAX_DEFINITION_BYTES).removesuffix("\n").split("\n")
        settings = read_object(folder / "tokenizer_config.json", optional=True)
        try:
            backend = BertWordPieceTokenizer(
                {word: number for number, word in enumerate(words)},
                handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
                strip_accents=settings.get("strip_accents"),
                lowercase=settings.get("do_lower_case", True),
            )
            return cls(backend.to_str(), {})
        except (TypeError, ValueError) as error:
            raise ZooError(f"{folder / 'vocab.txt'} is not BERT's vocabulary ({error}).") from error

    @classmethod
    def byte_level(cls) -> Self:
        """The bytes of UTF-8, and the marks after them."""
        backend: Any = tokenizers.Tokenizer.from_str(Tokenizer.byte_level().definition)
        backend.add_special_tokens(list(MARKS.values()))
        separator, opening = ((mark, backend.token_to_id(mark)) for mark in ("[SEP]", "[CLS]"))
        backend.post_processor = BertProcessing(separator, opening)
        return cls(backend.to_str(), {})

    def save(self, folder: str | os.PathLike[str]) -> None:
        write_atomically(Path(folder, "tokenizer.json"), self.definition.encode())
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        }
        write_object(Path(folder, "tokenizer_config.json"), settings | self._named)

    def encode_with_spans(self, texts: Sequence[str]) -> list[tuple[list[int], Spans]]:
        """With no marks: one that a text spells is text like any other."""
        found = self._backend.encode_batch([checked_text(text) for text in texts])
        return [(each.ids, each.offsets) for each in found]

    def spelling(self, token: int) -> str:
        return str(self._backend.id_to_token(token))
