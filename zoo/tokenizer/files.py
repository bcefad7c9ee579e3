"""Reads a tokenizer from the files of a model's folder, and keeps them to be written again."""

import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models

from zoo.base.errors import ZooError
from zoo.files.atomic import write_atomically
from zoo.files.json_file import read_object, write_object
from zoo.files.text import read_text
from zoo.tokenizer import layouts

MAX_DEFINITION_BYTES = 2**28
MAX_TEMPLATE_BYTES = 2**20

TEMPLATE_FOLDER = "additional_chat_templates"
_SIDE_FILES = (
    *("special_tokens_map.json", "added_tokens.json", "chat_template.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", "vocab.txt"),
)
FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", *_SIDE_FILES)
_CLASSES = {  # by model_type, if none is named
    **{"gpt2": "GPT2Tokenizer", "bert": "BertTokenizer", "distilbert": "DistilBertTokenizer"},
    **{"roberta": "RobertaTokenizer", "xlm-roberta": "XLMRobertaTokenizer"},
    "mpnet": "MPNetTokenizer",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), "Qwen3_5Tokenizer"),
}
# For these model types, transformers does not believe the class that is named.
_AS_IT_STANDS = ("phi3", "mistral", "mistral3", "mixtral", "granite", "olmo2", "modernbert")


@dataclass(frozen=True)
class Source:
    """What a tokenizer's folder held beside the definition and the default template."""

    settings: Mapping[str, Any] = field(default_factory=dict)  # tokenizer_config.json
    side_files: Mapping[str, bytes] = field(default_factory=dict)
    templates: Mapping[str, str] = field(default_factory=dict)  # by name


def read_folder(
    folder: Path, model_type: str | None = None, base: Path | None = None
) -> tuple[str, dict[str, str], list[int], str | None, Source]:
    """The arguments of a `Tokenizer`. `base` has the model that an adapter's folder adapts."""
    config = _read_config(base or folder)
    stored = read_object(folder / "tokenizer_config.json", optional=True)
    name = next((name for name in _READERS if (folder / name).exists()), None)
    if name is None:
        raise ZooError(
            f"{folder} has no tokenizer.json, tokenizer.model, vocab.json or vocab.txt. Copy in "
            "the tokenizer that the model was trained with; transformers' AutoTokenizer writes it "
            "with save_pretrained."
        )
    read, usual_class = _READERS[name]
    usual_class = _CLASSES.get(str(config.get("model_type", model_type)), usual_class)
    class_name = str(
        stored.get("tokenizer_class")
        or config.get("tokenizer_class")
        or usual_class
        or layouts.GENERIC_CLASS
    )
    if name != "tokenizer.json" and not layouts.layout_of(class_name):
        raise ZooError(
            f"{folder} has only {name} for its {reprlib.repr(class_name)}, which does not say how "
            "that cuts text. Add tokenizer.json; transformers writes it with save_pretrained."
        )
    if name == "tokenizer.json" and config.get("model_type") in _AS_IT_STANDS:
        class_name = layouts.GENERIC_CLASS
    if config.get("model_type") == "qwen3_5" and class_name.startswith("Qwen2Tokenizer"):
        class_name = usual_class or class_name  # Its files name Qwen 2's, which cuts at accents.
    stored["tokenizer_class"] = class_name
    try:
        settings = _with_older_files(folder, stored)
        definition, backend = read(folder / name, settings)
        before = layouts.steps_of(backend)
        rows = config["vocab_size"] if type(config.get("vocab_size")) is int else None
        named = layouts.apply_settings(backend, settings, rows)
        if not definition or layouts.steps_of(backend) != before:
            definition = backend.to_str()
    except ZooError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise ZooError(
            f"{folder / name}, with its settings in tokenizer_config.json, is not a tokenizer "
            f"({error}). Download them again."
        ) from error
    templates = _read_templates(folder, stored)
    default = templates.pop("default", None)
    side_files = {n: _read_bytes(folder / n) for n in _SIDE_FILES if (folder / n).is_file()}
    source = Source(stored, side_files, templates)
    ends = _read_end_tokens(folder) or _read_end_tokens(base or folder)
    return definition, named, ends, default, source


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in _READERS)


def write_folder(
    folder: Path, definition: str, settings: Mapping[str, Any], template: str | None, source: Source
) -> None:
    """`settings` fill the gaps in the source's."""
    write_atomically(folder / "tokenizer.json", definition.encode())
    settings = {**settings, **source.settings}
    if _listed_templates(settings).get("default") != template:  # It is not the one in use.
        settings.pop("chat_template", None)
    write_object(folder / "tokenizer_config.json", settings)
    for name, content in source.side_files.items():
        write_atomically(folder / name, content)
    if template is not None:
        write_atomically(folder / "chat_template.jinja", template.encode())
    for name, other in source.templates.items():
        (folder / TEMPLATE_FOLDER).mkdir(exist_ok=True)
        write_atomically(folder / TEMPLATE_FOLDER / f"{name}.jinja", other.encode())


def _read_config(folder: Path) -> dict[str, Any]:
    """A model that also sees keeps what it says of tokens among its text model's settings."""
    whole = read_object(folder / "config.json", optional=True)
    text = whole["text_config"] if isinstance(whole.get("text_config"), dict) else {}
    return text | {key: value for key, value in whole.items() if value is not None}


