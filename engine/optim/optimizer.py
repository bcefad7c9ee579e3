"""What all optimizers share: parameter groups, state on the device, and the in-place step.

A subclass gives a pure rule from old values to new ones. Rates reach the rule as run-time scalars
and switches as guards, so a jitted step follows `param_groups` without compiling again.
"""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from operator import is_
from typing import Any

from engine.autograd import enable_grad, no_grad
from engine.base.dtypes import bfloat16, float32, float64
from engine.frontend.jit import can_replay, jit
from engine.frontend.observer import is_engine
from engine.frontend.ops.arithmetic import where
from engine.frontend.ops.creation import runtime_scalar, zeros, zeros_like
from engine.frontend.ops.random import randomly_rounded
from engine.frontend.tensor import Tensor
from engine.frontend.tracing import guard, is_tracing, steady

Group = dict[str, Any]
State = dict[str, Tensor]
Parameters = Iterable[Tensor] | Iterable[Group]


class Settings:
    """A group's settings as one step sees them, for the parameters of one device and dtype."""

    def __init__(self, group: Group, like: Tensor) -> None:
        self._group, self._device, self._dtype = group, like.device, _state_dtype(like)
        self._scalars: dict[str, Tensor] = {}
        self._guarded: dict[tuple[str, bool], Any] = {}  # each guard is read at every step

    def scalar(self, name: str, derive: Callable[[Group], float] | None = None) -> Tensor:
        """The setting `name`, or the number that `derive` computes, read anew at every step."""
        if name not in self._scalars:
            group = self._group
            self._scalars[name] = runtime_scalar(
                steady(lambda: float(derive(group) if derive else group[name])),
                dtype=self._dtype,
                device=self._device,
            )
        return self._scalars[name]

    def choice(self, name: str) -> Any:
        """A setting that selects code. A jitted step is traced again when it changes."""
        group = self._group  # a guard outlives the step, so it must not hold the step's scalars
        if (name, False) not in self._guarded:
            self._guarded[name, False] = guard(lambda: group[name])
        return self._guarded[name, False]

    def enabled(self, name: str) -> bool:
        """Whether a setting is there, and true or nonzero."""
        group = self._group
        if (name, True) not in self._guarded:
            self._guarded[name, True] = guard(lambda: bool(group.get(name)))
        return bool(self._guarded[name, True])


