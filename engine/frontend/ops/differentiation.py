"""Backward passes as users ask for them: of tensors, with their seeds checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from engine.base.errors import GradientError
from engine.frontend.backward import accumulate, gradients
from engine.frontend.cell import Cell
from engine.frontend.ops.operands import fitted, unwrap, wrap
from engine.graph.node import Node

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Cell) else list(tensors)


def _tracked(tensors: Sequence[Tensor], role: str) -> list[Node]:
    nodes = [unwrap(tensor) for tensor in tensors]
    if not nodes:
        raise GradientError(f"there must be at least one {role}")
    for position, node in enumerate(nodes):
        if not node.requires_grad:
            raise GradientError(
                f"{role} {position} does not require grad; compute it outside no_grad, "
                "from a tensor with requires_grad=True"
            )
    return nodes


def _seed(root: Node, given: Tensor | None) -> Node:
    if given is None:
        if root.numel != 1:
            raise GradientError(
                f"an output of shape {list(root.shape)} is no single number; "
                "reduce it, as with .sum(), or pass its gradient"
            )
        return root.full_like(1)
    if unwrap(given).shape != root.shape:
        raise GradientError(
            f"an output of shape {list(root.shape)} got a gradient of shape {list(given._shape)}"
        )
    return fitted(given, root.shape, root.dtype, root.device)


def _roots_and_seeds(outputs: Any, given: Any) -> tuple[list[Node], list[Node]]:
    roots = _tracked(_listed(outputs), "output")
    seeds = [None] * len(roots) if given is None else _listed(given)
    if len(seeds) != len(roots):
        raise GradientError(f"{len(roots)} outputs need as many gradients, but got {len(seeds)}")
    return roots, [_seed(*pair) for pair in zip(roots, seeds, strict=True)]


def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensor | Sequence[Tensor] | None = None,
) -> None:
    """Add to each leaf's `.grad`. Unless `retain_graph`, the tensors then give up their history."""
    only = None if inputs is None else _listed(inputs)
    if only is not None:
        _tracked(only, "input")
    retain = create_graph if retain_graph is None else retain_graph
    accumulate(*_roots_and_seeds(tensors, grad_tensors), create_graph, retain, wrap, only)
    if not retain:
        for root in tensors if isinstance(tensors, Sequence) else [tensors]:
            root._release_history()


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of the outputs with respect to each input. No `.grad` changes."""
    targets = _tracked(_listed(inputs), "input")
    retain = create_graph if retain_graph is None else retain_graph
    found = gradients(*_roots_and_seeds(outputs, grad_outputs), targets, create_graph, retain)
    for position, target in enumerate(targets):
        if materialize_grads:
            found.setdefault(target, target.full_like(0))
        elif target not in found and not allow_unused:
            raise GradientError(
                f"the outputs do not depend on input {position}; pass allow_unused=True to get None"
            )
    return tuple(wrap(found[target]) if target in found else None for target in targets)
