"""Makes curves of whatever a run has logged, and says what each shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from zoo.report.account import Account, Record
from zoo.report.chart import Points
from zoo.report.summary import number

TRAINING, VALIDATION = "training", "validation"
BLOWN_UP = 2.5  # A loss has blown up at so many times its lowest, if that is also 1 higher.
_STRETCHES = 50  # of a run, whose medians are compared, so that one hard batch does not count


@dataclass(frozen=True)
class CurveInfo:
    title: str
    caption: str = ""
    percent: bool = False
    may_be_logarithmic: bool = False
    unit: float = 1


# In the order of the charts. What a task logs under any other name comes between the two.
_SCORES = {
    "loss": CurveInfo("Loss", "Lower is better.", may_be_logarithmic=True),
    "perplexity": CurveInfo("Perplexity", "The exponential of the loss.", may_be_logarithmic=True),
    "accuracy": CurveInfo("Accuracy", "The share of predictions that are right.", True),
    "top5_accuracy": CurveInfo("Top-5 accuracy", "The label is among the five likeliest.", True),
    "exact_match": CurveInfo(
        "Exact match", "The share of answers that are right word for word.", True
    ),
    "f1": CurveInfo("F1", "The harmonic mean of precision and recall.", True),
    "dice": CurveInfo("Dice", "The overlap of the predicted and the given labels, from 0 to 1."),
    "mse": CurveInfo("Mean squared error", "Lower is better.", may_be_logarithmic=True),
    "mae": CurveInfo("Mean absolute error", "Lower is better.", may_be_logarithmic=True),
    "pearson": CurveInfo("Pearson's correlation", "Of the predictions with the labels."),
    "spearman": CurveInfo("Spearman's correlation", "Of the predictions' ranks with the labels'."),
    "reward": CurveInfo("Reward", "The mean of the replies' weighted sums."),
    "completions/mean_length": CurveInfo("Length of a reply", "The mean, in tokens."),
    "completions/clipped_ratio": CurveInfo("Cut replies", "Those that have no end token.", True),
    "rewards/accuracies": CurveInfo("Reward accuracy", "The chosen reply has gained more.", True),
}
_OF_STEPS = {
    "lr": CurveInfo("Learning rate", "Of the first optimizer group."),
    "grad_norm": CurveInfo("Gradient norm", "Before any clipping.", may_be_logarithmic=True),
    "tokens_per_second": CurveInfo("Tokens per second", "With any padding."),
    "items_per_second": CurveInfo("Items per second", "Without validating and saving."),
    "peak_flops_share": CurveInfo("Share of peak FLOP/s", "Of the device's peak.", True),
    "memory_bytes": CurveInfo("Memory, MiB", "The most so far, on each device.", unit=2**20),
}
_NOT_DRAWN = ("step", "epoch", "flops_per_second", "single_view_accuracy")

Curves = dict[str, dict[str, list[tuple[float, float]]]]  # By quantity, then by TRAINING or not.


def meaning(quantity: str) -> CurveInfo:
    if quantity.startswith("dice_"):
        return CurveInfo(f"Dice of class {quantity.removeprefix('dice_')}", _SCORES["dice"].caption)
    known = _SCORES.get(quantity) or _OF_STEPS.get(quantity)
    return known or CurveInfo(quantity, "As the task logs it.")


def in_order(quantities: Sequence[str]) -> list[str]:
    own = [each for each in quantities if each not in _SCORES | _OF_STEPS]
    return [each for each in dict.fromkeys((*_SCORES, *own, *_OF_STEPS)) if each in quantities]


def curves_of(account: Account) -> Curves:
    """train_NAME, or NAME, and val_NAME are one quantity."""
    curves: Curves = {}
    of_validation = {"val_loss", *validation_names(account.records)}
    initial = {
        name.removeprefix("initial_"): value
        for name, value in account.results.items()
        if name.startswith("initial_") and name.removeprefix("initial_") in of_validation
    }
    for record in ({"step": 0, **initial}, *account.records):
        for name, value in record.items():
            value = record.get("single_view_accuracy", value) if name == "accuracy" else value
            if name not in _NOT_DRAWN and isinstance(value, int | float) and math.isfinite(value):
                quantity = name.removeprefix("val_").removeprefix("train_")
                side = VALIDATION if name in of_validation else TRAINING
                point = record["step"], value / meaning(quantity).unit
                curves.setdefault(quantity, {}).setdefault(side, []).append(point)
    return curves


def validation_names(records: Sequence[Record]) -> set[str]:
    """Beside the val_ names: those that are there only when those are, and have no such twin."""
    names = {name for record in records for name in record}
    marked = {name for name in names if name.startswith("val_")}
    others = {name for record in records if marked.isdisjoint(record) for name in record}
    others |= {"step", "epoch", "train_loss", "flops_per_second", *_OF_STEPS}
    return marked | {name for name in names - others if f"val_{name}" not in marked}


def latest_scores(records: Sequence[Record]) -> dict[str, float]:
    """The last training loss, and the scores of the last validation with its step."""
    names = validation_names(records)
    scores = {"train_loss": records[-1]["train_loss"]} if records else {}
    if last := next((record for record in reversed(records) if names & record.keys()), None):
        scores |= {name: last[name] for name in last if name in names}
        scores["validated_at_step"] = last["step"]
    return scores


def blow_up(curves: Curves) -> str:
    """A sentence or two if the loss has blown up, though it may be finite. Otherwise nothing."""
    for side, points in curves.get("loss", {}).items():
        smooth = _medians(points) if side == TRAINING else points
        lowest, worst = smooth[0], None
        for point in smooth:
            if _is_far_above(point[1], lowest[1]) and (worst is None or point[1] > worst[1][1]):
                worst = lowest, point
            lowest = min(lowest, point, key=lambda each: each[1])
        if worst:
            (low, high), end = worst, smooth[-1][1]
            rise = f"from {number(low[1])} at step {low[0]:,} "
            rise += f"to about {number(high[1])} at step {high[0]:,}"
            if not _is_far_above(end, low[1]):
                return f"The {side} loss blew up, {rise}, and then came down to {number(end)}."
            cause = (
                "A lower --lr may help." if side == TRAINING else "The model may have overfitted."
            )
            return f"The {side} loss has blown up, {rise}. {cause}"
    return ""


def _is_far_above(loss: float, low: float) -> bool:
    return loss > max(BLOWN_UP * low, low + 1)


def _medians(points: Points) -> Points:
    """After the first point, which no update has touched. Each has its stretch's last step."""
    size = max(len(points) // _STRETCHES, min(len(points) // 3, 5), 1)
    ends = range(len(points), size, -size)
    smooth = [(points[n - 1][0], median(v for _, v in points[n - size : n])) for n in ends]
    return [points[0], *reversed(smooth)]
