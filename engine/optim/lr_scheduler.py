"""Learning-rate schedules with PyTorch's names and values.

They change `param_groups` in Python, so call `step()` outside a jitted function. The jitted step
reads the new rate and compiles nothing.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from engine.base.errors import JitError
from engine.frontend.tensor import Tensor
from engine.frontend.tracing import is_tracing
from engine.optim.optimizer import Optimizer

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


class _Schedule:
    """Holds an optimizer, and saves every other attribute that is data."""

    optimizer: Optimizer

    def get_last_lr(self) -> list[float]:
        return self._last_lr

    def state_dict(self) -> dict[str, Any]:
        unsaved = ("optimizer", "lr_lambdas", "_schedulers")
        return {name: value for name, value in vars(self).items() if name not in unsaved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        self._last_lr = rates


def _refuse_jit() -> None:
    if is_tracing():
        raise JitError(
            "a scheduler counts its steps in Python, which a jitted function does not repeat; "
            "call scheduler.step() outside it"
        )


class LRScheduler(_Schedule):
    """The base class. A subclass defines `get_lr` from `last_epoch` and `base_lrs`."""

    _step_count = 0  # the calls of `step`, the constructor's included

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"a schedule needs an optimizer, not a {type(optimizer).__name__}")
        self.optimizer = optimizer
        for group in optimizer.param_groups:
            if last_epoch == -1:
                group.setdefault("initial_lr", float(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError("last_epoch needs 'initial_lr' in each group: load the optimizer")
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self.step()

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def _get_closed_form_lr(self) -> list[float]:
        """The rates at `last_epoch`, whatever they were before."""
        return self.get_lr()

    def step(self, epoch: int | None = None) -> None:
        """Go to the next epoch, or to the one given."""
        _refuse_jit()
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())


_LRScheduler = LRScheduler  # the name that older scripts subclass


class _Chainable(LRScheduler):
    """Scales the present rate by the change in `_factor`, so that several such schedules stack."""

    eta_min = 0.0
    _resumes_in_place = True  # whether one made with a `last_epoch` starts at the present rate

    def _factor(self, epoch: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        before = self._factor(self.last_epoch - 1) if self.last_epoch > 0 else 1.0
        rates, now = self._rates(), self._factor(self.last_epoch)
        if self._resumes_in_place and self._step_count == 1 and self.last_epoch > 0:
            return rates
        if before == 0:
            pairs = zip(rates, self.base_lrs, strict=True)
            return [rate + (base - self.eta_min) * now for rate, base in pairs]
        return [self.eta_min + (rate - self.eta_min) * (now / before) for rate in rates]

    def _get_closed_form_lr(self) -> list[float]:
        factor = self._factor(self.last_epoch)
        return [self.eta_min + (base - self.eta_min) * factor for base in self.base_lrs]


class LambdaLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = _per_group(optimizer, lr_lambda, "lr_lambda")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * factor(self.last_epoch) for base, factor in pairs]

    def state_dict(self) -> dict[str, Any]:
        """With the numbers and text that callable objects hold."""
        held = (getattr(factor, "__dict__", {}).items() for factor in self.lr_lambdas)
        plain = [{k: x for k, x in items if isinstance(x, int | float | str)} for items in held]
        return {**super().state_dict(), "lr_lambdas": [each or None for each in plain]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = dict(state_dict)
        for factor, held in zip(self.lr_lambdas, own.pop("lr_lambdas", ()), strict=False):
            if held:
                vars(factor).update(held)
        super().load_state_dict(own)


class StepLR(_Chainable):
    _resumes_in_place = False

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)


class ExponentialLR(StepLR):
    _resumes_in_place = True

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class MultiStepLR(_Chainable):
    _resumes_in_place = False

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** bisect_right(self.milestones, epoch)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if isinstance(counts := state_dict.get("milestones"), Mapping):  # as PyTorch saves them
            self.milestones = sorted(Counter(counts).elements())


class ConstantLR(_Chainable):
    _resumes_in_place = False

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"factor must be from 0 to 1, not {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1.0


class LinearLR(_Chainable):
    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                f"start_factor must be in (0, 1] and end_factor in [0, 1], "
                f"not {start_factor} and {end_factor}"
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        progress = min(epoch / max(self.total_iters, 1), 1.0)
        return self.start_factor + (self.end_factor - self.start_factor) * progress


class PolynomialLR(_Chainable):
    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return (1 - min(epoch / self.total_iters, 1.0)) ** self.power


class CosineAnnealingLR(_Chainable):
    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return _half_cosine(epoch / self.T_max)


class CosineAnnealingWarmRestarts(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        if T_0 < 1 or T_mult < 1 or T_0 % 1 or T_mult % 1:
            raise ValueError(f"T_0 and T_mult must be whole and at least 1, not {T_0} and {T_mult}")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        position, period = self.last_epoch, self.T_0
        while self.T_mult > 1 and position >= period:
            position, period = position - period, period * self.T_mult
        factor = _half_cosine(position % period / period)
        return [self.eta_min + (base - self.eta_min) * factor for base in self.base_lrs]

    def step(self, epoch: Any = None) -> None:
        """The epoch may have a fraction."""
        if epoch is not None and epoch < 0:
            raise ValueError(f"the epoch must be at least 0, not {epoch}")
        super().step(epoch)
        self.last_epoch = math.floor(self.last_epoch)


class OneCycleLR(LRScheduler):
    """The rate rises to `max_lr` and falls far below its start; the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self.total_steps = total_steps or (epochs or 0) * (steps_per_epoch or 0)
        if self.total_steps < 1 or (not total_steps and (epochs or 0) < 1):
            raise ValueError("give a positive total_steps, or both epochs and steps_per_epoch")
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be from 0 to 1, not {pct_start}")
        if cycle_momentum and not {"momentum", "betas"} & set(optimizer.defaults):
            raise ValueError("this optimizer has no momentum to cycle; pass cycle_momentum=False")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}")
        self.anneal_strategy, self.cycle_momentum = anneal_strategy, cycle_momentum
        # The steps at which the phases meet, and the group's rate and momentum there.
        rise = pct_start * self.total_steps - 1
        self.corners = [
            (0.0, "initial_lr", "max_momentum"),
            (rise, "max_lr", "base_momentum"),
            *([(2 * rise, "initial_lr", "max_momentum")] if three_phase else []),
            (self.total_steps - 1, "min_lr", "max_momentum"),
        ]
        given = {"max_lr": max_lr, "base_momentum": base_momentum, "max_momentum": max_momentum}
        for index, group in enumerate(optimizer.param_groups if last_epoch == -1 else []):
            group.update({name: _per_group(optimizer, given[name], name)[index] for name in given})
            group["initial_lr"] = group["max_lr"] / div_factor
            group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"step {self.last_epoch} is past the cycle's {self.total_steps} steps")
        phase = sum(self.last_epoch > corner[0] for corner in self.corners[1:-1])
        start, end = self.corners[phase : phase + 2]
        progress = (self.last_epoch - start[0]) / (end[0] - start[0]) if end[0] != start[0] else 1.0
        left = _half_cosine(progress) if self.anneal_strategy == "cos" else 1 - progress
        groups = self.optimizer.param_groups
        for group in groups if self.cycle_momentum else []:
            momentum = left * group[start[2]] + (1 - left) * group[end[2]]
            if "betas" in group:
                group["betas"] = (momentum, group["betas"][1])
            else:
                group["momentum"] = momentum
        return [left * group[start[1]] + (1 - left) * group[end[1]] for group in groups]


