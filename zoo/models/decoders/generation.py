"""Reads the sampling defaults of a checkpoint, from the keys of generation_config.json.

Each key that transformers acts on is honoured, changes no token, or is refused. Only generating
refuses: a model with a setting that it cannot follow still trains and exports, and keeps it.
"""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from zoo.base.errors import ZooError
from zoo.models.origin import origin_of

BANNED = -1e9  # the bias of a token that is never to be chosen

_SHARE = (lambda value: 0 <= value <= 1, "a number from 0 to 1")
_PENALTY = (lambda value: abs(value) <= 2, "a number from -2 to 2")
_NUMBERS: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: 0 <= value <= 1e6, "a number from 0 to 1,000,000"),
    "top_k": (lambda value: -1 <= value < 2**31 and value % 1 == 0, "a whole number"),
    "top_p": _SHARE,
    "min_p": _SHARE,
    "repetition_penalty": (lambda value: 0 < value <= 1e6, "a number above 0"),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "max_new_tokens": (lambda value: 1 <= value < 2**31 and value % 1 == 0, "a whole number"),
    "min_new_tokens": (lambda value: 0 <= value < 2**31 and value % 1 == 0, "a whole number"),
}
HONOURED = (
    *_NUMBERS,
    *("do_sample", "stop_strings", "suppress_tokens", "bad_words_ids", "sequence_bias"),
    "eos_token_id",  # The tokenizer reads it.
)
# With the values at which they do nothing, beside null.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), (0,)),
    **dict.fromkeys(("begin_suppress_tokens", "force_words_ids", "constraints"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "top_h", "dola_layers"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time"), ()),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    **dict.fromkeys(("mirostat", "xtc_probability"), (0,)),  # llama.cpp's
}
# Older versions of transformers wrote these into every config.json, as nobody's choice.
_OLD_DEFAULTS = {"do_sample": False, "top_k": 50, "temperature": 1, "top_p": 1}


def generation_defaults(model: Any) -> dict[str, Any]:
    """What the model's checkpoint sets, and no more, by the names of `Sampling`'s fields and as
    `max_tokens`, `min_tokens` and `stop`."""
    origin = origin_of(model)
    try:
        return _read(origin.generation, model.config.vocabulary)
    except ValueError as error:
        raise ZooError(
            f"the generation settings of {origin.path} cannot be used: {error}. Mend that key of "
            "generation_config.json, or pass --no-model-defaults."
        ) from error


def generation_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """From the config.json of a model that is older than generation_config.json."""
    idle = UNSUPPORTED | {key: (value,) for key, value in _OLD_DEFAULTS.items()}
    given = {key: settings.get(key) for key in (*HONOURED, *UNSUPPORTED)}
    return {key: value for key, value in given.items() if value not in (None, *idle.get(key, ()))}


def _read(table: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    given = {key: value for key, value in table.items() if value is not None}
    for key, idle in UNSUPPORTED.items():
        if key in given and given[key] not in idle:
            raise ValueError(f"{key} is {reprlib.repr(given[key])}, which is not supported")
    defaults = {key: given[key] for key in _NUMBERS if key in given}
    for key, value in defaults.items():
        fits, wanted = _NUMBERS[key]
        if type(value) not in (int, float) or not fits(value):
            raise _misfit(key, wanted, value)
    if (top_k := int(defaults.pop("top_k", 0))) > 0:
        defaults["top_k"] = top_k
    if defaults.get("top_p") == 0:  # The likeliest token always stays.
        defaults |= {"top_p": 1.0, "top_k": 1}
    for bound in ("max", "min"):
        if count := int(defaults.pop(f"{bound}_new_tokens", 0)):
            defaults[f"{bound}_tokens"] = count
    if "do_sample" in given:
        if type(given["do_sample"]) is not bool:
            raise _misfit("do_sample", "true or false", given["do_sample"])
        defaults["temperature"] = defaults.get("temperature", 1.0) if given["do_sample"] else 0.0
    others = {"stop": _stops(given), "logit_bias": _biases(given, vocabulary)}
    return defaults | {name: value for name, value in others.items() if value}


def _stops(given: Mapping[str, Any]) -> tuple[str, ...]:
    stops = given.get("stop_strings", [])
    stops = [stops] if isinstance(stops, str) else stops
    if not isinstance(stops, list) or not all(each and isinstance(each, str) for each in stops):
        raise _misfit("stop_strings", "a list of texts", stops)
    return tuple(stops)


def _biases(given: Mapping[str, Any], vocabulary: int) -> dict[int, float]:
    ends = given.get("eos_token_id")
    biases: dict[int, float] = {}
    for key in ("sequence_bias", "bad_words_ids", "suppress_tokens"):
        entries = given.get(key, [])
        for entry in entries if isinstance(entries, list) else [None]:
            match key, entry:
                case "sequence_bias", [[int(token)], int(bias) | float(bias)] if abs(bias) < 1e30:
                    biases[token] = float(bias)
                case "bad_words_ids", [int(token)]:
                    if token not in (ends if isinstance(ends, list) else [ends]):
                        biases[token] = BANNED
                case "suppress_tokens", int(token):
                    biases[token] = BANNED
                case _:
                    raise _misfit(key, "a list whose entries have one token each", entries)
    return {token: bias for token, bias in biases.items() if 0 <= token < vocabulary}


def _misfit(key: str, wanted: str, value: Any) -> ValueError:
    return ValueError(f"{key} must be {wanted}, not {reprlib.repr(value)}")
