"""Words a run's results for people: the same labels in the terminal and in the report."""

from collections.abc import Mapping, Sequence
from typing import Any

_MOST_LISTED = 20
_FORMS = {
    "accuracy": ("accuracy", "{:.2%}"),
    "single_view_accuracy": ("single-view accuracy", "{:.2%}"),
    "top5_accuracy": ("top-5 accuracy", "{:.2%}"),
    "exact_match": ("exact match", "{:.2%}"),
    "f1": ("F1", "{:.2%}"),
    "dice": ("Dice", "{:.4f}"),
    "val_loss": ("test loss", "{:.4f}"),
    "initial_val_loss": ("loss before training", "{:.4f}"),
    "perplexity": ("perplexity", "{:,.2f}"),
    "train_loss": ("last training loss", "{:.4f}"),
    "seconds": ("time", "{:,.2f} s"),
    "first_step_seconds": ("of which first step", "{:,.2f} s"),
    "total_seconds": ("with set-up and tests", "{:,.2f} s"),
    "items_per_second": ("speed", "{}"),
    "tokens_per_second": ("token speed", "{:,.0f} tokens/s"),
    "source": ("data", "{}"),
    "out": ("run folder", "{}"),
}


def describe(results: Mapping[str, Any]) -> dict[str, str]:
    """Each result's text by its label, the scores first."""
    known = [name for name in _FORMS if name in results]
    described = {}
    for name in [*known, *(name for name in results if name not in _FORMS)]:
        plain = "{:,}" if isinstance(results[name], int) else "{}"
        label, form = _FORMS.get(name, (name.replace("_", " "), plain))
        if name == "val_loss" and "perplexity" in results:
            label = "validation loss" if "steps" in results else "loss"
        if name == "items_per_second":
            described[label] = item_speed(results[name])
        elif name.startswith("dice_"):
            described[f"Dice of class {name.removeprefix('dice_')}"] = f"{results[name]:.4f}"
        elif name.startswith("memory_"):
            scope = " per device, " if "devices" in results else ", "
            described[label.replace(" ", scope)] = _mebibytes(results[name])
        elif isinstance(results[name], list | tuple):
            described[label] = _listed(results[name])
        elif name == "sent_bytes_per_step":
            described["exchanged per step"] = f"{_mebibytes(results[name])} sent by each device"
        else:
            described[label] = form.format(results[name])
    return described


def _listed(items: Sequence[Any]) -> str:
    more = f", and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(map(str, items[:_MOST_LISTED])) + more or "none"


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.{0 if size >= 10 * 2**20 else 2}f} MiB"


def item_speed(per_second: float) -> str:
    return f"{per_second:,.{0 if per_second >= 10 else 2}f} items/s"
