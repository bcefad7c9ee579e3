"""What is logged of sampled replies and their rewards, under trl's names."""

import statistics
from collections.abc import Sequence

import numpy as np

from zoo.base.errors import ZooError
from zoo.tasks.rewards import Attempt, Verdict


def summary(attempts: Sequence[Attempt], verdict: Verdict, group: int) -> dict[str, float]:
    rewards = verdict.sums
    applied = {name: each for name, each in verdict.parts.items() if not np.isnan(each).all()}
    values = {
        "reward": rewards.mean(),
        "reward_std": rewards.std(ddof=1),
        "frac_reward_zero_std": (np.ptp(rewards.reshape(-1, group), 1) == 0).mean(),
        **{f"rewards/{name}/mean": np.nanmean(each) for name, each in applied.items()},
        "completions/mean_length": np.mean([len(reply.tokens) for _, reply in attempts]),
        "completions/clipped_ratio": np.mean([reply.is_cut for _, reply in attempts]),
    }
    if taken := sorted(values.keys() & verdict.metrics.keys()):
        raise ZooError(f"the trainer logs {taken[0]} itself. Give log_metric another name.")
    values |= {name: statistics.fmean(each) for name, each in verdict.metrics.items()}
    return {name: float(value) for name, value in values.items()}


def spreads(attempts: Sequence[Attempt], verdict: Verdict) -> dict[str, float]:
    """The rest of what trl logs of a step. They would crowd an evaluation's line."""
    lengths = [len(reply.tokens) for _, reply in attempts]
    ended = [len(reply.tokens) for _, reply in attempts if not reply.is_cut] or [0]
    applied = {name: each[~np.isnan(each)] for name, each in verdict.parts.items()}
    return {
        **{f"rewards/{name}/std": x.std(ddof=1) for name, x in applied.items() if len(x) > 1},
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/mean_terminated_length": sum(ended) / len(ended),
        "completions/min_terminated_length": min(ended),
        "completions/max_terminated_length": max(ended),
    }


def caption(verdict: Verdict, number: int) -> str:
    """For a reply in the report: its reward, and what `log_extra` was given for it."""
    extras = (f"; {name}: {x[number]}" for name, x in verdict.extras.items() if number < len(x))
    return f"[reward {verdict.sums[number]:.3g}{''.join(extras)}]"