class Optimizer:
    """The base class. A subclass defines `_slots` and `_update`, or as in PyTorch its own `step`.

    `foreach` and `fused` change nothing where a subclass takes them: the compiler fuses updates.
    """

    _not_negative: tuple[str, ...] = ()  # a subclass's own settings that must be at least 0
    _is_fresh = True  # whether its state is only the zeros that PyTorch would not have made yet

    def __init__(self, params: Parameters, defaults: Group) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of tensors or of dicts, not one tensor")
        self.defaults, self._is_fresh = defaults, True
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, State] = defaultdict(dict)
        given: list[Any] = list(params)
        if not given:
            raise ValueError("the optimizer got an empty parameter list")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Optimizers that were written for PyTorch extend it."""
        vars(self).update(state)

    def _calls(self) -> list[object]:
        """For `jit`, which `Settings` tells of all that a step reads."""
        return []

    def _slots(self, group: Group) -> tuple[str, ...]:
        """The names of a parameter's state: "step" is a scalar, the rest have its shape."""
        return ()

    def _update(
        self, weight: Tensor, gradient: Tensor, state: State, settings: Settings
    ) -> tuple[Tensor, State]:
        """The new weight and the new state. Changes nothing in place."""
        raise NotImplementedError(f"{type(self).__name__} has no step method; define one")

    def _check(self, group: Group) -> None:
        """Raises ValueError for settings that make no sense."""
        for name in ("lr", "momentum", "weight_decay", "eps", *self._not_negative):
            if name in group and not group[name] >= 0:
                raise ValueError(f"{name} must be at least 0, not {group[name]}")
        betas = group.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}")
        if (kind := group.get("state_dtype", "float32")) not in ("float32", "bfloat16"):
            raise ValueError(f"state_dtype must be float32 or bfloat16, not {kind}")

    def add_param_group(self, param_group: Group) -> None:
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("parameters must come in a fixed order: pass a list, not a set")
        params = [given] if isinstance(given, Tensor) else list(given)
        if params and all(isinstance(x, tuple) and len(x) == 2 for x in params):
            param_group["param_names"], params = map(list, zip(*params, strict=True))
        if not all(isinstance(param, Tensor) for param in params):
            raise TypeError("an optimizer can only update tensors; pass model.parameters()")
        if not all(param.is_leaf for param in params):
            raise ValueError("an optimizer cannot update the result of an operation; detach it")
        if {id(param) for param in params} & {id(param) for param in self._parameters()}:
            raise ValueError("some parameters appear in more than one parameter group")
        if len(set(map(id, params))) < len(params):
            warnings.warn("a parameter is listed twice, so a step moves it twice", stacklevel=3)
        param_group["params"] = params
        for name, default in self.defaults.items():
            param_group.setdefault(name, default)
        if type(self)._update is not Optimizer._update:  # or its settings mean what it likes
            self._check(param_group)
        self.param_groups.append(param_group)
        for param in param_group["params"]:
            if param.requires_grad and not self._has_own_step:
                self._state_of(param, param_group)

    @property
    def _has_own_step(self) -> bool:
        """Such a `step` makes its state itself, when it finds none."""
        return type(self).step is not Optimizer.step

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._guard_members(with_state=False)
        for param in self._parameters():
            if set_to_none:
                param.grad = None
            elif (gradient := param.grad) is not None:
                gradient.detach_().zero_()

    def step(
        self, closure: Callable[[], Any] | None = None, *, skip: Tensor | None = None
    ) -> Any | None:
        """Updates every parameter that has a gradient.

        Where the boolean scalar `skip` is true, weights and state stay as they are. The device
        decides that, so loss scaling needs no wait.
        """
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        with no_grad():
            (self._replayed() or self._step_groups)(skip)
        self._is_fresh = False
        self._guard_members(with_state=True)
        return loss

    def _members(self, with_state: bool) -> list[Any]:
        groups, states = self.param_groups, self.state.values() if with_state else ()
        return [*chain(groups, *(group["params"] for group in groups), *map(dict.values, states))]

    def _guard_members(self, with_state: bool) -> None:
        """A trace has these very objects."""
        if is_tracing():
            known = self._members(with_state)
            guard(lambda: _are_same(known, self._members(with_state)))

    def _replayed(self) -> Callable[[Tensor | None], None] | None:
        """The step under `jit`, which saves a plain loop most of its Python."""
        if is_tracing() or not is_engine(type(self)._update.__module__):
            return None
        params, groups = self._parameters(), self.param_groups
        state = [x for param in params for x in self.state.get(param, {}).values()]
        gradients = [x for param in params if (x := param.grad) is not None]
        if any(isinstance(x, Tensor) for group in groups for x in group.values()):
            return None
        if not all(isinstance(x, Tensor) for x in state):
            return None
        if not gradients or not can_replay([*params, *state, *gradients]):
            return None
        members = self._members(with_state=True)
        known, step = _steps.get(self, ([], None))
        if step is None or not _are_same(known, members):
            optimizer = weakref.proxy(self)  # or it would never be freed
            step = jit(lambda skip: optimizer._step_groups(skip), pure=True)
            _steps[self] = members, step
        return step

    def _step_groups(self, skip: Tensor | None) -> None:
        for group in self.param_groups:
            self._step_group(group, skip)

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with parameters replaced by their positions."""
        position = {id(param): index for index, param in enumerate(self._parameters())}
        copies = self._is_fresh and not self._has_own_step  # so that loading it starts afresh

        def saved(x: Any) -> Any:
            return (x.clone() if copies else x.detach()) if isinstance(x, Tensor) else x

        return {
            "state": {
                position[id(param)]: {name: saved(x) for name, x in state.items()}
                for param, state in self.state.items()
                if state
            },
            "param_groups": [
                {**group, "params": [position[id(param)] for param in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies into the groups and tensors that exist, which a jitted step goes on using."""
        saved_groups = state_dict["param_groups"]
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in saved_groups]
        if sizes != saved_sizes:
            raise ValueError(f"the saved groups hold {saved_sizes} parameters, not {sizes}")
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            group.update({name: value for name, value in saved.items() if name != "params"})
            for param, index in zip(group["params"], saved["params"], strict=True):
                values = state_dict["state"].get(index, {})
                if self._has_own_step:
                    self.state[param] = {k: _copied(v, param) for k, v in values.items()}
                elif values or param.requires_grad or self.state.get(param):
                    self._load_state(param, group, values, index)
        self._is_fresh = self._is_fresh and not state_dict["state"]

    def _load_state(self, param: Tensor, group: Group, values: dict[str, Any], index: int) -> None:
        state, slots = self._state_of(param, group), self._slots(group)
        values = {name: x for name, x in values.items() if x is not None}
        if values and slots and not {*values} & {*slots} - {"step"}:
            raise ValueError(
                f"parameter {index} was saved with {', '.join(values)}, but {type(self).__name__} "
                f"keeps {', '.join(slots)}; load the state of the same kind of optimizer"
            )
        for name in {*state} - {*slots}:
            del state[name]
        state.update({k: _copied(x, param) for k, x in values.items() if k not in slots})
        for slot in slots:
            # PyTorch's SGD counts no steps, but has state only after one.
            value, new = values.get(slot, slot == "step" and bool(values)), state[slot].clone()
            if isinstance(value, Tensor) and value.shape != new.shape:
                raise ValueError(
                    f"the saved {slot} of parameter {index} has shape {tuple(value.shape)}, "
                    f"not {tuple(new.shape)}"
                )
            new = new.copy_(value.detach()) if isinstance(value, Tensor) else new.fill_(value)
            state[slot]._replace(new._node)  # an earlier `state_dict` keeps the old values

    def _parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _state_of(self, param: Tensor, group: Group) -> State:
        """The parameter's state, made or moved if the settings or the parameter have changed."""
        state = self.state[param]
        for slot in self._slots(group):
            is_unused = slot in state and (self._is_fresh or not state[slot].numel())
            if slot not in state or (is_unused and state[slot].shape not in ((), param.shape)):
                state[slot] = _new_slot(slot, param, group)
            elif state[slot].device != param.device or _is_too_narrow(state[slot], param):
                state[slot] = _new_slot(slot, param, group).copy_(state[slot])
        return state

    def _step_group(self, group: Group, skip: Tensor | None) -> None:
        views: dict[tuple[str, Any], Settings] = {}
        for param in group["params"]:
            if param.grad is None:
                continue
            dtype, state = _state_dtype(param), self._state_of(param, group)
            settings = views.setdefault((str(param.device), dtype), Settings(group, param))
            own = ((slot, x) for slot, x in state.items() if isinstance(x, Tensor))
            wide = {slot: x.to(dtype) if x.dtype is bfloat16 else x for slot, x in own}
            weight, new_state = self._update(param.to(dtype), param.grad.to(dtype), wide, settings)
            writes = [(param, weight)]
            for slot, new in new_state.items():
                is_narrow = state[slot].dtype is bfloat16
                writes.append((state[slot], randomly_rounded(new) if is_narrow else new))
            for old, new in writes:
                old.copy_(new if skip is None else where(skip, old, new))


