"""Reads a folder that peft wrote: which model it adapts, and into what."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zoo import lora
from zoo.base.aliases import ALIASES
from zoo.base.errors import ZooError, check_format
from zoo.files.json_file import read_object
from zoo.files.tensor_file import Stored, summarize
from zoo.hub import architectures, download, expert_adapters, names
from zoo.hub.architectures import (
    ADAPTER_FILE,
    ADAPTER_MODEL_FILE,
    ADAPTER_WEIGHT_FILES,
    ADAPTER_WEIGHTS,
    PACKING_FILE,
    PACKING_FORMAT,
    outline,
)
from zoo.hub.weights import has_weights, stored_tensors
from zoo.lora.layers import LoraSettings, is_adaptable
from zoo.lora.peft_config import PeftConfig
from zoo.models import family_of
from zoo.models.base import Model, Settings
from zoo.models.decoders.interface import LanguageSettings
from zoo.models.encoders.interface import HEADS, EncoderSettings
from zoo.models.images.interface import PICTURE, ImageSettings
from zoo.models.labels import unnamed_classes
from zoo.models.weight_names import WeightNames
from zoo.quantize.kinds import KINDS
from zoo.quantize.models import discard

MAX_DEPTH = 8  # of adapters whose base is an adapter
PREFIX = "base_model.model."
# peft's task for each head of an encoder.
TASKS = {
    **dict.fromkeys(("classes", "multilabel", "scores"), "SEQ_CLS"),
    **{"tags": "TOKEN_CLS", "spans": "QUESTION_ANS", "none": "FEATURE_EXTRACTION"},
}
_BASE_LAYER = re.compile(r"\.base_layer(?=\.(weight|bias)$)")
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")


@dataclass(frozen=True)
class Adapter:
    """Layers and tensors have our names."""

    base: Path  # the adapter's own folder, if the weights lie beside it
    config: Settings  # of the adapted model, whose head may not be the base's
    layers: Mapping[str, LoraSettings]
    factors: Mapping[str, expert_adapters.Read]  # each layer's lora_a and lora_b
    whole: Mapping[str, Stored]  # what stands in for the base's tensors, or is new


def holds_adapter(folder: Path) -> bool:
    return os.path.exists(folder / ADAPTER_FILE)


def base_packing(folder: Path) -> str | None:
    """The `--quantize` that an adapter was trained over, if its folder tells of one."""
    if not (holds_adapter(folder) and (path := folder / PACKING_FILE).exists()):
        return None
    check_format((table := read_object(path)).get("format"), PACKING_FORMAT, path)
    if (kind := str(table.get("quantize"))) not in KINDS:
        raise ZooError(f"{path}: quantize must be one of {', '.join(KINDS)}. Mend the file.")
    return kind


def weights_file(folder: Path) -> Path:
    if not (files := [folder / x for x in ADAPTER_WEIGHT_FILES if (folder / x).exists()]):
        raise ZooError(f"{folder} has no {ADAPTER_WEIGHTS}. Copy it in, or download it again.")
    return files[0]


def read_adapter(folder: Path, base: Path | None = None) -> Adapter:
    """Only the files' headers are read. Whatever does not fit the base is refused here.

    A `base` stands in for the one that the adapter names.
    """
    peft, base = _read_settings(folder), base or find_base(folder)
    is_beside = base == folder
    source = architectures.read_config(base) if is_beside else read_config(base)
    stored = {
        _BASE_LAYER.sub("", each.key.removeprefix(PREFIX)): each
        for each in stored_tensors(weights_file(folder))
    }
    try:
        config = _adapted_config(source, peft, stored, None if is_beside else _described(folder))
    except ValueError as error:
        raise ZooError(f"{folder}: {error}. Choose another adapter.") from error
    adapter, problems = _match(base, config, source, peft, stored)
    if problems:
        raise ZooError(
            f"the adapter in {folder} does not fit {base if is_beside else peft.base}, or is of a "
            f"kind that zoo does not apply: {summarize(problems)}. Check base_model_name_or_path "
            f"in {ADAPTER_FILE}, or merge it with peft's merge_and_unload."
        )
    return adapter


def read_config(folder: Path) -> Settings:
    """Of any model's folder or file."""
    if holds_adapter(folder):
        return read_adapter(folder).config
    return architectures.read_config(folder)


