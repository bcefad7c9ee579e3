"""peft's adapter_config.json. A bad setting is a ValueError that names it."""

import re
import reprlib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from zoo.lora.layers import LoraSettings
from zoo.models.settings import as_table, refuse_variants

_MOST = 2**20  # of a rank or an alpha
_VARIANTS: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION"),
    "bias": ("none", "all", "lora_only"),  # Trained biases are among the weights.
    "use_rslora": (False, True),
    # The others, such as PiSSA and LoftQ, also change the base's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_HONOURED = (
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "auto_mapping", "target_parameters"),
)
# These change no result, or only together with a setting that is refused.
_IDLE = (
    *("inference_mode", "peft_version", "fan_in_fan_out", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size", "loftq_config"),
)

Names = str | tuple[str, ...]  # a pattern of whole names, or the endings of names


@dataclass(frozen=True)
class PeftConfig:
    base: str
    revision: str
    task: str  # or, if peft was told of none, the base's class
    usual: LoraSettings
    ranks: Mapping[str, Any]  # by patterns of names
    alphas: Mapping[str, Any]
    targets: Names
    parameters: Names  # targets that are no modules, as the experts are in transformers 5
    excluded: Names
    whole: tuple[str, ...]  # the modules that were trained and saved whole
    blocks: tuple[int, ...]  # If there are any, only these have adapters.

    @classmethod
    def read(cls, table: Mapping[str, Any]) -> Self:
        """Any other setting, such as use_dora, must be off."""
        if table.get("peft_type") is None:
            raise ValueError("peft_type is missing")
        refuse_variants(table, _VARIANTS)
        known = {*_VARIANTS, *_HONOURED, *_IDLE}
        refuse_variants(
            {key: table[key] or None for key in table}, dict.fromkeys(table.keys() - known, ())
        )
        dropout = table.get("lora_dropout") or 0.0
        if type(dropout) not in (int, float) or not 0 <= dropout < 1:
            raise ValueError(f"lora_dropout must be from 0 to below 1, not {reprlib.repr(dropout)}")
        sizes = _rank(table.get("r", 8), "r"), _alpha(table.get("lora_alpha", 8), "lora_alpha")
        whole = _names(table, "modules_to_save")
        return cls(
            _text(table, "base_model_name_or_path"),
            _text(table, "revision"),
            table.get("task_type") or _text(as_table(table, "auto_mapping"), "base_model_class"),
            LoraSettings(*sizes, dropout, bool(table.get("use_rslora"))),
            _by_pattern(table, "rank_pattern", _rank),
            _by_pattern(table, "alpha_pattern", _alpha),
            _names(table, "target_modules"),
            _names(table, "target_parameters"),
            _names(table, "exclude_modules"),
            (whole,) if isinstance(whole, str) else whole,
            _blocks(table.get("layers_to_transform")),
        )

    def is_whole(self, module: str) -> bool:
        return any(f".{each}." in f".{module}." for each in self.whole)

    def is_target(self, module: str) -> bool:
        if _selects(self.excluded, module) or self.is_whole(module):
            return False
        if self.targets == "all-linear":
            return True
        if isinstance(self.targets, str) or module in self.targets or not self.blocks:
            return _selects(self.targets, module)
        number = re.search(r"\.(\d+)\.", module)
        return _selects(self.targets, module) and bool(number and int(number[1]) in self.blocks)

    def is_target_parameter(self, name: str) -> bool:
        return _selects(self.parameters, name)

    def settings_of(self, module: str) -> LoraSettings:
        def first(patterns: Mapping[str, Any], usual: Any) -> Any:
            found = (v for key, v in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
            return next(found, usual)

        usual = self.usual
        sizes = first(self.ranks, usual.rank), first(self.alphas, usual.alpha)
        return LoraSettings(*sizes, usual.dropout, usual.rank_stabilized)


def write_peft_config(
    modules: Mapping[str, LoraSettings],
    parameters: Mapping[str, LoraSettings],
    others: Collection[str],
    abbreviate: bool,
) -> dict[str, Any]:
    """The keys that tell of the adapted `modules` and `parameters`, and that leave the `others`
    alone. To `abbreviate` is to give the names' last parts, if those select the same ones."""
    adapted = {**modules, **parameters}
    usual = Counter(adapted.values()).most_common(1)[0][0]
    if len({(each.dropout, each.rank_stabilized) for each in adapted.values()}) > 1:
        raise ValueError("peft has one lora_dropout and one use_rslora for all the adapters")
    endings = tuple(dict.fromkeys(name.rpartition(".")[2] for name in modules))
    is_exact = abbreviate and not any(_selects(endings, name) for name in others)
    targets = endings if is_exact else tuple(modules)
    excluded = [name for name in others if _selects(targets, name)]
    return {
        "peft_type": "LORA",
        "r": usual.rank,
        "lora_alpha": int(usual.alpha) if usual.alpha == int(usual.alpha) else usual.alpha,
        "lora_dropout": 0.0 if parameters else usual.dropout,  # peft has none for those
        "use_rslora": usual.rank_stabilized,
        "rank_pattern": {f"^{n}": s.rank for n, s in adapted.items() if s.rank != usual.rank},
        "alpha_pattern": {f"^{n}": s.alpha for n, s in adapted.items() if s.alpha != usual.alpha},
        "target_modules": targets,
        **({"target_parameters": sorted(parameters)} if parameters else {}),
        **({"exclude_modules": excluded} if excluded else {}),
        "bias": "none",
        "inference_mode": True,
    }


def _selects(names: Names, module: str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _text(table: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := table.get(key) or "", str):
        raise ValueError(f"{key} must be a name, not {reprlib.repr(value)}")
    return value


def _rank(value: Any, key: str) -> int:
    if type(value) is not int or not 1 <= value <= _MOST:
        raise ValueError(f"{key} must be a whole number above 0, not {reprlib.repr(value)}")
    return value


def _alpha(value: Any, key: str) -> float:
    if type(value) not in (int, float) or not abs(value) <= _MOST:
        raise ValueError(f"{key} must be a number, not {reprlib.repr(value)}")
    return float(value)


def _pattern(value: str, key: str) -> str:
    try:
        re.compile(value)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{key} has {reprlib.repr(value)}, which is not a pattern") from error
    return value


def _by_pattern(table: Mapping[str, Any], key: str, check: Any) -> dict[str, Any]:
    given = as_table(table, key).items()
    return {_pattern(f"(?:{pattern})", key): check(value, key) for pattern, value in given}


def _names(table: Mapping[str, Any], key: str) -> Names:
    if isinstance(value := table.get(key) or [], str):
        return _pattern(value, key)
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise ValueError(f"{key} must be a list of names, not {reprlib.repr(value)}")
    return tuple(value)


def _blocks(given: Any) -> tuple[int, ...]:
    numbers = given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(each) is int for each in numbers):
        raise ValueError(f"layers_to_transform must be numbers, not {reprlib.repr(given)}")
    return tuple(numbers)
