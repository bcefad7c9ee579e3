"""The model card of an export: README.md, with the metadata that the hub reads."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zoo.models import family_of
from zoo.models.base import Settings
from zoo.models.encoders.interface import HEADS, EncoderSettings
from zoo.models.images.interface import TIMM, ImageSettings
from zoo.models.origin import Origin
from zoo.tokenizer import Tokenizer

CARD_FILE = "README.md"
BASE_CARD_FILE = "BASE_MODEL_CARD.md"
MOST_LABELS = 30  # that a card lists

_SENTENCES = "sentence-transformers"
_INHERITED = ("license", "license_name", "license_link", "language")
_PIPELINES = {
    **{"decoder": "text-generation", "image": "image-classification"},
    **{"volume": "image-segmentation", "tokens": "fill-mask", "tags": "token-classification"},
    **dict.fromkeys(("classes", "multilabel", "scores"), "text-classification"),
    **{"spans": "question-answering", "none": "feature-extraction"},
}


@dataclass(frozen=True)
class Lineage:
    """Where a model's weights come from. The default is that nothing is known to have changed."""

    base: str = ""  # the hub id or the path of the model that it began from
    revision: str = ""
    is_published: bool = False  # whether `base` is a hub id. A card names no path
    training: Mapping[str, Any] = field(default_factory=dict)  # settings, by their titles
    results: Mapping[str, float] = field(default_factory=dict)  # of its validation
    data_sets: tuple[str, ...] = ()  # the hub ids of those that it was trained on
    packing: str | None = None  # how `base` was quantized under the adapters

    @property
    def is_changed(self) -> bool:
        return bool(self.base or self.training)


def card_files(
    config: Settings,
    tokenizer: Tokenizer | None,
    origin: Origin,
    lineage: Lineage,
    is_adapter: bool = False,
) -> dict[str, bytes]:
    """A model that has not changed keeps its own card. Else that is kept beside the new one."""
    own = origin.files.get(CARD_FILE)
    if own and not lineage.is_changed:
        return {}
    from huggingface_hub import ModelCardData

    library = "peft" if is_adapter and not pools(config, origin) else _library(config, origin)
    pipeline = _pipeline(config, origin)
    metadata = ModelCardData(
        base_model=lineage.base if lineage.is_published else None,
        datasets=list(lineage.data_sets) or None,
        library_name=library,
        pipeline_tag=pipeline,
        tags=["zoo", *(["lora"] if is_adapter else [])],
        **_inherited(own or b""),
    )
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        _introduction(config, lineage, is_adapter, pipeline),
        f"[{BASE_CARD_FILE}]({BASE_CARD_FILE}) is the base model's own card." if own else "",
        _labels(config),
        _inputs(origin.inputs),
        "## Use\n\n`MODEL` is this folder, or its id on the hub.",
        f"```sh\n{_commands(pipeline, tokenizer)}\n```",
        _python(config, lineage, library),
        _caveats(lineage, library, pipeline, is_adapter),
        _table("Training", "Setting", lineage.training),
        _table("Validation", "Metric", {key: f"{x:.4g}" for key, x in lineage.results.items()}),
    ]
    card = "\n\n".join(filter(None, sections)) + "\n"
    return {CARD_FILE: card.encode(errors="replace"), **({BASE_CARD_FILE: own} if own else {})}


def _inherited(card: bytes) -> dict[str, Any]:
    """A fine-tuned model is under its base's licence. A card with broken metadata names none."""
    from huggingface_hub import ModelCard
    from yaml import YAMLError

    text = card.decode("utf-8-sig", errors="replace")
    try:
        data = ModelCard(text, True).data.to_dict() if text.lstrip().startswith("---") else {}
    except (YAMLError, ValueError, TypeError, RecursionError):
        return {}
    return {key: data[key] for key in _INHERITED if key in data}


def pools(config: Settings, origin: Origin) -> bool:
    """Whether it is an embedder with sentence-transformers' files."""
    return "modules.json" in origin.files and _pipeline(config, origin) == "feature-extraction"


def _library(config: Settings, origin: Origin) -> str | None:
    if pools(config, origin):
        return _SENTENCES
    if isinstance(config, ImageSettings):
        return TIMM if config.is_written_for_timm else "transformers"
    return None if family_of(config).kind == "volume" else "transformers"


def _pipeline(config: Settings, origin: Origin) -> str:
    if family_of(config).kind == "decoder" and "modules.json" in origin.files:
        return "feature-extraction"
    if isinstance(config, ImageSettings) and not config.classes:
        return "image-feature-extraction"
    return _PIPELINES[getattr(config, "head", family_of(config).kind)]


