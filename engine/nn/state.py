"""Loading a state dict into a module's tensors: check everything first, then copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from engine.autograd import no_grad
from engine.base.errors import ShapeError
from engine.base.placement import no_values
from engine.frontend.history import detached
from engine.frontend.tensor import Tensor
from engine.graph.primitives import transfer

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


def load(
    owner: str,
    targets: Mapping[str, Tensor],
    values: Mapping[str, Tensor],
    strict: bool,
    assign: bool,
) -> IncompatibleKeys:
    found = {key: target for key, target in targets.items() if key in values}
    loaded = {id(target) for target in found.values()}
    keys = IncompatibleKeys(
        [key for key, target in targets.items() if id(target) not in loaded],
        [key for key in values if key not in targets],
    )
    faults = {
        "Missing": keys.missing_keys if strict else [],
        "Unexpected": keys.unexpected_keys if strict else [],
        "Unfit": [text for key in found if (text := _misfit(key, found[key], values[key]))],
    }
    if any(faults.values()):
        lines = [f"\n  {kind}: {_listed(items)}" for kind, items in faults.items() if items]
        raise ShapeError(
            f"the state does not fit this {owner}:{''.join(lines)}\n"
            "Check that it was saved from the same model; strict=False skips keys that differ"
        )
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
    return keys
