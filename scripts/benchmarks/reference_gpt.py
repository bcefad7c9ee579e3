"""GPT-2 written again in PyTorch, as someone who wants it fast would.

It shares no arithmetic with zoo, so the tests use it as an oracle too. Weights have the same names.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from zoo.models import GPT2Config


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.ModuleDict(
            {"query_key_value": nn.Linear(width, 3 * width), "output": nn.Linear(width, width)}
        )
        self.feed_forward = nn.ModuleDict(
            {"up": nn.Linear(width, 4 * width), "down": nn.Linear(4 * width, width)}
        )

    def forward(self, x: Tensor) -> Tensor:
        projected = self.attention.query_key_value(self.attention_norm(x)).chunk(3, dim=2)
        heads = [each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in projected]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.attention.output(mixed.transpose(1, 2).flatten(2))
        hidden = F.gelu(self.feed_forward.up(self.feed_forward_norm(x)), approximate="tanh")
        return x + self.feed_forward.down(hidden)


class GPT2(nn.Module):
    def __init__(self, shape: GPT2Config) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.position_embedding = nn.Embedding(shape.context, shape.width)
        self.blocks = nn.Sequential(*(Block(shape.width, shape.heads) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The mean loss. It is part of the module so that torch.compile can fuse it."""
        x = self.embedding(tokens) + self.position_embedding.weight[: tokens.shape[1]]
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
