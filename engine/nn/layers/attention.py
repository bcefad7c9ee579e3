"""Multi-head attention with its projections."""

from __future__ import annotations

from typing import Any

from engine.base.dtypes import DType
from engine.base.errors import ShapeError
from engine.frontend.attributes import DeviceLike
from engine.frontend.ops.creation import empty
from engine.frontend.ops.joining import cat
from engine.frontend.tensor import Tensor
from engine.nn import functional as F
from engine.nn import init
from engine.nn.functional.dropouts import check_probability
from engine.nn.functional.multihead import attend_heads, joint_mask
from engine.nn.layers.dense import Linear
from engine.nn.module import Module
from engine.nn.parameter import Parameter


class MultiheadAttention(Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        check_probability(dropout)
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ShapeError(
                f"embed_dim, {embed_dim}, must be a multiple of num_heads, {num_heads}"
            )
        self.embed_dim, self.kdim, self.vdim = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.num_heads, self.head_dim = num_heads, embed_dim // num_heads
        self.dropout, self.batch_first, self.add_zero_attn = dropout, batch_first, add_zero_attn
        joined = self.kdim == self.vdim == embed_dim
        for name, wanted, shape in [
            ("in_proj_weight", joined, [3 * embed_dim, embed_dim]),
            ("q_proj_weight", not joined, [embed_dim, embed_dim]),
            ("k_proj_weight", not joined, [embed_dim, self.kdim]),
            ("v_proj_weight", not joined, [embed_dim, self.vdim]),
            ("in_proj_bias", bias, [3 * embed_dim]),
            ("bias_k", add_bias_kv, [1, 1, embed_dim]),
            ("bias_v", add_bias_kv, [1, 1, embed_dim]),
        ]:
            made = Parameter(empty(shape, device=device, dtype=dtype)) if wanted else None
            self.register_parameter(name, made)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            {1: init.zeros_, 2: init.xavier_uniform_, 3: init.xavier_normal_}[parameter.ndim](
                parameter
            )
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Any]:
        """With `need_weights=False` and no dropout, memory is linear in the length."""
        self._check(query, key, value)
        if is_causal and attn_mask is None:
            raise ShapeError(
                "is_causal only says that attn_mask is causal, so give the mask too; "
                "nn.Transformer.generate_square_subsequent_mask makes one"
            )
        batched = query.ndim == 3
        q, k, v = (self._batch_first(x) for x in self._projected(query, key, value))
        if key_padding_mask is not None and not batched:
            key_padding_mask = key_padding_mask[None]
        added = (self.bias_k is not None) + self.add_zero_attn
        causal = is_causal and key_padding_mask is None and not (need_weights or added)
        scores = (len(q), self.num_heads, q.shape[1], k.shape[1])
        mask = joint_mask(None if causal else attn_mask, key_padding_mask, scores, query.dtype)
        if added:
            k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
            mask = None if mask is None else F.pad(mask, (0, added))
        heads = [x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in (q, k, v)]
        chance = self.dropout if self.training else 0.0
        mixed, weights = attend_heads(heads, mask, chance, causal, need_weights)
        mixed = mixed.transpose(1, 2).flatten(2)
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        return self.out_proj(self._batch_first(mixed) if batched else mixed[0]), weights

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        given, batch = (query, key, value), 0 if self.batch_first else 1
        widths = [self.embed_dim, self.kdim, self.vdim]
        if not (
            query.ndim == key.ndim in (2, 3)
            and key.shape[:-1] == value.shape[:-1]
            and [x.shape[-1] for x in given] == widths
            and (query.ndim == 2 or query.shape[batch] == key.shape[batch])
        ):
            leading = "batch, length" if self.batch_first else "length, batch"
            raise ShapeError(
                f"with batch_first={self.batch_first}, the query, key and value must be "
                f"[{leading}, features] or [length, features], with {widths} features, "
                f"but their shapes are {[list(x.shape) for x in given]}"
            )

    def _batch_first(self, x: Tensor) -> Tensor:
        """Of three dimensions, it is its own inverse."""
        return x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        joined, bias = self.in_proj_weight, self.in_proj_bias
        if joined is not None and query is key is value:
            return list(F.linear(query, joined, bias).chunk(3, -1))
        apart = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = apart if joined is None else joined.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        return list(map(F.linear, (query, key, value), weights, biases))

    def _extended(self, x: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            x = cat([x, learned.to(x.dtype).expand(len(x), 1, -1)], 1)
        return F.pad(x, (0, 0, 0, int(self.add_zero_attn)))