def _introduction(config: Settings, lineage: Lineage, is_adapter: bool, pipeline: str) -> str:
    family, task = family_of(config).name, pipeline.replace("-", " ")
    title = f"# {'LoRA adapter of ' if is_adapter else ''}{family} for {task}"
    if lineage.is_published:
        revision = f" at the revision {_code(lineage.revision)}" if lineage.revision else ""
        return f"{title}\n\nFine-tuned from {_code(lineage.base)}{revision}. Written by zoo."
    if lineage.base:
        return f"{title}\n\nFine-tuned from a model that is not on the hub. Written by zoo."
    return f"{title}\n\n{'Trained from scratch' if lineage.training else 'Written'} by zoo."


def _labels(config: Settings) -> str:
    labels = getattr(config, "labels", ())
    more = f", and {len(labels) - MOST_LABELS:,} more" if labels[MOST_LABELS:] else ""
    listed = ", ".join(map(_code, labels[:MOST_LABELS]))
    return f"Its outputs are, in order: {listed}{more}." if labels else ""


def _inputs(inputs: Mapping[str, Any]) -> str:
    sentences = {
        "data.pair_column": "It takes pairs of texts, which transformers calls `text` and "
        "`text_pair`.",
        "data.context": "It reads at most {} tokens at once.",
        "data.unanswerable": "It may find that a passage has no answer.",
        "data.white_level": "In pictures of over 8 bits, white is {}.",
    }
    return " ".join(x.format(_code(str(inputs[k]))) for k, x in sentences.items() if inputs.get(k))


def _commands(pipeline: str, tokenizer: Tokenizer | None) -> str:
    if pipeline != "text-generation":
        return f"zoo {'embed' if 'extraction' in pipeline else 'predict'} MODEL INPUT"
    if tokenizer and tokenizer.chat_template:
        return "zoo chat MODEL\nzoo generate MODEL INPUT --chat"
    return "zoo generate MODEL INPUT"


def _python(config: Settings, lineage: Lineage, library: str | None) -> str:
    if library == "peft":
        lines = _with_peft(config, json.dumps(lineage.base) if lineage.is_published else "BASE")
    elif library == TIMM:
        lines = ["import timm\n", 'model = timm.create_model("hf-hub:MODEL", pretrained=True)']
    elif library == _SENTENCES:
        lines = [
            "from sentence_transformers import SentenceTransformer\n",
            'vectors = SentenceTransformer("MODEL").encode(["INPUT"])',
        ]
    elif library:
        auto = _auto_class(config)
        lines = [f"from transformers import {auto}\n", f'model = {auto}.from_pretrained("MODEL")']
    else:
        return ""
    return "\n".join(["```python", *lines, "```"])


def _caveats(lineage: Lineage, library: str | None, pipeline: str, is_adapter: bool) -> str:
    """Where the card's Python gives other results than its command."""
    notes = []
    if pipeline == "feature-extraction" and library != _SENTENCES:
        notes.append("This model gives a vector for each token, which `zoo embed` pools.")
    if is_adapter and lineage.packing:
        notes.append(
            f"It was trained over the base in zoo's `{lineage.packing}`, and zoo loads it so. Over "
            "the unquantized base, as in this code, its outputs differ."
        )
    return " ".join(notes)


def _with_peft(config: Settings, base: str) -> list[str]:
    count = getattr(config, "classes", len(getattr(config, "labels", ())))
    if isinstance(config, ImageSettings) and config.library == TIMM:
        imports = "from timm import create_model"
        call = f'create_model("hf-hub:" + {base}, pretrained=True, num_classes={count})'
    else:
        head = f", num_labels={count}, ignore_mismatched_sizes=True" if count else ""
        imports = f"from transformers import {_auto_class(config)}"
        call = f"{_auto_class(config)}.from_pretrained({base}{head})"
    adapted = 'model = PeftModel.from_pretrained(base, "MODEL")'
    return ["from peft import PeftModel", f"{imports}\n", f"base = {call}", adapted]


def _auto_class(config: Settings) -> str:
    if isinstance(config, EncoderSettings):
        return f"AutoModel{HEADS[config.head].ending.removesuffix('Model')}"
    if isinstance(config, ImageSettings):
        return "AutoModelForImageClassification" if config.classes else "AutoModel"
    return "AutoModelForCausalLM"


def _table(title: str, heading: str, rows: Mapping[str, Any]) -> str:
    cells = ((_code(key), _code(str(value))) for key, value in rows.items())
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells]
    head = f"## {title}\n\n| {heading} | Value |\n|---|---|"
    return "\n".join([head, *lines]) if rows else ""


def _code(text: str) -> str:
    """As Markdown shows it verbatim, so that a label is never a link or a tag."""
    text = " ".join(text.split()) or " "
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
