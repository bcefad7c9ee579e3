"""The distributions that autoencoders and policy gradients use."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from engine.base.errors import ShapeError
from engine.base.requirements import Requirement
from engine.frontend.attributes import Size, finfo
from engine.frontend.checks import after, demand
from engine.frontend.ops import random
from engine.frontend.ops.creation import tensor
from engine.frontend.ops.operands import unwrap, wrap
from engine.frontend.ops.shape import broadcast_tensors
from engine.frontend.tensor import Tensor
from engine.graph.node import Node
from engine.nn import functional as F

__all__ = ["Bernoulli", "Categorical", "Distribution", "Normal", "kl_divergence"]

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


def _tensors(*values: Tensor | float) -> Sequence[Tensor]:
    like = next((x for x in values if isinstance(x, Tensor)), None)
    like = tensor(0.0) if like is None else like
    return broadcast_tensors(*(x if isinstance(x, Tensor) else like.new_tensor(x) for x in values))


def _one_of_two(probs: Tensor | float | None, logits: Tensor | float | None) -> Tensor:
    given = [x for x in (probs, logits) if x is not None]
    if len(given) != 1:
        raise ShapeError("give either probs or logits")
    return _tensors(*given)[0]


def _inside(probs: Tensor) -> Tensor:
    """Away from 0 and 1, so that logarithms stay finite."""
    margin = finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)


def _after(x: Tensor, checks: Sequence[Node]) -> Tensor:
    return wrap(after(unwrap(x), checks)) if checks else x


class Distribution:
    """Each has `sample(sample_shape)`, `log_prob(value)` and `entropy()`."""

    batch_shape: Size
    _validates = True

    def __init__(self, validate_args: bool | None = None) -> None:
        if validate_args is not None:
            self._validates = validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        Distribution._validates = value

    def _demand(self, condition: Tensor, requirement: Requirement) -> list[Node]:
        return demand(condition._node, requirement) if self._validates else []

    def _valid(self, x: Tensor, condition: Tensor, requirement: Requirement) -> Tensor:
        return _after(x, self._demand(condition, requirement))

    def _divergence(self, other: Distribution) -> Tensor:
        raise NotImplementedError(f"kl_divergence does not know {type(self).__name__}")


class Normal(Distribution):
    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        super().__init__(validate_args)
        self.loc, self.scale = _tensors(loc, scale)
        self.batch_shape = self.loc.shape
        self._checks = self._demand(~self.loc.isnan(), Requirement.NUMBER)
        self._checks += self._demand(self.scale > 0, Requirement.SCALE)

    @property
    def mean(self) -> Tensor:
        return _after(self.loc, self._checks)

    @property
    def stddev(self) -> Tensor:
        return _after(self.scale, self._checks)

    @property
    def variance(self) -> Tensor:
        return self.stddev.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample through which gradients reach `loc` and `scale`."""
        noise = random.randn_like(self.loc.expand((*sample_shape, *self.batch_shape)))
        return self.loc + noise * self.stddev

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.rsample(sample_shape).detach()

    def log_prob(self, value: Tensor | float) -> Tensor:
        value = value if isinstance(value, Tensor) else self.loc.new_tensor(value)
        value = self._valid(value, ~value.isnan(), Requirement.NUMBER)
        return -(value - self.loc).square() / (2 * self.variance) - self.scale.log() - _LOG_ROOT_TAU

    def entropy(self) -> Tensor:
        return 0.5 + _LOG_ROOT_TAU + self.stddev.log()

    def _divergence(self, other: Distribution) -> Tensor:
        assert isinstance(other, Normal)
        ratio, gap = self.variance / other.variance, (self.loc - other.loc) / other.scale
        return 0.5 * (ratio + gap.square() - 1 - ratio.log())


class Categorical(Distribution):
    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(validate_args)
        given = _one_of_two(probs, logits)
        if not given.ndim:
            raise ShapeError("the probs or logits of a Categorical need at least one dimension")
        if probs is None:
            given = self._valid(given, given.detach().amax(-1).isfinite(), Requirement.LOGITS)
        else:
            given = given if given.is_floating_point() else given / 1
            condition = wrap(random.are_weights(given._node))
            given = self._valid(given, condition, Requirement.CATEGORY_WEIGHTS)
        self.probs = given.softmax(-1) if probs is None else given / given.sum(-1, keepdim=True)
        self.logits = given.log_softmax(-1) if probs is None else _inside(self.probs).log()
        self.batch_shape = given.shape[:-1]

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rows = self.probs.reshape(-1, self.probs.shape[-1])
        draws = random.multinomial(rows, math.prod(sample_shape), replacement=True)
        return draws.T.reshape((*sample_shape, *self.batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        is_category = (value >= 0) & (value.long() < self.probs.shape[-1]) & (value == value.long())
        value = self._valid(value, is_category, Requirement.CATEGORY)
        index, logits = broadcast_tensors(value.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, index[..., :1]).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.probs * self.logits.masked_fill(self.probs == 0, 0)).sum(-1)

    def _divergence(self, other: Distribution) -> Tensor:
        assert isinstance(other, Categorical)
        gaps = (self.logits - other.logits).masked_fill(other.probs == 0, math.inf)
        return (self.probs * gaps.masked_fill(self.probs == 0, 0)).sum(-1)


class Bernoulli(Distribution):
    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(validate_args)
        given = _one_of_two(probs, logits)
        if probs is None:
            given = self._valid(given, ~given.isnan(), Requirement.NUMBER)
        else:
            given = self._valid(given, (given >= 0) & (given <= 1), Requirement.PROBABILITY)
        self.probs = self.mean = given.sigmoid() if probs is None else given
        self.logits = given if probs is None else _inside(given).logit()
        self.batch_shape = given.shape

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return random.bernoulli(self.probs.expand((*sample_shape, *self.batch_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._expected_log(
            self._valid(value, (value == 0) | (value == 1), Requirement.BINARY)
        )

    def _expected_log(self, value: Tensor) -> Tensor:
        logits, value = broadcast_tensors(self.logits, value)
        return -F.binary_cross_entropy_with_logits(logits, value, reduction="none")

    def entropy(self) -> Tensor:
        return -self._expected_log(self.probs)

    def _divergence(self, other: Distribution) -> Tensor:
        assert isinstance(other, Bernoulli)
        return self._expected_log(self.probs) - other._expected_log(self.probs)


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    if type(p) is not type(q):
        names = f"{type(p).__name__} and {type(q).__name__}"
        raise NotImplementedError(f"kl_divergence needs two of one kind, but got {names}")
    return p._divergence(q)


# Scripts also import each from a module of its own, as `distributions.normal`.
for _name in ("bernoulli", "categorical", "distribution", "kl", "normal"):
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
