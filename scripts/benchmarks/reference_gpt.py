"""GPT-2 and its training step written again in PyTorch, as someone who wants it fast would.

It shares no arithmetic with zoo, so the tests use it as an oracle too. Weights have the same names.
"""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.reference import TORCH_DTYPES
from zoo.config.schema import Config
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


class GPTReference:
    """With flash attention, autocast, clipping over all gradients at once, and fused AdamW."""

    def __init__(
        self, shape: GPT2Config, config: Config, weights: Mapping[str, np.ndarray], compiled: bool
    ) -> None:
        self._train, self._device = config.train, torch.device(config.train.device)
        self.model = GPT2(shape).to(self._device)
        self.model.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})
        self._loss = torch.compile(self.model, dynamic=False) if compiled else self.model
        parameters = list(self.model.parameters())
        groups = [
            {"params": [each for each in parameters if each.ndim > 1]},
            {"params": [each for each in parameters if each.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, **config.optimizer["all"].arguments, fused=True)
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=config.train.dtype == "fp16")

    def step(self, tokens: Tensor, targets: Tensor) -> Tensor:
        dtype = TORCH_DTYPES[self._train.dtype]
        with torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32):
            loss = self._loss(tokens, targets)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), self._train.clip_norm, foreach=True)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.model.zero_grad()
        return loss.detach()