_steps: weakref.WeakKeyDictionary[Optimizer, tuple[list[Any], Any]] = weakref.WeakKeyDictionary()


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(is_, old, new))


def descent(weight: Tensor, gradient: Tensor, settings: Settings) -> Tensor:
    """The gradient to go against, with `maximize` and the weight decay applied."""
    if settings.enabled("maximize"):
        gradient = -gradient
    if settings.enabled("weight_decay") and not settings.enabled("decoupled_weight_decay"):
        gradient = gradient + settings.scalar("weight_decay") * weight
    return gradient


def _new_slot(slot: str, param: Tensor, group: Group) -> Tensor:
    """Zeros, which are split over devices as the parameter is."""
    if slot == "step":
        return zeros((), dtype=_state_dtype(param), device=param.device)
    is_narrow = group.get("state_dtype") == "bfloat16"
    return zeros_like(param, dtype=bfloat16 if is_narrow else _state_dtype(param))


def _state_dtype(param: Tensor) -> Any:
    """Arithmetic is never narrower than float32, whatever the weight is, nor by default state."""
    return float64 if param.dtype == float64 else float32


def _is_too_narrow(state: Tensor, param: Tensor) -> bool:
    return param.dtype is float64 and state.dtype is float32


def _copied(value: Any, param: Tensor) -> Any:
    return value.to(param.device, copy=True) if isinstance(value, Tensor) else value
