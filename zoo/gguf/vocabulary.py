"""Builds a tokenizer from a GGUF file's lists of tokens, and writes those lists."""

import json
import reprlib
from collections.abc import Sequence
from typing import Any

import gguf
import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from zoo.errors import ZooError
from zoo.gguf.file import GGUFFile
from zoo.tokenizer import Tokenizer, layouts
from zoo.tokenizer.files import Source

_KEY = "tokenizer.ggml."
_ROLES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
# A file names few of the tokens that end a reply. llama.cpp knows the others by their spelling,
# whatever their type, and makes them control tokens.
_ENDINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>", "<｜end▁of▁sentence｜>"),
    *("<|return|>", "<|call|>"),
)
# llama.cpp gives a template some start token even if the file names none: for GPT-2, a comma.
_WITHOUT_START = "{% set bos_token = '' %}\n"
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3 = "llama-bpe"
_SYNONYMS = {"llama3": _LLAMA_3, "llama-v3": _LLAMA_3}

# How byte-level BPE cuts a text into words, by tokenizer.ggml.pre.
_SPLITTERS = {
    "gpt-2": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "smollm": pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    ),
    _LLAMA_3: pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_LLAMA_3_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    ),
}


def read_tokenizer(file: GGUFFile) -> Tokenizer:
    kind = file.get(_KEY + "model", str)
    if kind not in ("gpt2", "llama"):
        raise ZooError(
            f"{file.path} has a tokenizer of the kind {reprlib.repr(kind)}. Choose a model with "
            "byte-level BPE (gpt2) or SentencePiece (llama)."
        )
    tokens = file.get_list(_KEY + "tokens", str)
    types = file.get_list(_KEY + "token_type", int, [TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise file.error(f"it has {len(tokens):,} tokens and {len(types):,} token types")
    if len(set(tokens)) != len(tokens):
        raise file.error("it lists a token twice")
    ids = {
        key: file.get(f"{_KEY}{key}_token_id", int, -1) for key in (*_ROLES.values(), "eot", "eom")
    }
    ids = {key: token for key, token in ids.items() if 0 <= token < len(tokens)}
    named = {role: tokens[ids[key]] for role, key in _ROLES.items() if key in ids}
    kinds = dict(zip(tokens, types, strict=True))
    endings = [text for text in _ENDINGS if text in kinds]
    kinds |= dict.fromkeys(endings, TokenType.CONTROL)
    special = [text for text, each in kinds.items() if each in _SPECIAL]
    added = [text for text, each in kinds.items() if each == TokenType.USER_DEFINED]
    if "<|return|>" in kinds and "<|end|>" in kinds:  # There it ends only a part of a reply.
        endings.remove("<|end|>")
    ends = [ids[key] for key in ("eos", "eot", "eom") if key in ids]
    ends += map(tokens.index, endings)
    try:
        backend = (
            _byte_level(file, tokens, special) if kind == "gpt2" else _pieces(file, tokens, types)
        )
        backend.add_special_tokens([AddedToken(text, normalized=False) for text in special])
        backend.add_tokens([AddedToken(text, normalized=False) for text in added])
        usual = kind == "llama" or _splitter_name(file) == _LLAMA_3
        before, after = (
            {tokens[ids[key]]: ids[key]}
            if key in ids and file.get(f"{_KEY}add_{key}_token", bool, default)
            else {}
            for key, default in (("bos", usual), ("eos", False))
        )
        backend.post_processor = layouts.framing(before, after)
        template = file.get("tokenizer.chat_template", str, None)
        if template and template.startswith(_WITHOUT_START) and not before:
            template, named = template.removeprefix(_WITHOUT_START), _without_start(named)
        for_tools = file.get("tokenizer.chat_template.tool_use", str, None)
        source = Source(templates={"tool_use": for_tools} if for_tools else {})
        return Tokenizer(backend.to_str(), named, ends, template, source)
    except ZooError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise file.error(f"its tokenizer is damaged ({error})") from error


def _without_start(named: dict[str, str]) -> dict[str, str]:
    return {role: spelling for role, spelling in named.items() if role != "bos_token"}


def _splitter_name(file: GGUFFile) -> str:
    """Files from before this setting are right only for GPT-2 itself."""
    older = "gpt-2" if file.get("general.architecture", str) == "gpt2" else "unnamed"
    name = file.get(_KEY + "pre", str, older)
    if (name := _SYNONYMS.get(name, name)) not in _SPLITTERS:
        raise ZooError(
            f"{file.path} has the pre-tokenizer {reprlib.repr(name)}, and only "
            f"{', '.join(_SPLITTERS)} are supported. Load the model's safetensors original."
        )
    return str(name)


def _byte_level(file: GGUFFile, tokens: Sequence[str], special: Sequence[str]) -> Any:
    name, vocabulary = _splitter_name(file), {text: token for token, text in enumerate(tokens)}
    merges, unreachable = file.get_list(_KEY + "merges", str), set(special)
    pairs = [pair for merge in merges if (pair := merge.partition(" ")[::2])[0] not in unreachable]
    for pair in pairs:
        if "".join(pair) not in vocabulary:
            raise file.error(f"its merge {reprlib.repr(pair)} makes no token")
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=name == _LLAMA_3))
    backend.pre_tokenizer, backend.decoder = _SPLITTERS[name], decoders.ByteLevel()
    return backend


