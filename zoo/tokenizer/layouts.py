"""Builds the tokenizer that transformers builds from a folder.

That is not always tokenizer.json as it stands. The class named in tokenizer_config.json sets the
steps around the vocabulary, and the settings may add tokens.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

SPACE = "\u2581"  # as SentencePiece spells it
GENERIC_CLASS = "PreTrainedTokenizerFast"
ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_MANNERS = ("single_word", "lstrip", "rstrip", "normalized", "special")

QWEN_2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|"
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    """One of transformers' tokenizer classes."""

    arrange: Callable[[Any, Settings], None] = lambda backend, settings: None
    named: Mapping[str, str] = field(default_factory=dict)  # Unless the settings say otherwise.


def _is_byte_level(backend: Any) -> bool:
    return b'"ByteLevel"' in _state(backend.pre_tokenizer) + _state(backend.decoder)


def _arrange_llama(backend: Any, settings: Settings) -> None:
    if not isinstance(backend.model, models.BPE) or _is_byte_level(backend):
        return
    has_prefix = settings.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if settings.get("legacy") else "first"
    backend.model.byte_fallback = backend.model.fuse_unk = True
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    backend.decoder = piece_decoder(has_prefix)


def _arrange_code_llama(backend: Any, settings: Settings) -> None:
    _arrange_llama(backend, {**settings, "legacy": False})


def _arrange_gpt2(backend: Any, settings: Settings) -> None:
    if isinstance(backend.model, models.BPE) and _is_byte_level(backend):
        has_prefix = bool(settings.get("add_prefix_space"))
        backend.normalizer, backend.model.ignore_merges = None, False
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=has_prefix)


def by_pattern(words: str, has_prefix: bool = False) -> Any:
    """The step that cuts a text into the pattern's matches, and spells those as bytes."""
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=has_prefix, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), spelling])


def _arrange_qwen(words: str, backend: Any, settings: Settings) -> None:
    if isinstance(backend.model, models.BPE) and _is_byte_level(backend):
        backend.normalizer, backend.model.ignore_merges = normalizers.NFC(), False
        backend.pre_tokenizer = by_pattern(words, bool(settings.get("add_prefix_space")))


def _arrange_gemma(backend: Any, settings: Settings) -> None:
    if isinstance(backend.model, models.BPE) and not _is_byte_level(backend):
        backend.model.byte_fallback = backend.model.fuse_unk = True
        backend.normalizer, backend.decoder = normalizers.Replace(" ", SPACE), piece_decoder(False)
        backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")


def _arrange_bert(backend: Any, settings: Settings) -> None:
    if _arrange_word_pieces(backend, settings) and not backend.post_processor:
        backend.post_processor = processors.BertProcessing(*_marks(backend, "[SEP]", "[CLS]"))


def _arrange_word_pieces(backend: Any, settings: Settings) -> bool:
    if not isinstance(backend.model, models.WordPiece):
        return False
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return True


def _arrange_roberta(backend: Any, settings: Settings) -> None:
    _arrange_gpt2(backend, settings)
    _frame_as_roberta(backend, settings)


def _arrange_mpnet(backend: Any, settings: Settings) -> None:
    _arrange_word_pieces(backend, settings)
    _frame_as_roberta(backend, settings)


def _arrange_xlm_roberta(backend: Any, settings: Settings) -> None:
    if isinstance(backend.model, models.Unigram):
        scheme = "never" if settings.get("add_prefix_space") is False else "always"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, scheme)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    _frame_as_roberta(backend, settings)


def _frame_as_roberta(backend: Any, settings: Settings) -> None:
    """<s> first </s></s> second </s>"""
    if not backend.post_processor or not backend.post_processor.num_special_tokens_to_add(False):
        roles = "sep_token", "cls_token"
        spellings = (spelling_of(settings.get(role)) or _ROBERTA[role] for role in roles)
        backend.post_processor = processors.RobertaProcessing(*_marks(backend, *spellings))


def _marks(backend: Any, *spellings: str) -> list[Any]:
    marks = [(mark, backend.token_to_id(mark)) for mark in spellings]
    if missing := [mark for mark, token in marks if token is None]:
        raise ValueError(f"an encoder needs the token {missing[0]}")
    return marks


