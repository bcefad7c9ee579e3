"""`Module`: a tree of parameters, buffers and children, which tells `jit` when it changes."""

from __future__ import annotations

import functools
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self, TypeVar

from engine.autograd import is_grad_enabled, no_grad
from engine.base import dtypes
from engine.base.dtypes import DType
from engine.base.errors import ShapeError
from engine.base.placement import mesh_of
from engine.frontend import attributes
from engine.frontend.attributes import DeviceLike
from engine.frontend.history import detached
from engine.frontend.ops.creation import empty_like
from engine.frontend.ops.sharding import Devices, distributed, group_name
from engine.frontend.tensor import Tensor
from engine.nn import naming, state, strategies
from engine.nn.backward_hooks import Taps
from engine.nn.parameter import Buffer, Parameter
from engine.nn.watch import RemovableHandle, Watch, same

T = TypeVar("T")
Hook = Callable[..., Any]
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_MISSING = object()


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _unique(named: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    seen: dict[int, T] = {}  # holds the values, so that their ids stay theirs
    for name, value in named:
        if id(value) not in seen:
            seen[id(value)] = value
            yield name, value


class Module:
    """The base of layers and models. Subclasses call `super().__init__()` and define `forward`."""

    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]
    _non_persistent: set[str]
    _forward_pre_hooks: OrderedDict[RemovableHandle, tuple[Hook, bool]]  # and `with_kwargs`
    _forward_hooks: OrderedDict[RemovableHandle, tuple[Hook, bool]]
    _backward_hooks: OrderedDict[RemovableHandle, tuple[Hook, bool]]  # and whether it is a pre-hook
    _watch: Watch
    _shown: tuple[str, ...] = ()  # the attributes that `extra_repr` lists
    _optional: tuple[str, ...] = ()  # the buffers that a loaded state may leave as they are
    _may_stay_whole = False  # whether it is no fault that "tensor" finds nothing in it to split

    def __init__(self) -> None:
        vars(self).update({registry: {} for registry in _REGISTRIES})
        vars(self).update(
            _non_persistent=set(), _forward_pre_hooks=OrderedDict(), _forward_hooks=OrderedDict()
        )
        vars(self).update(_backward_hooks=OrderedDict(), _watch=Watch())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Modules that were written for PyTorch extend it."""
        vars(self).update(state)

    # Calling

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method; define one")

    forward: Callable[..., Any] = _no_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._watch.guard("version")
        for hook, with_kwargs in tuple(self._forward_pre_hooks.values()):
            if with_kwargs:
                args, kwargs = hook(self, args, kwargs) or (args, kwargs)
            elif (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        taps = self._taps() if self._backward_hooks and is_grad_enabled() else None
        args = taps.inputs(args) if taps else args
        output = naming.run(self, args, kwargs)
        for hook, with_kwargs in tuple(self._forward_hooks.values()):
            changed = hook(self, args, kwargs, output) if with_kwargs else hook(self, args, output)
            output = output if changed is None else changed
        return taps.outputs(output) if taps else output

    def _taps(self) -> Taps:
        hooks = self._backward_hooks.values()
        before = [hook for hook, is_before in hooks if is_before]
        return Taps(self, before, [hook for hook, is_before in hooks if not is_before])

    def _calls(self) -> list[object]:
        """For `jit`: what of the program's a call may run or hand out."""
        hooks = self._forward_pre_hooks, self._forward_hooks, self._backward_hooks
        registries = self._parameters, self._buffers, self._modules
        return [*registries, *hooks, *filter(callable, vars(self).values())]

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` may return new arguments."""
        return self._add_hook(self._forward_pre_hooks, hook, prepend, with_kwargs)

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args, output)` may return a new output. Otherwise as a pre-hook."""
        return self._add_hook(self._forward_hooks, hook, prepend, with_kwargs)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_output)` may return new gradients of the outputs."""
        return self._add_hook(self._backward_hooks, hook, prepend, True)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return new gradients of the inputs."""
        return self._add_hook(self._backward_hooks, hook, prepend, False)

    def register_backward_hook(self, hook: Hook) -> NoReturn:
        raise NotImplementedError(
            "register_backward_hook depends on how PyTorch splits a layer into operations; "
            "use register_full_backward_hook"
        )

    def _add_hook(
        self, hooks: OrderedDict[RemovableHandle, Any], hook: Hook, prepend: bool, flag: bool
    ) -> RemovableHandle:
        handle = RemovableHandle(hooks, self._watch)
        hooks[handle] = hook, flag
        hooks.move_to_end(handle, last=not prepend)
        self._watch.version += 1
        return handle

    # Attributes

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        for registry in _REGISTRIES:
            if name in own.get(registry, ()):
                own["_watch"].guard("version")
                return own[registry][name]
        if name == "_watch" or name in _REGISTRIES:
            raise AttributeError(f"{type(self).__name__} must call super().__init__() first")
        if isinstance(found := getattr(type(self), name, None), property):
            return found.__get__(self)  # fails again, with its own error rather than ours
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        registry = self._registry_of(name)
        if isinstance(value, Parameter | Module):
            wanted = "_parameters" if isinstance(value, Parameter) else "_modules"
            if registry != "_parameters" and registry != wanted:
                if registry or name in vars(self):
                    delattr(self, name)
                registry = wanted
        elif isinstance(value, Buffer) and registry != "_parameters":
            if registry != "_buffers" and (registry or name in vars(self)):
                delattr(self, name)
            self.register_buffer(name, value, value.persistent)
            return
        if registry:
            self._register(registry, name, value)
            return
        changed = name != "training" and not same(vars(self).get(name, _MISSING), value)
        super().__setattr__(name, value)
        if changed and "_watch" in vars(self):
            self._watch.version += 1

    def __delattr__(self, name: str) -> None:
        if registry := self._registry_of(name):
            del vars(self)[registry][name]
            self._non_persistent.discard(name)
        else:
            super().__delattr__(name)
        self._watch.version += 1

    def __dir__(self) -> list[str]:
        registered = (name for registry in _REGISTRIES for name in vars(self)[registry])
        return sorted({*super().__dir__(), *filter(str.isidentifier, registered)})

    def _registry_of(self, name: str) -> str | None:
        for registry in _REGISTRIES:
            if name in vars(self).get(registry, ()):
                return registry
        return None

    def _register(self, registry: str, name: str, value: object) -> None:
        members = getattr(self, registry)
        kind = {"_parameters": Parameter, "_buffers": Tensor, "_modules": Module}[registry]
        if value is not None and not isinstance(value, kind):
            raise TypeError(
                f"cannot assign {type(value).__name__} to {name!r}, which holds a {kind.__name__} "
                "or None"
            )
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(f"{name!r} cannot name a member; use a string without dots")
        if name not in members and hasattr(self, name):
            raise KeyError(f"the attribute {name!r} already exists; choose another name")
        if members.get(name, _MISSING) is not value:
            members[name] = value
            self._watch.version += 1

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register("_parameters", name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that moves with the module but does not train; saved only if `persistent`."""
        self._register("_buffers", name, tensor)
        (self._non_persistent.discard if persistent else self._non_persistent.add)(name)

    def add_module(self, name: str, module: Module | None) -> None:
        self._register("_modules", name, module)

    register_module = add_module

    def _members(self, registry: str) -> list[tuple[str, Any]]:
        self._watch.guard("version")
        return [item for item in vars(self)[registry].items() if item[1] is not None]

    # The tree

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _unique(self._members("_modules"))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in self._members("_modules"):
            yield from child.named_modules(memo, _joined(prefix, name), remove_duplicate)

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def _named(
        self, registry: str, prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        owners = self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        named = (
            (_joined(path, name), tensor)
            for path, owner in owners
            for name, tensor in owner._members(registry)
        )
        return _unique(named) if remove_duplicate else named

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._named("_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named("_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _member_at(self, target: str, kind: type[T]) -> T:
        found = functools.reduce(getattr, target.split("."), self) if target else self
        if not isinstance(found, kind):
            raise AttributeError(f"{target!r} is a {type(found).__name__}, not a {kind.__name__}")
        return found

    def get_submodule(self, target: str) -> Module:
        return self._member_at(target, Module)

    def get_parameter(self, target: str) -> Parameter:
        return self._member_at(target, Parameter)

    def get_buffer(self, target: str) -> Tensor:
        return self._member_at(target, Tensor)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module of the tree, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes

    @property
    def training(self) -> bool:
        self._watch.guard("training")
        return self._watch.training

    @training.setter
    def training(self, mode: bool) -> None:
        self._watch.guard("training")  # so that `jit` sees the change
        self._watch.training = mode

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ShapeError(f"the training mode is {mode!r}; use True or False")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif (gradient := parameter.grad) is not None:
                gradient.detach_().zero_()

    # Devices and dtypes

    def to(
        self,
        device: DeviceLike | DType | Tensor = None,
        dtype: DType | None = None,
        non_blocking: bool = False,
        *,
        memory_format: attributes.memory_format | None = None,
    ) -> Self:
        """Move all tensors, and cast the floating-point ones. Parameters keep their identity."""
        if isinstance(device, Tensor):
            dtype, device = device.dtype, device.device
        elif isinstance(device, DType):
            device, dtype = None, device
        if dtype is not None and not dtype.is_floating_point:
            raise ShapeError(f"a module can only be cast to a floating-point dtype, not {dtype}")

        def convert(tensor: Tensor) -> Tensor:
            wanted = dtype if dtype and tensor.dtype.is_floating_point else tensor.dtype
            return tensor.to(device=device, dtype=wanted)

        Module._apply(self, convert)
        for module in self.modules():
            if type(module)._apply is not Module._apply:  # as for tensors that are no buffers
                module._apply(convert)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self._convert_tensors(lambda tensor, _: fn(tensor))

    def shard(self, devices: Devices, strategy: str = "data") -> Self:
        """Spread all tensors over the devices, in place. Shard the inputs over the same ones.

        "data" replicates them, and "fsdp" splits the parameters and gathers each where it is used.
        "tensor" splits those that `tensor_cuts` names, and computes with the parts. The rows of
        a mesh take "tensor", and are copies of each other unless the strategy is "fsdp".
        """
        group = group_name(devices)
        shardings = strategies.shardings(self, strategy, mesh_of(group))

        def convert(tensor: Tensor, owner: Tensor) -> Tensor:
            spread = Tensor._of(distributed(detached(tensor._node), group, shardings[id(owner)]))
            return spread if tensor._node.buffer is None else spread.realize()

        return self._convert_tensors(convert)

    def tensor_cuts(self) -> Iterable[tuple[Tensor, strategies.Cut]]:
        """Which of its own or its children's tensors the "tensor" strategy splits, and how."""
        return ()

    def _shardable(self) -> Iterable[Tensor]:
        """Its own tensors that "fsdp" splits."""
        return self.parameters(recurse=False)

    def _convert_tensors(self, convert: Callable[[Tensor, Tensor], Tensor]) -> Self:
        """`convert` also gets the parameter whose gradient a tensor is, or else that tensor."""
        with no_grad():
            for owner in self.parameters():
                for tensor in (owner, owner.grad):
                    if tensor is not None and (converted := convert(tensor, owner)) is not tensor:
                        tensor._replace(converted._node)
            buffers = {id(buffer): (buffer, convert(buffer, buffer)) for buffer in self.buffers()}
        for module in self.modules():
            for name, buffer in module._members("_buffers"):
                module._register("_buffers", name, buffers[id(buffer)][1])
        return self

    def to_empty(self, *, device: DeviceLike) -> Self:
        """Give all tensors new memory on the device, as a module made on "meta" needs."""
        return self._convert_tensors(lambda tensor, _: empty_like(tensor, device=device))

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: DeviceLike = None) -> Self:
        return self.to("cuda" if device is None else device)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    # State

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Tensor]:
        """Aliases of the parameters and persistent buffers: clone them to keep their values."""
        destination = OrderedDict() if destination is None else destination
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._members("_modules"):
            child.state_dict(
                destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars
            )
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> state.IncompatibleKeys:
        """Copy the values in place; with `assign`, take their dtypes and devices too.

        A tied tensor needs only one of its keys. After an error nothing has changed, but for the
        modules that define `set_extra_state` or `_load_from_state_dict`.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"expected names mapped to tensors, not a {type(state_dict).__name__}")
        return state.load(self, state_dict, strict, assign)

    _save_to_state_dict, _load_from_state_dict = state.save_own, state.load_own

    def _expect(self, state: Mapping[str, Tensor], prefix: str) -> None:
        """Before a state is loaded, for a layer that takes its sizes from there."""

    # Printing

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        settings = ((name, getattr(self, name)) for name in self._shown)
        return ", ".join(f"{name}={value!r}" for name, value in settings)

    def _child_lines(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        settings, children = self.extra_repr().splitlines(), self._child_lines()
        if len(settings) <= 1 and not children:
            return f"{type(self).__name__}({''.join(settings)})"
        body = textwrap.indent("\n".join(settings + children), "  ")
        return f"{type(self).__name__}(\n{body}\n)"
