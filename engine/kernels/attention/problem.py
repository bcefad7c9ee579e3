"""What a target's attention kernels are given: the operands, the scores and the mask."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from engine.base.dtypes import float32
from engine.base.opcodes import Op
from engine.graph.movement import reshape, take
from engine.graph.node import Node
from engine.graph.primitives import reduce
from engine.ir.program import Value

MAX_FEATURES = 256
HEADS_SECOND = (0, 2, 1, 3)  # results lie as [batch, position, head, feature], as models use them


@dataclass(frozen=True, eq=False)
class Problem:
    """See `graph.attention.attend`. The dtype is float32, float16 or bfloat16.

    Query head h uses the shared head h // group. A score is query · key × scale + bias, or -inf
    past `last_key`. The bias is -inf where a key is masked; pass it to the launcher as a formula.
    """

    query: Node
    key: Node
    value: Node
    bias: Node | None
    scale: float
    causal: bool

    @property
    def batch(self) -> int:
        return self.query.shape[0]

    @property
    def heads(self) -> int:
        return self.query.shape[1]

    @property
    def shared_heads(self) -> int:
        return self.key.shape[1]

    @property
    def group(self) -> int:
        return self.heads // self.shared_heads

    @property
    def queries(self) -> int:
        return self.query.shape[2]

    @property
    def keys(self) -> int:
        return self.key.shape[2]

    @property
    def features(self) -> int:
        return self.query.shape[3]

    def last_key(self, query: Value) -> Value:
        """The last that a query sees. It never falls as the query rises."""
        last = query.builder.const(self.keys - 1, query.dtype)
        return query.builder.minimum(query, last) if self.causal else last

    def first_query(self, key: Value) -> Value:
        """The first that sees a key. It never falls as the key rises."""
        return key if self.causal else key.builder.const(0, key.dtype)

    def hides_keys(self, step: int) -> bool:
        """Whether a walk over the keys, so many at a time, meets any past a query's last."""
        return self.causal or self.keys % step != 0

    def padded_bias(self, queries: int, keys: int) -> Node | None:
        return self.bias and take(take(self.bias, 2, 0, queries), 3, 0, keys)

    def flops(self, products: int) -> int:
        """The forward pass has 2 products, and the backward pass 5."""
        return products * self.query.numel * self.keys * (1 if self.causal else 2)


class Saved(NamedTuple):
    output: Node
    logs: Node  # float32 [batch, heads, queries]; +inf for a row with no key
    gradient: Node  # of the output

    def dots(self) -> Node:
        """Each row's output · gradient, in the shape of `logs`."""
        products = self.output.cast(float32) * self.gradient.cast(float32)
        return reshape(reduce(products, Op.ADD, [3]), self.logs.shape)