def resolve(
    name: str | os.PathLike[str], vet: download.Vet = lambda config: None, weights: bool = True
) -> Path:
    """As `names.resolve`. `vet` sees an adapter's base before that is downloaded, unless it
    is to be packed, and so takes less room than its settings tell."""
    if holds_adapter(folder := names.resolve(name, vet, weights)) and weights:
        find_base(folder, None if base_packing(folder) else vet)
    return folder


def base_name(folder: Path) -> str:
    """As a command takes it."""
    peft = _read_settings(folder)
    is_local = os.path.exists(os.path.expanduser(peft.base))
    return f"{peft.base}@{peft.revision}" if peft.revision and not is_local else peft.base


def find_base(folder: Path, vet: download.Vet | None = None) -> Path:
    base = further = _base_of(folder, vet)
    for _ in range(MAX_DEPTH):
        if not holds_adapter(further) or has_weights(further):
            return base
        further = _base_of(further, vet)
    raise ZooError(
        f"{folder} adapts an adapter, and so on for over {MAX_DEPTH}. Set base_model_name_or_path "
        f"in its {ADAPTER_FILE} to a whole model."
    )


def _base_of(folder: Path, vet: download.Vet | None) -> Path:
    name, remedy = base_name(folder), f"Set base_model_name_or_path in {folder / ADAPTER_FILE}"
    if has_weights(folder):
        return folder
    if not name:
        raise ZooError(f"{folder} does not say which model it adapts. {remedy}.")
    try:
        if os.path.exists(os.path.expanduser(name)):
            return names.resolve(name)
        return _fetch(name, vet) if vet else _fetch_once(name, download.leaves_weights())
    except ZooError as error:
        raise ZooError(
            f"{folder} adapts {name}, which cannot be loaded: {error} {remedy}, if it has moved."
        ) from error


def _fetch(name: str, vet: download.Vet = lambda config: None) -> Path:
    """The hub still answers to the ids of its oldest models, which have no owner."""
    model, _, revision = name.partition("@")
    if re.fullmatch(r"\w[\w.-]*", model) and model.lower() not in ALIASES:
        return download.fetch(model, revision or None, vet, True)
    return names.resolve(name, vet)


@functools.cache
def _fetch_once(name: str, leaves_weights: bool) -> Path:
    """A command asks several times."""
    return _fetch(name)


def _read_settings(folder: Path) -> PeftConfig:
    try:
        return PeftConfig.read(read_object(folder / ADAPTER_FILE))
    except ValueError as error:
        raise ZooError(
            f"{folder / ADAPTER_FILE}: {error}. Merge the adapter with peft's merge_and_unload, "
            "and give the folder that save_pretrained then writes."
        ) from error


def _described(folder: Path) -> Settings | None:
    """peft keeps no labels. zoo writes them apart, and some people save a config.json."""
    for name in (ADAPTER_MODEL_FILE, "config.json"):
        if (folder / name).exists():
            return architectures.read_settings_file(folder / name)
    return None


def _adapted_config(
    base: Settings, peft: PeftConfig, stored: Mapping[str, Stored], described: Any
) -> Settings:
    described = described if type(described) is type(base) else None
    if isinstance(base, EncoderSettings):
        return _with_head(base, peft.task, stored, described)
    if isinstance(base, ImageSettings):
        if described:
            base = replace(base, **{key: getattr(described, key) for key in PICTURE})
        head = _find(stored, base.with_classes(("", "")), "fc.weight")
        if not head or (head.shape[:1] == (base.classes,) and not described):
            return base
        labels = described.labels if described and described.classes == head.shape[0] else ()
        return replace(base.with_classes(labels), classes=head.shape[0])
    if isinstance(base, LanguageSettings):
        return _with_vocabulary(base, peft, stored)
    return base


def _with_head(
    base: EncoderSettings, task: str, stored: Mapping[str, Stored], described: Any
) -> EncoderSettings:
    heads = [name for name, each in HEADS.items() if task.endswith(each.ending)]
    heads = heads or [name for name in TASKS if TASKS[name] == task] or [base.head]
    if task == "CAUSAL_LM":
        raise ValueError("task_type is 'CAUSAL_LM', and the base is no language model")
    if not HEADS[heads[0]].has_labels:
        return replace(base, head=heads[0], labels=())
    layer = _find(stored, base.with_head(heads[0], ("", "")), "classes.weight")
    count = layer.shape[0] if layer and layer.shape else len(base.labels) or 2
    for known in filter(None, (described, base)):
        if known.head in heads and len(known.labels) == count:
            return base.with_head(known.head, known.labels)
    return base.with_head("scores" if count == 1 else heads[0], unnamed_classes(count))


