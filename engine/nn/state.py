"""A module's state dict. Loading checks everything first, then copies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.autograd import no_grad
from engine.base.errors import ShapeError
from engine.base.placement import no_values
from engine.frontend.history import detached
from engine.frontend.tensor import Tensor
from engine.graph.primitives import transfer

if TYPE_CHECKING:
    from engine.nn.module import Module

_EXTRA = "_extra_state"
_ASSIGN = "assign_to_params_buffers"
_MAX_LISTED = 20


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MAX_LISTED
    return ", ".join(items[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


def _misfit(key: str, target: Tensor, value: object) -> str | None:
    if not isinstance(value, Tensor):
        return f"{key} is a {type(value).__name__} rather than a Tensor"
    if value.shape != target.shape:
        return f"{key} has shape {list(value.shape)} rather than {list(target.shape)}"
    return None


def _saved(module: Module, prefix: str) -> dict[str, Tensor]:
    named = module._members("_parameters") + module._members("_buffers")
    return {prefix + name: x for name, x in named if name not in module._non_persistent}


def save_own(module: Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    """PyTorch's `_save_to_state_dict`."""
    for key, tensor in _saved(module, prefix).items():
        destination[key] = tensor if keep_vars else tensor.detach()
    if hasattr(type(module), "get_extra_state"):
        destination[prefix + _EXTRA] = module.get_extra_state()


def _targets(module: Module, values: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
    spared = {prefix + name for name in module._optional if prefix + name not in values}
    return {key: x for key, x in _saved(module, prefix).items() if key not in spared}


def _own_keys(module: Module, values: Mapping[str, Any], prefix: str) -> list[str]:
    below = (key for key in values if key.startswith(prefix))
    return [key for key in below if key.removeprefix(prefix).split(".")[0] not in module._modules]


def load_own(
    module: Module,
    state_dict: Mapping[str, Any],
    prefix: str,
    local_metadata: Mapping[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    """PyTorch's `_load_from_state_dict`, for a module that extends it or has extra state."""
    targets = _targets(module, state_dict, prefix)
    extra = [prefix + _EXTRA] if hasattr(type(module), "set_extra_state") else []
    wanted = [*targets, *extra]
    if strict:
        missing_keys += (key for key in wanted if key not in state_dict)
        unexpected_keys += (x for x in _own_keys(module, state_dict, prefix) if x not in wanted)
    found = {key: target for key, target in targets.items() if key in state_dict}
    error_msgs += (misfits := _misfits(found, state_dict))
    if not misfits:
        _copy(found, state_dict, local_metadata.get(_ASSIGN, False))
    if extra and extra[0] in state_dict:
        module.set_extra_state(state_dict[extra[0]])


def load(root: Module, values: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    targets: dict[str, Tensor] = {}
    keys, errors = IncompatibleKeys([], []), list[str]()
    for path, module in root.named_modules(remove_duplicate=False):
        module._expect(values, prefix := f"{path}." if path else "")
        kind = type(module)
        if kind._load_from_state_dict is not load_own or hasattr(kind, "set_extra_state"):
            values, metadata = dict(values), {_ASSIGN: assign}  # it may edit them
            module._load_from_state_dict(values, prefix, metadata, True, keys[0], keys[1], errors)
            for key in _own_keys(module, values, prefix):
                del values[key]
        else:
            targets |= _targets(module, values, prefix)
    found = {key: target for key, target in targets.items() if key in values}
    loaded = {id(target) for target in found.values()}
    keys.missing_keys.extend(key for key, target in targets.items() if id(target) not in loaded)
    keys.unexpected_keys.extend(key for key in values if key not in targets)
    faults = {
        "Missing": keys.missing_keys if strict else [],
        "Unexpected": keys.unexpected_keys if strict else [],
        "Unfit": errors + _misfits(found, values),
    }
    if any(faults.values()):
        lines = [f"\n  {kind}: {_listed(items)}" for kind, items in faults.items() if items]
        raise ShapeError(
            f"the state does not fit this {type(root).__name__}:{''.join(lines)}\n"
            "Check that it was saved from the same model; strict=False skips keys that differ"
        )
    _copy(found, values, assign)
    return keys


def _misfits(found: Mapping[str, Tensor], values: Mapping[str, Any]) -> list[str]:
    return [text for key in found if (text := _misfit(key, found[key], values[key]))]


def _copy(found: Mapping[str, Tensor], values: Mapping[str, Tensor], assign: bool) -> None:
    if not assign and any(target.is_meta for target in found.values()):
        raise no_values()
    sources = [values[key].detach() if assign else values[key] for key in found]
    nodes = [detached(source._node) for source in sources]  # before any write, as they may alias
    with no_grad():
        for target, source, node in zip(found.values(), sources, nodes, strict=True):
            if assign:
                target._alias(source)
            else:
                target._write(transfer(node.cast(target.dtype), target._device))
