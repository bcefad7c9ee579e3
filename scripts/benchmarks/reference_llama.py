"""Llama written again in PyTorch, as someone who wants it fast would. Weights have zoo's names."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.models import LlamaConfig


class Linear(nn.Linear):
    """Without a bias, and with an adapter if it is given a rank. Alpha is twice the rank."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.rank = rank
        if rank:
            self.lora_a = nn.Parameter(torch.empty(rank, inputs))
            self.lora_b = nn.Parameter(torch.empty(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y + F.linear(F.linear(x, self.lora_a) * 2, self.lora_b) if self.rank else y


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (first, second), cos, sin = x.chunk(2, dim=-1), cos.to(x.dtype), sin.to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _cast_once(x: Tensor) -> Tensor:
    """Autocast would cast, and keep, a copy for each of the layers that read it."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


class Block(nn.Module):
    def __init__(self, shape: LlamaConfig, rank: int) -> None:
        super().__init__()
        (shared, self.size), width, hidden = shape.key_shape, shape.width, shape.hidden
        self.attention_norm = nn.RMSNorm(width, shape.norm_epsilon)
        self.feed_forward_norm = nn.RMSNorm(width, shape.norm_epsilon)

        def layers(**sizes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict({name: Linear(*size, rank) for name, size in sizes.items()})

        wide, narrow = (width, shape.heads * self.size), (width, shared * self.size)
        self.attention = layers(query=wide, key=narrow, value=narrow, output=wide[::-1])
        self.feed_forward = layers(gate=(width, hidden), up=(width, hidden), down=(hidden, width))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = _cast_once(self.attention_norm(x))
        queries, keys, values = (
            self.attention[name](normed).unflatten(2, (-1, self.size))
            for name in ("query", "key", "value")
        )
        heads = _rotate(queries, cos, sin), _rotate(keys, cos, sin), values
        mixed = F.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in heads), is_causal=True, enable_gqa=True
        )
        x = x + self.attention.output(mixed.transpose(1, 2).flatten(2))
        normed, layers = _cast_once(self.feed_forward_norm(x)), self.feed_forward
        return x + layers.down(F.silu(layers.gate(normed)) * layers.up(normed))


class Llama(nn.Module):
    """The head is the embedding. `weight` gives each parameter by its name, on its device."""

    def __init__(self, shape: LlamaConfig, rank: int, weight: Callable[[str], Tensor]) -> None:
        super().__init__()
        with torch.device("meta"):
            self.embedding = nn.Embedding(shape.vocabulary, shape.width)
            self.blocks = nn.ModuleList(Block(shape, rank) for _ in range(shape.layers))
            self.norm = nn.RMSNorm(shape.width, shape.norm_epsilon)
        self.load_state_dict({name: weight(name) for name in self.state_dict()}, assign=True)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(not rank or ".lora_" in name)
        angles = torch.arange(shape.context)[:, None, None] * torch.tensor(
            shape.ropes[0].frequencies()
        )
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.loss(x, targets)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(self.norm(x), self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def compile_parts(self) -> None:
        """As torchtitan does: the blocks share one compiled graph, which saves minutes."""
        for block in self.blocks:
            block.compile(dynamic=False)
        self.loss = torch.compile(self.loss, dynamic=False)
