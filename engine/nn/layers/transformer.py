"""The transformer's layers, their stacks, and the whole encoder and decoder."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

from engine.base.dtypes import DType
from engine.frontend.attributes import DeviceLike
from engine.frontend.modes import modes
from engine.frontend.ops.creation import full
from engine.frontend.tensor import Tensor
from engine.nn import functional as F
from engine.nn import init
from engine.nn.containers import ModuleList
from engine.nn.functional.operands import one_of
from engine.nn.layers.activations import GELU, ReLU
from engine.nn.layers.attention import MultiheadAttention
from engine.nn.layers.dense import Linear
from engine.nn.layers.dropouts import Dropout
from engine.nn.layers.norms import LayerNorm
from engine.nn.module import Module

Function = Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, Function] = {"relu": F.relu, "gelu": F.gelu}


class _Layer(Module):
    """Attentions and then a feed-forward block. Block n has `norm{n}` and `dropout{n}`."""

    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            layer = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **common)
            self.add_module(name, layer)
        self.linear1 = Linear(d_model, dim_feedforward, **common)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **common)
        blocks = range(1, len(self._attentions) + 2)
        for block in blocks:
            self.add_module(f"norm{block}", LayerNorm(d_model, layer_norm_eps, **common))
        for block in blocks:
            self.add_module(f"dropout{block}", Dropout(dropout))
        if isinstance(activation, str):
            one_of(activation, _ACTIVATIONS, "activation")
            activation = _ACTIVATIONS[activation]
        self.norm_first, self.activation = norm_first, activation

    def _blocks(self, x: Tensor, *attentions: Function) -> Tensor:
        for block, change in enumerate([*attentions, self._feed_forward], 1):
            norm, drop = getattr(self, f"norm{block}"), getattr(self, f"dropout{block}")
            x = x + drop(change(norm(x))) if self.norm_first else norm(x + drop(change(x)))
        return x

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _attending(
    layer: Module, memory: Tensor | None, mask: Tensor | None, padding: Tensor | None, causal: bool
) -> Function:
    """Attention to the memory, or without one to the sequence itself."""

    def attend(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        return layer(x, source, source, padding, False, mask, is_causal=causal)[0]

    return attend


class TransformerEncoderLayer(_Layer):
    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        own = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        return self._blocks(src, own)


class TransformerDecoderLayer(_Layer):
    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        own = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        masks = memory_mask, memory_key_padding_mask, memory_is_causal
        return self._blocks(tgt, own, _attending(self.multihead_attn, memory, *masks))


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        self.layers = ModuleList([copy.deepcopy(layer) for _ in range(num_layers)])
        self.num_layers, self.norm = num_layers, norm


def _is_nestable(layer: Module) -> bool:
    """Whether PyTorch infers with nested tensors, which leave zeros where a row ends in padding."""
    if not isinstance(layer, TransformerEncoderLayer) or layer.norm_first:
        return False
    attention, activation = layer.self_attn, layer.activation
    is_usual = activation in _ACTIVATIONS.values() or isinstance(activation, ReLU | GELU)
    has_bias = attention.in_proj_bias is not None
    return is_usual and has_bias and attention.batch_first and attention.num_heads % 2 == 0


class TransformerEncoder(_Stack):
    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
        self.use_nested_tensor = enable_nested_tensor and _is_nestable(encoder_layer)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding, x = src_key_padding_mask, src
        for layer in self.layers:
            x = layer(x, src_mask=mask, src_key_padding_mask=padding, is_causal=bool(is_causal))
        is_plain = mask is None and x.ndim == 3 and "cuda" not in dict(modes.autocast)
        is_inference = not (self.layers[0].training or x.requires_grad)
        if self.use_nested_tensor and padding is not None and is_plain and is_inference:
            padding = padding != 0
            is_trailing = (padding[:, :-1] <= padding[:, 1:]).all()
            x = x.masked_fill((padding & is_trailing)[..., None], 0)
        return x if self.norm is None else self.norm(x)


class TransformerDecoder(_Stack):
    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        for layer in self.layers:
            tgt = layer(
                tgt,
                memory,
                tgt_mask=tgt_mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=tgt_key_padding_mask,
                memory_key_padding_mask=memory_key_padding_mask,
                tgt_is_causal=bool(tgt_is_causal),
                memory_is_causal=memory_is_causal,
            )
        return tgt if self.norm is None else self.norm(tgt)


class Transformer(Module):
    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = F.relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        sizes = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}

        def stacked(kind: Callable[..., Module], layer: type[_Layer], count: int) -> Module:
            norm = LayerNorm(d_model, layer_norm_eps, **common)
            return kind(layer(*sizes, batch_first, norm_first, **common), count, norm)

        if custom_encoder is None:
            custom_encoder = stacked(
                TransformerEncoder, TransformerEncoderLayer, num_encoder_layers
            )
        if custom_decoder is None:
            custom_decoder = stacked(
                TransformerDecoder, TransformerDecoderLayer, num_decoder_layers
            )
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: DeviceLike = None, dtype: DType | None = None
    ) -> Tensor:
        """Minus infinity above the diagonal, and zero elsewhere."""
        return full((sz, sz), -math.inf, device=device, dtype=dtype).triu(1)
