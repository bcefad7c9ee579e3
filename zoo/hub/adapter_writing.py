"""Writes a model's adapters as a folder that peft loads."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import engine
from engine import Tensor
from zoo import lora
from zoo.base.errors import ZooError
from zoo.files.atomic import new_folder, write_atomically
from zoo.files.json_file import write_object
from zoo.gguf.file import is_gguf
from zoo.hub import expert_adapters
from zoo.hub.adapters import PREFIX, TASKS
from zoo.hub.architectures import (
    ADAPTER_FILE,
    ADAPTER_MODEL_FILE,
    ADAPTER_WEIGHTS,
    PACKING_FILE,
    PACKING_FORMAT,
)
from zoo.hub.cards import Lineage, card_files, pools
from zoo.hub.inputs import write_inputs
from zoo.hub.writing import check_destination, describe
from zoo.lora.layers import LoraExperts, LoraLayer, LoraSettings, is_adaptable
from zoo.lora.peft_config import write_peft_config
from zoo.models import family_of
from zoo.models.base import Model, Settings
from zoo.models.decoders.interface import LanguageModel, LanguageSettings
from zoo.models.embedder import is_embedding_file
from zoo.models.encoders.interface import HEADS, EncoderSettings
from zoo.models.images.interface import TIMM, ImageSettings
from zoo.models.origin import origin_of
from zoo.models.weight_names import WeightNames
from zoo.tokenizer import Tokenizer

_LEGAL = ("LICENSE", "LICENCE", "NOTICE", "USE_POLICY")  # how those files' names begin


def write_adapter(
    model: Model,
    tokenizer: Tokenizer | None,
    path: Path,
    lineage: Lineage,
    base: Settings | None = None,
    dtype: engine.dtype = engine.float32,
) -> None:
    """`base` has the settings of the model that `lineage` names, whose library names the layers."""
    if is_gguf(path):
        raise ZooError("an adapter is written as a folder, not as GGUF. Pass --out with a folder.")
    check_destination(path)
    if not lora.adapted_layers(model):
        raise ZooError("the model has no adapters. Train one with --lora, or leave out --adapter.")
    config, origin = model.config, origin_of(model)
    named = replace(config, library=base.library) if isinstance(base, ImageSettings) else config
    names = family_of(config).weight_names(named)
    if origin.adapts_part:
        names = replace(names, modules=names.whole_modules)
    tensors, whole = _tensors(model, names)
    factors, parameters = expert_adapters.store(model, names)
    tensors = {PREFIX + name: each.detach().clone() for name, each in (tensors | factors).items()}
    try:
        settings = _settings(model, names, whole, parameters) | _task(named)
    except ValueError as error:
        raise ZooError(f"{error}. Save the model merged instead.") from error
    if origin.adapts_part:
        settings["exclude_modules"] = ".*(vision|visual|audio|multi_modal).*"
    settings |= {"base_model_name_or_path": lineage.base, "revision": lineage.revision or None}
    kept = {
        name: content
        for name, content in origin.files.items()
        if name.upper().startswith(_LEGAL) or (is_embedding_file(name) and pools(config, origin))
    }
    cards = card_files(named, tokenizer, origin, lineage, is_adapter=True)
    with new_folder(path) as scratch:
        for name, content in (kept | cards).items():
            write_atomically(scratch / name, content)
        describe(config, tokenizer, origin, scratch, write_inputs(origin.inputs))
        # With a config.json, transformers would look for a whole model here.
        (scratch / "config.json").rename(scratch / ADAPTER_MODEL_FILE)
        write_object(scratch / ADAPTER_FILE, settings)
        if lineage.packing:
            packing = {"format": PACKING_FORMAT, "quantize": lineage.packing}
            write_object(scratch / PACKING_FILE, packing)
        cast = {n: x.to(dtype) if x.dtype.is_floating_point else x for n, x in tensors.items()}
        engine.save(cast, scratch / ADAPTER_WEIGHTS, metadata={"format": "pt"})


def _adapted_modules(model: Model) -> dict[str, LoraLayer]:
    """To peft, experts are parameters."""
    return {n: x for n, x in lora.adapted_layers(model).items() if not isinstance(x, LoraExperts)}


def _tensors(model: Model, names: WeightNames) -> tuple[dict[str, Tensor], list[str]]:
    """By peft's names, and the modules that are saved whole."""
    adapted, weights = _adapted_modules(model), model.state_dict(keep_vars=True)
    tensors: dict[str, Tensor] = {}
    for name, layer in adapted.items():
        tensors[f"{names.module(name)}.lora_A.weight"] = layer.lora_a
        tensors[f"{names.module(name)}.lora_B.weight"] = layer.lora_b
    own = {name: each for name, each in weights.items() if not lora.is_adapter(name)}
    heads, whole = lora.whole_layers(model), []
    for name, tensor in own.items():
        path, _, part = name.rpartition(".")
        if not (tensor.requires_grad or lora.lies_in(name, heads)):
            continue
        if part == "weight" and path not in adapted:
            whole.append(path)
        module = names.module(path) + (".base_layer" if path in adapted else "")
        is_turned = names.tensor(name).endswith(names.transposed)
        tensors[f"{module}.{part}"] = tensor.t() if is_turned else tensor
    return tensors, [names.module(path) for path in whole]


def _settings(
    model: Model, names: WeightNames, whole: list[str], parameters: dict[str, LoraSettings]
) -> dict[str, Any]:
    adapted = _adapted_modules(model)
    others = [
        names.module(name)
        for name, layer in model.named_modules()
        if is_adaptable(layer) and names.has(f"{name}.weight")
    ]
    modules = {names.module(name): layer.settings for name, layer in adapted.items()}
    # peft wraps a classifier itself, and then cannot wrap its parts.
    wrapped = ("classifier" if name.startswith("classifier.") else name for name in whole)
    # Given a dense layer's short name, peft would also adapt the experts.
    abbreviates = isinstance(model, LanguageModel) and not names.groups
    return write_peft_config(modules, parameters, others, abbreviates) | {
        "fan_in_fan_out": any(f"{name}.weight".endswith(names.transposed) for name in modules),
        "modules_to_save": list(dict.fromkeys(wrapped)) or None,
    }


def _task(config: Settings) -> dict[str, Any]:
    """Where peft has no task, it is told the base's class."""
    if isinstance(config, LanguageSettings):
        return {"task_type": "CAUSAL_LM"}
    if isinstance(config, EncoderSettings):
        if config.head in TASKS:
            return {"task_type": TASKS[config.head]}
        kind = config.CLASS_NAME + HEADS[config.head].ending
    elif isinstance(config, ImageSettings) and config.library != TIMM:
        kind = config.CLASS_NAME + ("ForImageClassification" if config.classes else "Model")
    else:
        return {"task_type": None}
    mapping = {"base_model_class": kind, "parent_library": "transformers"}
    return {"task_type": None, "auto_mapping": mapping}
