"""Attention as one node each way, so that a target can compute it without the matrix of scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from engine.base.dtypes import float32, int32
from engine.base.opcodes import Op
from engine.graph.node import Node


class Attention(NamedTuple):
    """softmax(query · key × scale + bias) · value, where causal drops each key after its query."""

    scale: float
    causal: bool
    backward: bool


def _results(spec: Attention, sources: Sequence[Node], likes: Sequence[Node]) -> list[Node]:
    device = sources[0].device
    node = Node(Op.ATTENTION, tuple(x.detach() for x in sources), spec, (), int32, device)
    return [Node(Op.RESULT, (node,), n, x.shape, x.dtype, device) for n, x in enumerate(likes)]


def attend(operands: Sequence[Node], scale: float, causal: bool) -> list[Node]:
    """The output, and the log of each row's sum of exponentials. Neither has a gradient.

    The operands are a query [batch, heads, queries, features], a key and a value [batch, shared
    heads, keys, features], and perhaps a float32 bias [batch, heads, queries, keys]. None is empty.
    A row with no key gives zeros, and +inf for its log.
    """
    query = operands[0]
    logs = Node(Op.INPUT, (), None, query.shape[:3], float32, query.device)
    return _results(Attention(scale, causal, False), operands, [query, logs])


def attend_backward(
    results: Sequence[Node], gradient: Node, operands: Sequence[Node], scale: float, causal: bool
) -> list[Node]:
    """The gradients of the query, the key and the value, from what `attend` gave and took."""
    return _results(Attention(scale, causal, True), [*results, gradient, *operands], operands[:3])


def attend_pages(query: Node, pages: Node, table: Node, counts: Node) -> Node:
    """Each query of [batch, heads, queries, features] attends to the first tokens of its row.

    `pages` is [pages, shared heads, keys then values, tokens, features], `table` [batch, width] has
    each row's checked page numbers, and `counts` [batch, queries] how many tokens a query sees, at
    most all. No other token has any effect, and a count of 0 gives zeros. It has no gradient.
    """
    return query.detach().derive(Op.PAGED, None, query.shape, pages.detach(), table, counts)