class ChainedScheduler(_Schedule):
    """Steps several schedules together."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        self._schedulers = list(schedulers)
        self.optimizer = optimizer or schedulers[0].optimizer
        if any(scheduler.optimizer is not self.optimizer for scheduler in schedulers):
            raise ValueError("all the schedulers must belong to the same optimizer")
        self._last_lr = self._rates()

    def step(self) -> None:
        _refuse_jit()
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._rates()

    def state_dict(self) -> dict[str, Any]:
        parts = [scheduler.state_dict() for scheduler in self._schedulers]
        return {**super().state_dict(), "_schedulers": parts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = dict(state_dict)
        for scheduler, part in zip(self._schedulers, own.pop("_schedulers"), strict=True):
            scheduler.load_state_dict(part)
        super().load_state_dict(own)


class SequentialLR(ChainedScheduler):
    """Hands over from one schedule to the next at each milestone."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                f"{len(schedulers)} schedulers need {len(schedulers) - 1} milestones, "
                f"not {len(milestones)}"
            )
        if others := [x for x in schedulers if not isinstance(x, LRScheduler)]:
            raise ValueError(
                f"SequentialLR cannot hold a {type(others[0]).__name__}; step it yourself"
            )
        super().__init__(schedulers, optimizer)
        self._milestones = list(milestones)
        self.last_epoch = -1
        self.step()

    def step(self) -> None:
        _refuse_jit()
        self.last_epoch += 1
        scheduler = self._schedulers[bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in (0, *self._milestones):
            initial = [group["initial_lr"] for group in self.optimizer.param_groups]
            self._set_rates(list(scheduler.base_lrs) if self.last_epoch else initial)
            scheduler.last_epoch, scheduler._step_count = -1, 0
        scheduler.step()
        self._last_lr = self._rates()


class ReduceLROnPlateau(_Schedule):
    """Cuts the rate when a metric has not improved for more than `patience` calls."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
    ) -> None:
        if factor >= 1 or mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            raise ValueError(
                "factor must be below 1, mode 'min' or 'max', and threshold_mode 'rel' or 'abs'; "
                f"got {factor}, {mode!r} and {threshold_mode!r}"
            )
        self.optimizer, self.mode, self.factor, self.patience = optimizer, mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.eps = cooldown, eps
        self.min_lrs = _per_group(optimizer, min_lr, "min_lr")
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = self.last_epoch = 0
        self._last_lr = self._rates()

    def step(self, metrics: Any) -> None:
        _refuse_jit()
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._improves(float(metrics)):
            self.best, self.num_bad_epochs = float(metrics), 0
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        rates = self._rates()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            if len(set(self.min_lrs)) == 1:  # it holds for groups that were added since
                self.min_lrs = self.min_lrs[:1] * len(rates)
            for index, floor in enumerate(_per_group(self.optimizer, self.min_lrs, "min_lr")):
                reduced = max(rates[index] * self.factor, floor)
                if rates[index] - reduced > self.eps:
                    rates[index] = reduced
        self._set_rates(rates)

    def _improves(self, value: float) -> bool:
        sign = -1 if self.mode == "min" else 1
        margin = sign * self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return sign * value > sign * bar


def _half_cosine(progress: float) -> float:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


def _per_group(optimizer: Optimizer, value: Any, name: str) -> list[Any]:
    count = len(optimizer.param_groups)
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} values for {count} parameter groups")
    return list(value)