def _with_older_files(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Before added_tokens_decoder, the tokens were in two files of their own."""
    if "added_tokens_decoder" in settings:
        return settings
    settings = settings | read_object(folder / "special_tokens_map.json", optional=True)
    given = [*settings.values(), *(settings.get("additional_special_tokens") or [])]
    special = set(map(layouts.spelling_of, given))
    added = {
        token: {"content": text, "special": text in special, "normalized": text not in special}
        for text, token in read_object(folder / "added_tokens.json", optional=True).items()
    }
    if added and (folder / "tokenizer.json").exists():  # What that says of a token holds.
        backend = _read_definition(folder / "tokenizer.json", settings)[1]
        added = {n: e for n, e in added.items() if n not in backend.get_added_tokens_decoder()}
    return settings | {"added_tokens_decoder": added}


def _read_definition(path: Path, settings: Mapping[str, Any]) -> tuple[str, Any]:
    definition = read_text(path, MAX_DEFINITION_BYTES)
    return definition, tokenizers.Tokenizer.from_str(definition)


def _read_pieces(path: Path, settings: Mapping[str, Any]) -> tuple[str, Any]:
    from sentencepiece import sentencepiece_model_pb2

    schema: Any = sentencepiece_model_pb2  # Its classes are made as it loads.
    model = schema.ModelProto.FromString(_read_bytes(path))
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise ZooError(
            f"{path} is not a BPE model, as Llama's is. Add tokenizer.json; transformers writes it "
            "with save_pretrained."
        )
    kinds, pieces = model.SentencePiece, list(model.pieces)
    scores = {n: each.score for n, each in enumerate(pieces) if each.type == kinds.NORMAL}
    texts = [each.piece for each in pieces]
    backend = layouts.piece_model(texts, scores, texts[model.trainer_spec.unk_id])
    backend.add_tokens(
        [
            AddedToken(each.piece, normalized=False, special=each.type == kinds.CONTROL)
            for each in pieces
            if each.type in (kinds.CONTROL, kinds.USER_DEFINED)
        ]
    )
    return "", _framed(backend, settings, "<s>", "</s>")


def _read_merges(path: Path, settings: Mapping[str, Any]) -> tuple[str, Any]:
    lines = read_text(path.with_name("merges.txt"), MAX_DEFINITION_BYTES).split("\n")
    merges: Any = [tuple(line.split(" ")) for line in lines if line and line[:8] != "#version"]
    backend = tokenizers.Tokenizer(models.BPE(read_object(path), merges))
    backend.decoder = decoders.ByteLevel()
    return "", _framed(backend, settings, "<|endoftext|>", "<|endoftext|>")


def _read_words(path: Path, settings: Mapping[str, Any]) -> tuple[str, Any]:
    words = read_text(path, MAX_DEFINITION_BYTES).removesuffix("\n").split("\n")
    unknown = layouts.spelling_of(settings.get("unk_token")) or "[UNK]"
    model = models.WordPiece({word: n for n, word in enumerate(words)}, unk_token=unknown)
    return "", tokenizers.Tokenizer(model)


def _framed(backend: Any, settings: Mapping[str, Any], *usual: str) -> Any:
    """Only without a tokenizer.json do add_bos_token and add_eos_token count."""
    marks = []
    for role, default in zip(("bos_token", "eos_token"), usual, strict=True):
        spelling = layouts.spelling_of(settings.get(role)) or default
        marks.append(
            {spelling: backend.token_to_id(spelling)} if settings.get(f"add_{role}") else {}
        )
    backend.post_processor = layouts.framing(*marks)
    return backend


# The first file that a folder has is read. With each, the class that it implies.
_READERS: dict[str, tuple[Callable[[Path, Mapping[str, Any]], tuple[str, Any]], str | None]] = {
    "tokenizer.json": (_read_definition, None),
    "tokenizer.model": (_read_pieces, "LlamaTokenizer"),
    "vocab.json": (_read_merges, "GPT2Tokenizer"),
    "vocab.txt": (_read_words, "BertTokenizer"),
}


def _read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_DEFINITION_BYTES:
        raise ZooError(f"{path} is over the limit of {MAX_DEFINITION_BYTES >> 20} MiB.")
    return path.read_bytes()


def _read_end_tokens(folder: Path) -> list[int]:
    generation = read_object(folder / "generation_config.json", optional=True)
    for name, table in (("generation_config", generation), ("config", _read_config(folder))):
        if (given := table.get("eos_token_id")) is not None:
            tokens = given if isinstance(given, list) else [given]
            if not all(type(token) is int for token in tokens):
                raise ZooError(
                    f"{folder / name}.json: eos_token_id must be a whole number or a list of them, "
                    f"not {reprlib.repr(given)}."
                )
            return tokens
    return []


def _read_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """By name. Files win over the settings. Some models that also see have a template only in
    their processor's chat_template.json."""
    paths = {path.stem: path for path in sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        paths["default"] = folder / "chat_template.jinja"
    found = {name: read_text(path, MAX_TEMPLATE_BYTES) for name, path in paths.items()}
    if "default" in found:
        return found
    if settings.get("chat_template") is None:
        return _listed_templates(read_object(folder / "chat_template.json", optional=True)) | found
    if "default" not in (listed := _listed_templates(settings)):
        raise ZooError(
            f"{folder / 'tokenizer_config.json'}: chat_template must be text, or a list with a "
            "template named default."
        )
    return listed | found


def _listed_templates(settings: Mapping[str, Any]) -> dict[str, str]:
    given = settings.get("chat_template")
    if isinstance(given, list):
        given = {str(e.get("name")): e.get("template") for e in given if isinstance(e, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {  # A name becomes a file's.
        name: template
        for name, template in named.items()
        if isinstance(template, str) and re.fullmatch(r"[\w -]{1,100}", name)
    }
