"""Reads which model a folder or a file holds, and builds one of that architecture."""

import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import engine
from zoo.base.errors import ZooError
from zoo.files.json_file import read_object
from zoo.gguf import architectures
from zoo.gguf.file import GGUFFile, is_gguf
from zoo.hub.weights import SINGLE_FILE, TORCH_FILE, has_weights, stored_shapes
from zoo.models import FAMILIES, family_of
from zoo.models.base import Model, Settings
from zoo.models.decoders.interface import LanguageSettings
from zoo.models.family import Family
from zoo.models.settings import TIED
from zoo.quantize import published

ADAPTER_FILE, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_WEIGHT_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin")  # the first that is there is read
ADAPTER_MODEL_FILE = "model_config.json"  # beside an adapter, the config.json of what it makes
# Beside an adapter, how its base was quantized. In adapter_config.json, peft would warn of it.
PACKING_FILE, PACKING_FORMAT = "base_quantization.json", 1
PREPROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# What a model with several parts says for all of them.
_OF_THE_WHOLE = (TIED, "bos_token_id", "eos_token_id", "quantization_config", "auto_map")
_OTHER_HEAD = re.compile("For(SequenceClassification|TokenClassification|QuestionAnswering)")
LOCAL_REMEDY = "give the path of a folder with config.json, the weights and tokenizer.json"


def read_config(folder: Path) -> Settings:
    """Of the weights that are there, without any adapter."""
    if is_gguf(folder):
        return architectures.read_config(GGUFFile(folder))
    path = folder / "config.json"
    if not os.path.exists(path):
        return _config_from_weights(folder)
    config = read_settings_file(path)
    if not has_weights(folder) or (folder / "config.toml").exists():
        return config
    if isinstance(config, LanguageSettings) and lacks_head(folder):
        config = replace(config, tied=True)
    return config.with_shapes(stored_shapes(folder))


def lacks_head(folder: Path) -> bool:
    """Whether it is a language model that sentence-transformers saved, for its vectors alone."""
    return (folder / "modules.json").exists() and not _stores_head(folder)


def _stores_head(folder: Path) -> bool:
    names = stored_shapes(folder) if has_weights(folder) else ()
    return any("lm_head." in name for name in names)


def read_settings_file(path: Path) -> Settings:
    family = _find_family(table := read_object(path), path)
    table = text_model(table, family, path)
    packing = table.get("quantization_config")
    method = packing.get("quant_method") if isinstance(packing, dict) else None
    if packing and not family.config.reads_quantized(method):
        published.refuse_unknown(packing, path)
    table["preprocessor"] = _read_preprocessor(path.parent)
    if family.kind == "decoder" and _OTHER_HEAD.search(str(classes := table.get("architectures"))):
        raise ZooError(
            f"{path}: architectures is {reprlib.repr(classes)}, and a language model has no head "
            "here but that for the next token. For classes, scores or answers, choose an encoder."
        )
    try:
        return family.config.from_hub(table)
    except ValueError as error:
        raise ZooError(f"{path}: {error}. Mend the file, or choose another model.") from error


def text_model(table: dict[str, Any], family: Family, path: Path) -> dict[str, Any]:
    """Of a model that also sees or hears, the config.json that its text model alone would have."""
    if family.kind != "decoder" or table.get("model_type") == (own := family.model_types[0]):
        return table
    if not isinstance(inner := table.get("text_config"), dict):
        raise ZooError(f"{path} has no text_config. Mend the file, or choose another model.")
    if inner.get("model_type", own) != own:
        _find_family(inner, path)  # If it is unknown, that is the better message.
        raise ZooError(f"{path} has a text model that is not a {own}. Choose another model.")
    outer = {key: table[key] for key in _OF_THE_WHOLE if table.get(key) is not None}
    if inner.get(TIED) is False and outer.get(TIED) and _stores_head(path.parent):
        del outer[TIED]  # transformers writes its default there, and then keeps the head apart.
    kept = {key: value for key, value in inner.items() if key != "architectures"}
    return kept | outer | {"model_type": own}


def _find_family(table: dict[str, Any], path: Path) -> Family:
    if "architecture" in table:  # as timm writes it
        key, families = "architecture", [each for each in FAMILIES.values() if each.timm]
        found = [each for each in families if re.fullmatch(each.timm, str(table[key]))]
        known = [each.name for each in families]
    else:
        key = "model_type"
        found = [each for each in FAMILIES.values() if table.get(key) in each.model_types]
        known = [name for each in FAMILIES.values() for name in each.model_types]
    if not found:
        raise ZooError(
            f"{path} has the {key} {reprlib.repr(table.get(key))}. "
            f"Choose a model of one of these types: {', '.join(known)}."
        )
    return found[0]


def _read_preprocessor(folder: Path) -> Any:
    """The newer file has it as a part."""
    newer, older = (read_object(folder / name, optional=True) for name in PREPROCESSOR_FILES)
    return newer.get("image_processor", older)


def _config_from_weights(folder: Path) -> Settings:
    """torchvision's ResNets come as a file alone."""
    if folder.is_file() or has_weights(folder):
        shapes = stored_shapes(folder)
        for family in FAMILIES.values():
            with suppress(ValueError):
                return family.config.from_shapes(shapes)
    if folder.is_file():
        raise ZooError(
            f"{folder} is a file, and not a ResNet's weights. Instead, {LOCAL_REMEDY}. There, "
            f"name the weights {SINGLE_FILE if folder.suffix == '.safetensors' else TORCH_FILE}."
        )
    if files := sorted(folder.glob("*.gguf")):
        raise ZooError(f"{folder} holds GGUF files. Name one of them, such as {files[0]}.")
    if (folder / "config.toml").exists():
        raise ZooError(
            f"{folder} is a run with no config.json: its model is of no published family, or it "
            "has not begun. Use it with `zoo predict`, `zoo eval` or zoo.load."
        )
    raise ZooError(
        f"{folder} is not a run folder or a model's folder: it has no config.toml and no "
        "config.json. Give the folder that `zoo train` or save_pretrained wrote."
    )


def model_name(config: Settings) -> str:
    return family_of(config).name


def build_model(config: Settings) -> Model:
    """With random weights, which cost nothing until a value is read."""
    return family_of(config).model(config)


def outline(config: Settings) -> Any:
    """A model whose random weights will not be used, and so take none of the caller's numbers."""
    with keeping_random_state():
        return build_model(config)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    state = engine.get_rng_state()
    yield
    engine.set_rng_state(state)
