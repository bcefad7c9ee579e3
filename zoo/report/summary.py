"""Words a run's results for people: the same labels in the terminal and in the report."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

_MOST_LISTED = 20
_OF_A_CLASS = {"precision": "precision {:.1%}", "recall": "recall {:.1%}", "support": "of {:,}"}


def number(value: float, decimals: int = 4) -> str:
    """Short at any size, as the perplexity of a run that has blown up may have 300 digits."""
    if isinstance(value, int) and abs(value) < 10**15:
        return f"{value:,}"
    is_plain = value == 0 or 10**-decimals <= abs(value) < 1e7
    return f"{value:,.{decimals}f}" if is_plain else f"{value:.3g}"


def item_speed(per_second: float) -> str:
    return f"{per_second:,.{0 if per_second >= 10 else 2}f} items/s"


def _mebibytes(size: float) -> str:
    return f"{size / 2**20:,.{0 if size >= 10 * 2**20 else 2}f} MiB"


_percent, _seconds = "{:.2%}".format, "{:,.2f} s".format
_FORMS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "accuracy": ("accuracy", _percent),
    "single_view_accuracy": ("single-view accuracy", _percent),
    "top5_accuracy": ("top-5 accuracy", _percent),
    "exact_match": ("exact match", _percent),
    "f1": ("F1", _percent),
    "micro_f1": ("micro-averaged F1", _percent),
    "precision": ("precision", _percent),
    "recall": ("recall", _percent),
    "reward_accuracy": ("chosen reply preferred", _percent),
    **{f"recall_at_{most}": (f"recall at {most}", _percent) for most in (1, 10)},
    "mrr_at_10": ("reciprocal rank at 10", number),
    "searched": ("texts searched", "{:,}".format),
    "dice": ("Dice", number),
    "mse": ("mean squared error", number),
    "mae": ("mean absolute error", number),
    "pearson": ("Pearson's correlation", number),
    "spearman": ("Spearman's correlation", number),
    "val_loss": ("validation loss", number),
    "perplexity": ("perplexity", partial(number, decimals=2)),
    "train_loss": ("last training loss", number),
}
_FORMS_OF_COSTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "seconds": ("time", _seconds),
    "first_step_seconds": ("of which first step", _seconds),
    "total_seconds": ("with set-up and tests", _seconds),
    "items_per_second": ("speed", item_speed),
    "tokens_per_second": ("token speed", "{:,.0f} tokens/s".format),
    "peak_flops_share": ("share of peak FLOP/s", "{:.1%}".format),
    "memory_bytes": ("peak memory", _mebibytes),
    "source": ("data", str),
    "out": ("run folder", str),
}


def describe(results: Mapping[str, Any]) -> dict[str, str]:
    """Each result's text by its label: the scores, then the costs, then the rest."""
    scores = [name for name in results if name.startswith(("val_", "initial_", "best_", "dice_"))]
    described = {}
    for name in dict.fromkeys((*_FORMS, *scores, *_FORMS_OF_COSTS, *results)):
        if name in results and name != "per_class":
            label, form = _label_and_form(name, results)
            is_number = isinstance(value := results[name], int | float) and type(value) is not bool
            described[label] = form(value) if is_number else _in_words(value)
    return described | _of_classes(results.get("per_class"))


def with_f1_alone(results: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of each class's scores, for results that stand side by side."""
    per_class = results.get("per_class")
    every = per_class.items() if isinstance(per_class, dict) else ()
    short = {name: {"f1": scores.get("f1")} for name, scores in every if isinstance(scores, dict)}
    return {**results, "per_class": short}


def _label_and_form(name: str, results: Mapping[str, Any]) -> tuple[str, Callable[[Any], str]]:
    kind, _, rest = name.partition("_")
    if name == "val_loss" and "steps" not in results:
        return "loss", number
    if known := _FORMS.get(name) or _FORMS_OF_COSTS.get(name):
        return known
    if name == "initial_val_loss":
        return "loss before training", number
    if name == "sent_bytes_per_step":
        return "exchanged per step", lambda size: f"{_mebibytes(size)} sent by each device"
    if kind in ("initial", "best", "val") and rest:
        label, form = _label_and_form(rest, {"steps": 0})
        words = {"initial": "{} before training", "best": "best {}", "val": "validation {}"}
        return words[kind].format(label), form
    if kind == "dice":
        return f"Dice of class {rest}", number
    if kind == "memory":
        return f"memory{' per device' * ('devices' in results)}, {rest}", _mebibytes
    return name.replace("_", " "), number


def _in_words(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return _listed([f"{name}: {_in_words(each)}" for name, each in value.items()])
    if isinstance(value, list | tuple):
        return _listed(value)
    return number(value) if isinstance(value, float) else str(value)


def _listed(items: Sequence[Any]) -> str:
    more = f", and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(map(_in_words, items[:_MOST_LISTED])) + more or "none"


def _of_classes(per_class: Any) -> dict[str, str]:
    """Of many classes, those with the lowest F1."""
    every = per_class.items() if isinstance(per_class, dict) else ()
    scored = {name: s for name, s in every if isinstance(s, dict) and type(s.get("f1")) is float}
    shown = set(sorted(scored, key=lambda name: scored[name]["f1"])[:_MOST_LISTED])
    described = {}
    for name, scores in scored.items():
        if name in shown:
            others = [
                form.format(scores[key])
                for key, form in _OF_A_CLASS.items()
                if isinstance(scores.get(key), int | float)
            ]
            beside = f" ({', '.join(others)})" if others else ""
            described[f"F1 of {name}"] = _percent(scores["f1"]) + beside
    if len(scored) > len(shown):
        described["other classes"] = f"{len(scored) - len(shown):,} with a higher F1; see --json"
    return described
