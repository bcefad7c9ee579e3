"""An encoder's tokenizer, which marks off one text or a pair: [CLS] first [SEP] second [SEP]."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers.processors import BertProcessing

from zoo.tokenizer.base import Tokenizer
from zoo.tokenizer.files import Source
from zoo.tokenizer.markers import checked_text

MARKS = {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]", "pad_token": "[PAD]"}

Spans = list[tuple[int, int]]  # Of each token, its first character and the one after its last.


class PairTokenizer(Tokenizer):
    _MODEL_TYPE = "bert"
    _INPUTS = ("input_ids", "token_type_ids", "attention_mask")

    def __init__(
        self,
        definition: str,
        named: Mapping[str, str],
        end_tokens: Iterable[int] = (),
        chat_template: str | None = None,
        source: Source | None = None,
    ) -> None:
        """Whatever the files say, the separator ends a text."""
        named = {"unk_token": "[UNK]", **MARKS, **named}
        super().__init__(definition, named | {"eos_token": named["sep_token"]}, source=source)
        if missing := [named[role] for role in MARKS if role not in self._named]:
            raise ValueError(f"an encoder needs the token {missing[0]}")
        self.opening, self.separator, self.mask, _ = (
            int(self._backend.token_to_id(named[role])) for role in MARKS
        )
        framing = tokenizers.Tokenizer.from_str(definition).post_processor
        # How many separators stand between a pair's texts. RoBERTa and its kin have two.
        self.joint = 2 if framing and framing.num_special_tokens_to_add(True) == 4 else 1

    @classmethod
    def byte_level(cls) -> Self:
        """The bytes of UTF-8, and the marks after them."""
        backend: Any = tokenizers.Tokenizer.from_str(Tokenizer.byte_level().definition)
        backend.add_special_tokens(list(MARKS.values()))
        separator, opening = ((mark, backend.token_to_id(mark)) for mark in ("[SEP]", "[CLS]"))
        backend.post_processor = BertProcessing(separator, opening)
        return cls(backend.to_str(), {})

    def _save_token_ids(self, folder: Path) -> None:
        """An encoder generates nothing."""

    def encode_with_spans(self, texts: Sequence[str]) -> list[tuple[list[int], Spans]]:
        """With no marks: one that a text spells is text like any other."""
        found = self._native(self._backend.encode_batch, [checked_text(text) for text in texts])
        return [(each.ids, each.offsets) for each in found]