def _pieces(file: GGUFFile, tokens: Sequence[str], types: Sequence[int]) -> Any:
    scores = file.get_list(_KEY + "scores", float, [0.0] * len(tokens))
    pieces = {token: scores[token] for token, each in enumerate(types) if each == TokenType.NORMAL}
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    backend = layouts.piece_model(tokens, pieces, unknown)
    encoding: list[Any] = [normalizers.Replace(" ", layouts.SPACE)]
    if has_prefix := file.get(_KEY + "add_space_prefix", bool, True):
        encoding.insert(0, normalizers.Prepend(layouts.SPACE))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = layouts.piece_decoder(has_prefix)
    return backend


def write_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, rows: int) -> None:
    """For byte-level BPE. llama.cpp wants a token for each of the embedding's `rows`."""
    definition = json.loads(tokenizer.definition)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_find_splitter(definition))
    entries = {token: (f"[PAD{token}]", TokenType.UNUSED) for token in range(rows)}
    for text, token in definition["model"]["vocab"].items():
        entries[token] = text, TokenType.NORMAL
    for added in definition["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        entries[added["id"]] = added["content"], kind
    tokens, types = zip(*entries.values(), strict=True)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    merges = [m if isinstance(m, str) else " ".join(m) for m in definition["model"]["merges"]]
    # llama.cpp refuses a file without merges. One of special tokens never applies.
    writer.add_token_merges(merges or [" ".join([tokens[tokenizer.end_token]] * 2)])
    ids = tokenizer.hub_token_ids() | {"eos_token_id": tokenizer.end_token}
    prefix = _WITHOUT_START if ids["bos_token_id"] is None else ""
    if prefix:  # llama.cpp also begins an empty prompt with it, where we take the end token.
        ids["bos_token_id"] = tokenizer.end_token
    for role, key in _ROLES.items():
        if (token := ids.get(f"{role}_id")) is not None:
            writer.add_uint32(f"{_KEY}{key}_token_id", token)
    writer.add_add_bos_token(tokenizer.start_token is not None)
    writer.add_add_eos_token(tokenizer.encode("a")[-1] == tokenizer.end_token)
    # There are two more places for ends. Those with a usual spelling need none.
    others = (token for token in tokenizer.end_tokens[1:] if tokens[token] not in _ENDINGS)
    for key, token in zip(("eot", "eom"), others, strict=False):
        writer.add_uint32(f"{_KEY}{key}_token_id", token)
    if (template := tokenizer.chat_template) is not None:
        writer.add_chat_template(prefix + template)
        if (for_tools := tokenizer.template_for(tools=True)) != template:
            writer.add_string("tokenizer.chat_template.tool_use", prefix + for_tools)


def _find_splitter(definition: dict[str, Any]) -> str:
    model, given = definition["model"], definition["pre_tokenizer"] or {}
    if model.get("type", "BPE") == "BPE" and not definition["normalizer"]:
        if (
            given.get("type") == "ByteLevel"
            and not given["add_prefix_space"]
            and not model["merges"]
        ):
            return "gpt-2"  # With no merges, it is all one where the words are cut.
        for name, splitter in _SPLITTERS.items():
            if _steps(json.loads(splitter.__getstate__())) == _steps(given):
                return name
    raise ZooError(
        "only the byte-level tokenizers of GPT-2, SmolLM and Llama 3 can be written as GGUF. "
        "Export to a folder, and convert that with llama.cpp's convert_hf_to_gguf.py."
    )


def _steps(splitter: dict[str, Any]) -> list[dict[str, Any]]:
    """Without the settings that change no token, or that older files leave out."""
    steps = splitter.get("pretokenizers", [splitter])
    return [{"use_regex": True, **step, "trim_offsets": None} for step in steps]
