"""Builds a tokenizer from a GGUF file's lists of tokens, and writes those lists."""

import json
import re
import reprlib
from collections.abc import Sequence
from typing import Any

import gguf
import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, models, normalizers

from zoo.base.errors import ZooError
from zoo.gguf.file import GGUFFile
from zoo.gguf.splitters import SPLITTERS, Splitter, cannot_write, find_splitter, has_space_prefix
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
    *("<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>"),
)
# llama.cpp gives a template some start token even if the file names none: for GPT-2, a comma.
_WITHOUT_START = "{% set bos_token = '' %}\n"


def read_tokenizer(file: GGUFFile) -> Tokenizer:
    kind = file.get(_KEY + "model", str)
    if kind not in ("gpt2", "llama", "gemma4"):
        raise ZooError(
            f"{file.path} has a tokenizer of the kind {reprlib.repr(kind)}. Choose a model with "
            "byte-level BPE (gpt2) or SentencePiece (llama, gemma4)."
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
            _byte_level(file, tokens, special)
            if kind == "gpt2"
            else _pieces(file, tokens, types, special)
        )
        backend.add_special_tokens(_as_added(file, special))
        backend.add_tokens(_as_added(file, added))
        usual = kind != "gpt2" or _splitter(file).starts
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


def _as_added(file: GGUFFile, texts: Sequence[str]) -> list[AddedToken]:
    """llama.cpp knows by its name that Phi-3's take the space after them."""
    strips = re.search("phi-?3", file.get("general.name", str, ""), re.IGNORECASE) is not None
    plain = ("<unk>", "<s>", "<|endoftext|>")
    return [AddedToken(x, normalized=False, rstrip=strips and x not in plain) for x in texts]


def _without_start(named: dict[str, str]) -> dict[str, str]:
    return {role: spelling for role, spelling in named.items() if role != "bos_token"}


def _splitter(file: GGUFFile) -> Splitter:
    """Files from before this setting are right only for GPT-2 itself."""
    older = "gpt-2" if file.get("general.architecture", str) == "gpt2" else "unnamed"
    if (name := file.get(_KEY + "pre", str, older)) not in SPLITTERS:
        raise ZooError(
            f"{file.path} has the pre-tokenizer {reprlib.repr(name)}, and only "
            f"{', '.join(SPLITTERS)} are supported. Load the model's safetensors original."
        )
    return SPLITTERS[name]


def _read_merges(
    file: GGUFFile, tokens: Sequence[str], special: Sequence[str], **manner: Any
) -> Any:
    vocabulary = {text: token for token, text in enumerate(tokens)}
    merges, unreachable = file.get_list(_KEY + "merges", str), set(special)
    pairs = [pair for merge in merges if (pair := merge.partition(" ")[::2])[0] not in unreachable]
    for pair in pairs:
        if "".join(pair) not in vocabulary:
            raise file.error(f"its merge {reprlib.repr(pair)} makes no token")
    return tokenizers.Tokenizer(models.BPE(vocabulary, pairs, **manner))


def _byte_level(file: GGUFFile, tokens: Sequence[str], special: Sequence[str]) -> Any:
    splitter = _splitter(file)
    backend = _read_merges(file, tokens, special, ignore_merges=splitter.whole_words)
    backend.pre_tokenizer, backend.decoder = splitter.step, decoders.ByteLevel()
    return backend


def _pieces(
    file: GGUFFile, tokens: Sequence[str], types: Sequence[int], special: Sequence[str]
) -> Any:
    """SentencePiece's, with scores. Gemma 4's have merges instead."""
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    if file.get(_KEY + "model", str) == "gemma4":
        backend = _read_merges(file, tokens, special, unk_token=unknown, byte_fallback=True)
    else:
        scores = file.get_list(_KEY + "scores", float, [0.0] * len(tokens))
        normal = (token for token, each in enumerate(types) if each == TokenType.NORMAL)
        backend = layouts.piece_model(tokens, {token: scores[token] for token in normal}, unknown)
    encoding: list[Any] = [normalizers.Replace(" ", layouts.SPACE)]
    if has_prefix := file.get(_KEY + "add_space_prefix", bool, True):
        encoding.insert(0, normalizers.Prepend(layouts.SPACE))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = layouts.piece_decoder(has_prefix)
    return backend


def write_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, rows: int) -> None:
    """llama.cpp wants a token for each of the embedding's `rows`."""
    definition = json.loads(tokenizer.definition)
    model = definition["model"]
    if model.get("type", "BPE") != "BPE":
        raise cannot_write(f"is {model['type']}, not BPE")
    if tokenizer.needed_rows > rows:
        raise cannot_write(f"has {tokenizer.needed_rows:,} tokens, for the model's {rows:,}")
    merges = [m if isinstance(m, str) else " ".join(m) for m in model["merges"]]
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    tokens, types = _list_tokens(definition, ranks, rows)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if model.get("byte_fallback"):  # The piece that the earliest merge makes has the best score.
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
        writer.add_add_space_prefix(has_space_prefix(definition))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(find_splitter(definition))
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


def _list_tokens(
    definition: dict[str, Any], ranks: dict[str, int], rows: int
) -> tuple[Sequence[str], Sequence[TokenType]]:
    model = definition["model"]
    has_pieces = model.get("byte_fallback")
    entries = {token: (f"[PAD{token}]", TokenType.UNUSED) for token in range(rows)}
    for text, token in model["vocab"].items():
        is_byte = has_pieces and re.fullmatch("<0x[0-9A-F]{2}>", text)
        entries[token] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in definition["added_tokens"]:
        text, kind = (
            added["content"],
            TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED,
        )
        if not (has_pieces and layouts.SPACE in text and text in ranks):  # Gemma's runs of spaces.
            entries[added["id"]] = text, kind
    if has_pieces and (token := model["vocab"].get(model["unk_token"])) is not None:
        entries[token] = model["unk_token"], TokenType.UNKNOWN
    tokens, types = zip(*(entries[token] for token in range(rows)), strict=True)
    return tokens, types
