"""Multi-head attention with its projections."""

from __future__ import annotations

from typing import Any

from engine.base.dtypes import DType
from engine.base.errors import ShapeError
from engine.frontend.attributes import DeviceLike
from engine.frontend.ops.creation import empty
from engine.frontend.tensor import Tensor
from engine.nn import init
from engine.nn.functional.dropouts import check_probability
from engine.nn.functional.multihead import multi_head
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
        apart = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        mixed, weights = multi_head(
            *(query, key, value, self.in_proj_weight, *apart, self.in_proj_bias),
            *(self.bias_k, self.bias_v, key_padding_mask, attn_mask),
            heads=self.num_heads,
            batch_first=self.batch_first,
            add_zero=self.add_zero_attn,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=is_causal,
            weighed=need_weights,
            averaged=average_attn_weights,
        )
        return self.out_proj(mixed), weights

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
