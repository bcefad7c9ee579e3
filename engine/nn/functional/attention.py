"""Scaled dot-product attention, as a node whose algorithm the target chooses."""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.base.dtypes import DType, bool_, int64, widened
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.ops.generator import default_generator
from engine.frontend.ops.operands import broadcast_shapes, unwrap, wrap
from engine.frontend.ops.precision import lower_precision
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.frontend.tracing import scalar_node
from engine.graph import unfused_attention
from engine.graph.attention import (
    Operands,
    Saved,
    Scores,
    attend,
    attend_backward,
    document_bounds,
    with_sinks,
)
from engine.graph.gradients import differentiate
from engine.graph.movement import expand, reshape
from engine.graph.node import Node, Shape, const, grad_mode, same_device, where
from engine.graph.primitives import call
from engine.graph.threefry import words_at
from engine.nn.functional.dense import integer_indices
from engine.nn.functional.dropouts import check_probability
from engine.nn.functional.operands import floating, wide

_NAME = "scaled_dot_product_attention"


def described(
    features: int, scale: float | None, window: int | None, softcap: float | None
) -> Scores:
    if window is not None and not (hasattr(window, "__index__") and window >= 1):
        raise ShapeError(f"window is {window!r}; give a whole number of keys, 1 or more, or None")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ShapeError(f"softcap is {softcap!r}; give a finite number above 0, or None")
    scale = max(features, 1) ** -0.5 if scale is None else float(scale)
    return Scores(scale, window=window and int(window), cap=softcap and float(softcap))


def sink_scores(sinks: Tensor, heads: int, dtype: DType) -> Node:
    if (node := floating(sinks, "sinks")).shape != (heads,):
        raise ShapeError(
            f"sinks has shape {list(node.shape)}; give one for each of the query's {heads} heads"
        )
    return node.cast(dtype)


def _four_dimensional(x: Node) -> Node:
    return reshape(x, (math.prod(x.shape[:-3]), *(1, *x.shape)[-3:]))


def _batch_shape(operands: Sequence[Node], grouped: bool) -> tuple[Shape, Shape]:
    """The leading sizes of the query, and those of the key and the value."""
    query, key, value = operands
    error = ShapeError(
        f"{_NAME} expects a query [..., L, E], a key [..., S, E] and a value [..., S, V] of one "
        f"dtype, but got {', '.join(f'{x.dtype} {list(x.shape)}' for x in (query, key, value))}"
    )
    if min(query.ndim, key.ndim, value.ndim) < 2 or not query.dtype is key.dtype is value.dtype:
        raise error
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise error
    shared = broadcast_shapes(key.shape[:-2], value.shape[:-2])
    if not grouped:
        return (shape := broadcast_shapes(query.shape[:-2], shared)), shape
    if query.ndim < 3 or not shared or not shared[-1] or query.shape[-3] % shared[-1]:
        raise ShapeError(
            "enable_gqa expects [..., heads, length, features] with the query's heads a multiple "
            f"of the others', but got {list(query.shape)} and {list(key.shape)}"
        )
    batch = broadcast_shapes(query.shape[:-3], shared[:-1])
    return (*batch, query.shape[-3]), (*batch, shared[-1])


def _bias(attn_mask: Tensor, shape: Shape, dtype: DType) -> Node:
    """The mask as numbers to add to the scores."""
    mask = unwrap(attn_mask)
    if mask.dtype is bool_:
        return expand(where(mask, const(0, mask.shape, dtype, mask.device), -math.inf), shape)
    if not mask.dtype.is_floating_point:
        raise ShapeError(f"attn_mask is {mask.dtype}; use bool (True attends) or floats to add")
    return expand(mask.cast(dtype), shape)


def _documents(documents: Tensor, shape: Shape, pairs: Shape) -> Node:
    """`shape` has the query's sizes before its heads."""
    numbers, length = integer_indices(documents, "documents"), pairs[2]
    if pairs[3] != length or numbers.shape not in ((length,), (1, length), (*shape, length)):
        raise ShapeError(
            f"documents has shape {list(numbers.shape)}, for {length} queries and {pairs[3]} keys; "
            f"it needs as many keys as queries, and the shape {[*shape, length]} or {[length]}"
        )
    rows = reshape(numbers, (math.prod(numbers.shape[:-1]), length))
    return expand(document_bounds(rows), (pairs[0], 2, length))


