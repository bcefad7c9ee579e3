"""Checks a model's settings, and reads them from the config.json of a hub folder.

A bad setting is a ValueError that names it; the caller knows which file it came from.
"""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any, get_args, get_origin

MAX_LAYERS = 1024
MAX_SIZE = 2**24  # of any other whole number
# Settings that come from the data or from a published model, never from a recipe's [model].
NOT_IN_RECIPES = (
    *("rope_scaling", "local_rope_scaling", "mxfp4"),
    "head",
    "labels",
    "pooler",
    "next_sentence",
    "image_size",
    "crop_mode",
    *("library", "swiglu", "registers", "class_position", "image_pooling", "mask_token"),
    *("layer_scale", "pointwise_convolutions", "first_position"),
)
# Those that a run may change in the model that it starts from.
DROPOUTS = (
    *("dropout", "attention_dropout", "embedding_dropout", "classifier_dropout"),
    *("answer_dropout", "drop_path"),
)
TUNABLE = (*DROPOUTS, "router_loss", "classes", "patch")

TIED = "tie_word_embeddings"
WEIGHTS_KEY = "transformers_weights"  # names the file that transformers loads
RUN_MARK = "this-is-a-run-folder--use-zoo-export.safetensors"
# What transformers acts on in any model's config.json, with the values at which nothing changes.
# The keys that neither these nor a model's own tables have change no result, and are only kept.
COMMON_VARIANTS: dict[str, tuple[Any, ...]] = {
    "is_encoder_decoder": (False,),
    "pruned_heads": ({},),
    "per_layer_config": ({}, []),
    "auto_map": ({},),  # The model's own code, which may compute anything.
    WEIGHTS_KEY: ("model.safetensors", "model.safetensors.index.json", RUN_MARK),
}
# These describe a classifier's head, and end with it.
_OF_THE_HEAD = (
    *("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "finetuning_task"),
    *("label_names", "label_descriptions", "labels", TIED),
)
_OF_TIMMS_CLASS = ("architecture", "model_args")  # One means nothing without the other.

Shapes = Mapping[str, tuple[int, ...]]  # of a file's tensors, by their names there


def check_settings(
    config: Any,
    hub_names: Mapping[str, str],
    signed: Collection[str] = (),
    optional: Collection[str] = (),
) -> None:
    """Each bool, int and float of the dataclass is one, within the limits. Lists become tuples.

    A float is above 0, unless it is in a tuple or its field is among the `signed`. The
    `optional` numbers may be 0.
    """
    for field in fields(config):
        value, kinds = getattr(config, field.name), get_args(field.type) or (field.type,)
        if value is None and type(None) in kinds:
            continue
        least = 0 if field.name in optional else 1
        if get_origin(field.type) is tuple:
            wanted = _unmet_by_list(field.name, value, kinds, least)
            if not wanted:
                object.__setattr__(config, field.name, tuple(value))
        else:
            wanted = _unmet(field.name, value, kinds, field.name in signed, least)
        if wanted:
            other = hub_names.get(field.name, field.name)
            name = field.name if other == field.name else f"{field.name} ({other})"
            raise ValueError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def _unmet(name: str, value: Any, kinds: tuple[Any, ...], signed: bool, least: int) -> str:
    """What the value should be, if it is not."""
    most = MAX_LAYERS if name in ("layers", "depths") else MAX_SIZE
    is_number = type(value) in (int, float) and abs(value) < 1e30
    if bool in kinds:
        fits, wanted = type(value) is bool, "true or false"
    elif int in kinds:
        fits = type(value) is int and least <= value <= most
        wanted = f"a whole number from {least} to {most:,}"
    elif name in DROPOUTS:
        fits, wanted = is_number and 0 <= value < 1, "at least 0 and below 1"
    elif float in kinds and not least:
        fits, wanted = is_number and value >= 0, "at least 0"
    elif float in kinds:
        fits, wanted = is_number and (signed or value > 0), "a number" if signed else "above 0"
    else:
        return ""
    return "" if fits else wanted


def _unmet_by_list(name: str, values: Any, kinds: tuple[Any, ...], least: int) -> str:
    any_length = kinds[-1] is Ellipsis
    if not isinstance(values, list | tuple) or not (any_length or len(values) == len(kinds)):
        return "a list" if any_length else f"a list of {len(kinds)}"
    faults = (_unmet(name, value, kinds[:1], True, least) for value in values)
    return next((f"a list, each of them {wanted}" for wanted in faults if wanted), "")


def as_table(table: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """The object under the key, or an empty one."""
    if not isinstance(part := table.get(key) or {}, dict):
        raise ValueError(f"{key} must be an object, not {reprlib.repr(part)}")
    return part


def read_labels(given: Any, key: str) -> tuple[str, ...]:
    """The classes' names, from a list or from an object with their numbers as keys."""
    names = [given.get(str(n)) for n in range(len(given))] if isinstance(given, dict) else given
    if names is None:
        return ()
    if not isinstance(names, list) or not all(isinstance(name, str | int) for name in names):
        raise ValueError(f"{key} must name each class from 0 on, not be {reprlib.repr(given)}")
    return tuple(map(str, names))


def read_settings(table: Mapping[str, Any], hub_names: Mapping[str, str]) -> dict[str, Any]:
    """The values that the table has, under our names. A null counts as absent."""
    return {ours: table[key] for ours, key in hub_names.items() if table.get(key) is not None}


def write_settings(config: Any, hub_names: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(config, ours) for ours, key in hub_names.items()}


def updated_settings(table: Mapping[str, Any], before: Any, config: Any) -> dict[str, Any]:
    """The config.json for `config`, from the `table` that was read as `before`. What has not
    changed since stays as the table spells it, and so do the keys that mean nothing here."""
    new = config.to_hub()
    if type(before) is not type(config):
        return dict(new)
    heads = [
        [getattr(each, name, None) for name in ("head", "labels", "classes")]
        for each in (before, config)
    ]
    stale = {WEIGHTS_KEY, "quantization_config", *(_OF_THE_HEAD if heads[0] != heads[1] else ())}
    old = before.to_hub()
    if any(old.get(key) != new.get(key) for key in _OF_TIMMS_CLASS) or heads[0] != heads[1]:
        stale.update(_OF_TIMMS_CLASS)
    if "model_type" in table and "architecture" not in table and "architecture" in new:
        stale |= set(config.TRANSFORMERS_KEYS)  # It is written in timm's format.
    return _merged(table, old, new, stale)


def _merged(
    table: Mapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any], stale: Collection[str]
) -> dict[str, Any]:
    kept = {k: v for k, v in table.items() if k not in stale and (k in new or k not in old)}
    for key, value in new.items():
        if key not in kept:
            kept[key] = value
        elif key == "pretrained_cfg" and isinstance(kept[key], dict):
            resized = value["input_size"] != old[key]["input_size"]
            tested = ("test_input_size", "test_crop_pct", "pool_size") if resized else ()
            kept[key] = _merged(kept[key], old[key], value, (*stale, *tested))
        elif value != old.get(key):
            kept[key] = value
    return kept


def refuse_variants(table: Mapping[str, Any], supported: Mapping[str, tuple[Any, ...]]) -> None:
    """Settings that would change the model's results in a way that it does not implement."""
    for key, values in supported.items():
        if table.get(key) is not None and table[key] not in values:
            wanted = " or ".join(repr(each) for each in values if each not in ({}, [], RUN_MARK))
            verdict = f"and only {wanted} is supported" if wanted else "which is not supported"
            raise ValueError(f"{key} is {reprlib.repr(table[key])}, {verdict}")