_PIECES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_QWEN = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_ROBERTA = _PIECES | {
    **{"cls_token": "<s>", "sep_token": "</s>"},
    **{"pad_token": "<pad>", "mask_token": "<mask>"},
}
_BERT = Layout(_arrange_bert, {role: f"[{role[:-6].upper()}]" for role in ROLES[2:]})
# By the class's name without "Tokenizer" or "TokenizerFast". Others take tokenizer.json as it is.
LAYOUTS = {
    "Llama": Layout(_arrange_llama, _PIECES),
    "CodeLlama": Layout(_arrange_code_llama, _PIECES),
    "GPT2": Layout(_arrange_gpt2, dict.fromkeys(_PIECES, "<|endoftext|>")),
    "Qwen2": Layout(partial(_arrange_qwen, QWEN_2_WORDS), _QWEN),
    "Qwen3_5": Layout(partial(_arrange_qwen, QWEN_3_5_WORDS), _QWEN),
    "Gemma": Layout(
        _arrange_gemma, {f"{x}_token": f"<{x}>" for x in ("bos", "eos", "unk", "pad", "mask")}
    ),
    **dict.fromkeys(("Bert", "DistilBert", "Electra", "MobileBert"), _BERT),
    "Roberta": Layout(_arrange_roberta, _ROBERTA),
    "XLMRoberta": Layout(_arrange_xlm_roberta, _ROBERTA),
    "MPNet": Layout(_arrange_mpnet, _ROBERTA | {"unk_token": "[UNK]"}),
}


def layout_of(class_name: str) -> Layout | None:
    return LAYOUTS.get(class_name.removesuffix("Fast").removesuffix("Tokenizer"))


def apply_settings(backend: Any, settings: Settings, rows: int | None) -> dict[str, str]:
    """Arranges the backend, adds the tokens, and returns the spellings of those with a role.

    `rows` are the model's. A padding token or a class's default that has no row is left out.
    """
    layout = layout_of(settings["tokenizer_class"]) or Layout()
    layout.arrange(backend, settings)
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None
    listed = sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda x: int(x[0]))
    _add_changed(backend, (added_token(entry, special=False) for _, entry in listed))

    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    given = {**layout.named, **settings, **(extra if isinstance(extra, dict) else {})}
    roles = dict.fromkeys([*ROLES, *(key for key in given if key.endswith("_token"))])
    named = {role: given[role] for role in roles if spelling_of(given.get(role))}
    known = {each.content for each in backend.get_added_tokens_decoder().values()}
    for role, entry in [*named.items(), *(("", each) for each in extra if isinstance(extra, list))]:
        if (spelling := spelling_of(entry)) and spelling not in known:
            is_spare = role == "pad_token" or (role and role not in settings)
            is_full = rows is not None and backend.get_vocab_size() >= rows
            if not (is_spare and is_full and backend.token_to_id(spelling) is None):
                backend.add_special_tokens([added_token(entry, special=True)])
                known.add(spelling)
    return {role: str(spelling_of(entry)) for role, entry in named.items()}


def _add_changed(backend: Any, tokens: Iterable[AddedToken]) -> None:
    present = set(map(repr, backend.get_added_tokens_decoder().values()))
    backend.add_tokens([token for token in tokens if repr(token) not in present])


def spelling_of(entry: Any) -> str | None:
    spelling = entry.get("content") if isinstance(entry, dict) else entry
    return spelling if isinstance(spelling, str) else None


def added_token(entry: Any, special: bool) -> AddedToken:
    manner = {key: entry[key] for key in _MANNERS if isinstance(entry, dict) and key in entry}
    return AddedToken(spelling_of(entry), **{**manner, **({"special": True} if special else {})})


def steps_of(backend: Any) -> Any:
    """All that `apply_settings` may change."""
    steps = backend.normalizer, backend.pre_tokenizer, backend.post_processor, backend.decoder
    manner = ("byte_fallback", "fuse_unk", "ignore_merges", "dropout")
    added = sorted((key, repr(each)) for key, each in backend.get_added_tokens_decoder().items())
    return list(map(_state, steps)), [getattr(backend.model, key, None) for key in manner], added


def _state(step: Any) -> bytes:
    return bytes(step.__getstate__()) if step is not None else b""


def piece_model(
    pieces: Sequence[str], scores: Mapping[int, float], unknown: str | None
) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours that make the best-scoring piece. So do these merges.

    `scores` has the pieces that may be made so.
    """
    vocabulary = {text: token for token, text in enumerate(pieces)}
    merges = [
        (text[:cut], text[cut:])
        for text in (pieces[token] for token in sorted(scores, key=lambda token: -scores[token]))
        for cut in range(1, len(text))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    return tokenizers.Tokenizer(model)


def piece_decoder(has_prefix: bool) -> Any:
    steps: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", 1)] if has_prefix else steps)


def framing(before: Mapping[str, int], after: Mapping[str, int]) -> Any:
    """The step that puts these tokens around a text."""
    marks = [
        {"id": name, "ids": list(tokens.values()), "tokens": list(tokens)}
        for name, tokens in (("start", before), ("end", after))
        if tokens
    ]
    form = " ".join(["start"] * bool(before) + ["{}"] + ["end"] * bool(after))
    single = form.format("$A")
    return processors.TemplateProcessing(single, f"{single} {form.format('$B')}", marks)