def _dropout(p: float, pairs: Shape, dtype: DType, device: str) -> Node:
    """The factor of each weight, as a formula that is cheap enough to compute in every pass.

    Each query and each key of each head draws an odd 32-bit word. A pair's product is uniform, and
    its leading bits are as good as independent of the other pairs' (multiply-shift hashing).
    """
    key, (batch, heads, queries, keys) = (
        scalar_node(default_generator.next_key, int64, device),
        pairs,
    )
    rows = reshape(words_at(key, (batch, heads, queries))[0], (batch, heads, queries, 1))
    columns = reshape(words_at(key, (batch, heads, keys))[1], (batch, heads, 1, keys))
    first, second = (expand((words | 1).copy(), pairs) for words in (rows, columns))
    kept = first * second >= min(round(p * 2**32), 2**32 - 1)
    return where(kept, const(1 / (1 - p) if p < 1 else 0, pairs, dtype, device), 0)


def _attention(scores: Scores, operands: Operands, sinks: Node | None) -> Node:
    """`sinks` is [batch, heads, queries]."""
    results, sink_weights = attend(scores, operands), None
    if sinks:
        results, sink_weights = with_sinks(results, sinks.detach())
    optional = {"bias": operands.bias, "sinks": sinks}
    inputs = dict(
        zip(Operands._fields, (operands.query, operands.key, operands.value), strict=False)
    )
    inputs |= {name: x for name, x in optional.items() if x and x.requires_grad}

    def backward(gradients: list[Node | None]) -> Sequence[Node | None]:
        (gradient,) = gradients
        assert gradient
        if grad_mode.enabled:
            return _differentiable_gradients(scores, operands, sinks, inputs, gradient)
        saved = Saved(gradient, *results)
        found = attend_backward(scores, operands, saved, "bias" in inputs)
        found += [-sink_weights * saved.dots()] if sink_weights and "sinks" in inputs else []
        return [g.cast(x.dtype) for g, x in zip(found, inputs.values(), strict=True)]

    return call("attention", list(inputs.values()), [results.output], backward)[0]


def _differentiable_gradients(
    scores: Scores, operands: Operands, sinks: Node | None, inputs: dict[str, Node], gradient: Node
) -> list[Node | None]:
    """For a higher order. Aliases keep the paths apart where the inputs are one tensor."""
    aliases = {name: x.derive(Op.RESHAPE, None, x.shape) for name, x in inputs.items()}
    widely = {name: wide(x) for name, x in aliases.items()}
    sinks = widely.pop("sinks", sinks)
    results = unfused_attention.attend(scores, operands._replace(**widely))
    output = with_sinks(results, sinks)[0].output if sinks else results.output
    found = differentiate([output.cast(gradient.dtype)], [gradient], aliases.values())
    return [found.get(alias) for alias in aliases.values()]


@recorded
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    """PyTorch's, and four more options. All of them combine, in memory linear in the length.

    A query sees only the keys that are less than `window` positions away. `softcap` makes a score
    into softcap × tanh(score / softcap), before the mask is added. `sinks` [heads] adds a score
    with no value to each softmax. `documents` [batch, length] holds integers, and each run of equal
    ones attends only to itself.
    """
    nodes = lower_precision(*(floating(x, _NAME) for x in (query, key, value)))
    check_probability(dropout_p)
    shape, shared = _batch_shape(nodes, enable_gqa)
    operands = Operands(
        *(
            _four_dimensional(expand(x, (*leading, *x.shape[-2:])))
            for x, leading in zip(nodes, (shape, shared, shared), strict=True)
        )
    )
    pairs, dtype = operands.pairs, widened(nodes[0].dtype)
    scores = described(nodes[0].shape[-1], scale, window, softcap)._replace(causal=bool(is_causal))
    if scores.window and scores.window >= max(pairs[2:]):
        scores = scores._replace(window=None)
    if attn_mask is not None:
        bias = _bias(attn_mask, (*shape, *pairs[2:]), dtype)
        operands = operands._replace(bias=_four_dimensional(bias))
        scores = scores._replace(keeps_peaks=attn_mask.dtype is not bool_)
    if documents is not None:
        operands = operands._replace(documents=_documents(documents, shape[:-1], pairs))
    if dropout_p:
        operands = operands._replace(factors=_dropout(dropout_p, pairs, dtype, nodes[0].device))
    extra = None
    if sinks is not None:
        extra = expand(reshape(sink_scores(sinks, pairs[1], dtype), (1, pairs[1], 1)), pairs[:3])
    same_device(*(x for x in (*operands, extra) if x))
    y = _attention(scores, operands, extra)
    return wrap(reshape(y, (*shape, *y.shape[2:])))