def _with_vocabulary(
    base: LanguageSettings, peft: PeftConfig, stored: Mapping[str, Stored]
) -> LanguageSettings:
    """peft trains a tied head apart from the embedding, and saves both if tokens were added."""
    if peft.task in TASKS.values() or peft.task.endswith(("Classification", "Answering")):
        raise ValueError(f"task_type is {peft.task!r}, and a language model only generates here")
    names = _names_of(base)
    head = any(key.startswith(f"{names.module('head')}.") for key in stored)
    embedding = _find(stored, base, "embedding.weight")
    is_untied = head or peft.is_whole(names.module("embedding"))
    vocabulary = embedding.shape[0] if embedding and embedding.shape else base.vocabulary
    return replace(base, tied=base.tied and not is_untied, vocabulary=vocabulary)


def _names_of(config: Settings) -> WeightNames:
    return family_of(config).weight_names(config)


def _find(stored: Mapping[str, Stored], config: Settings, ours: str) -> Stored | None:
    names = _names_of(config)
    return next((x for key, x in stored.items() if names.usual(key) == names.tensor(ours)), None)


def _take_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """Of each tensor of an outline, which is left empty."""
    shapes = {name: tuple(each.shape) for name, each in model.state_dict().items()}
    discard(model)
    return shapes


def _match(
    base: Path, config: Settings, source: Settings, peft: PeftConfig, stored: Mapping[str, Stored]
) -> tuple[Adapter, list[str]]:
    """The adapter by our names, and what is wrong with it."""
    names, model = _names_of(config), outline(config)
    experts, shapes = expert_adapters.find(model, names, peft, stored), _take_shapes(model)
    adaptable = [name for name, layer in model.named_modules() if is_adaptable(layer)]
    ours = {names.tensor(name): name for name in shapes if names.has(name)}
    layers, factors, whole, problems = experts.layers, experts.factors, {}, experts.problems
    for key, entry in ((key, x) for key, x in stored.items() if key not in experts.keys):
        factor = _FACTOR.fullmatch(key)
        name = ours.get(theirs := names.usual(f"{factor[1]}.weight" if factor else key), "")
        layer = name.removesuffix(".weight")
        if not name or (factor and layer not in adaptable):
            is_skipped = names.skipped and re.match(names.skipped, theirs)
            if not is_skipped and (factor or not theirs.endswith(names.ignored)):
                problems.append(f"{key} is not expected")
            continue
        wanted = shapes[name]
        if not factor:
            whole[name], wanted = (
                entry,
                wanted[::-1] if theirs.endswith(names.transposed) else wanted,
            )
        elif peft.is_target(factor[1]):
            rank = layers.setdefault(layer, peft.settings_of(factor[1])).rank
            window = [1] * len(wanted[2:])
            wanted = (rank, *wanted[1:]) if factor[2] == "A" else (wanted[0], rank, *window)
            factors[f"{layer}.lora_{factor[2].lower()}"] = entry.read
        else:
            problems.append(f"{factor[1]} has weights, but target_modules leaves it out")
            continue
        if entry.shape != wanted:
            problems.append(f"{key} has shape {list(entry.shape)}, not {list(wanted)}")
    listed = () if peft.targets == "all-linear" else adaptable
    due = [n for n in listed if names.has(f"{n}.weight") and peft.is_target(names.module(n))]
    problems += [
        f"{names.module(layer)}.lora_{side}.weight is missing"
        for layer in dict.fromkeys([*layers, *due])
        for side in "AB"
        if f"{layer}.lora_{side.lower()}" not in factors
    ]
    kept, new = _take_shapes(outline(source)), config.layers_unlike(source)
    problems += [
        f"{names.tensor(name)} is missing"
        for name, shape in shapes.items()
        if name not in whole and not (name == "head.weight" and getattr(config, "tied", False))
        if (kept.get(name) != shape or lora.lies_in(name, new))
    ]
    if not (layers or problems):
        problems.append("it adapts no layer")
    return Adapter(base, config, layers, factors, whole), problems
