"""The vision transformer (Dosovitskiy et al., 2021): patches are tokens, after one for the class.
DINOv2 (Oquab et al., 2024) is this model, with a learned scale on each branch."""

from dataclasses import replace

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.activations import ACTIVATIONS
from zoo.models.family import Family
from zoo.models.images.interface import TIMM, DropPath, ImageModel, draw_weights
from zoo.models.images.vit_settings import Dinov2Config, ViTConfig, weight_names


class Attention(nn.Module):
    """timm has one layer for the queries, keys and values, and so one adapter."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.heads, self.dropout, width = config.heads, config.attention_dropout, config.width
        self.parts = ("qkv",) if config.library == TIMM else ("query", "key", "value")
        for name in self.parts:
            self.add_module(name, nn.Linear(width, 3 * width // len(self.parts), config.qkv_bias))
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        found = [self.get_submodule(name)(x) for name in self.parts]
        queries, keys, values = (
            each.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for each in (found if found[1:] else found[0].chunk(3, dim=2))
        )
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)
        return self.output(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.is_gated, self.activation = config.swiglu, ACTIVATIONS[config.activation]
        if config.swiglu:
            self.gate_and_value = nn.Linear(config.width, 2 * config.hidden)
        else:
            self.up = nn.Linear(config.width, config.hidden)
        self.down = nn.Linear(config.hidden, config.width)

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_gated:
            return self.down(self.activation(self.up(x)))
        gate, value = self.gate_and_value(x).chunk(2, dim=2)
        return self.down(F.silu(gate) * value)


class ViTLayer(nn.Module):
    def __init__(self, config: ViTConfig, number: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.attention = Attention(config)
        self.feed_forward_norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.feed_forward = FeedForward(config)
        for name in ("attention_scale", "feed_forward_scale"):
            scale = engine.full((config.width,), float(config.layer_scale))
            self.register_parameter(name, nn.Parameter(scale) if config.layer_scale else None)
        self.dropout = nn.Dropout(config.branch_dropout)
        self.drop_path = DropPath(config.drop_path_at(number))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self._branch(self.attention(self.attention_norm(x)), self.attention_scale)
        y = self.feed_forward(self.feed_forward_norm(x))
        return x + self._branch(y, self.feed_forward_scale)

    def _branch(self, y: Tensor, scale: Tensor | None) -> Tensor:
        return self.drop_path(self.dropout(y if scale is None else y * scale))


class ViT(ImageModel):
    """It takes images of any size: the patches' positions are then resampled."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config)
        width, side = config.width, config.trained_size // config.patch_size
        self.patches = nn.Conv2d(3, width, config.patch_size, config.patch_size)
        self.class_token = nn.Parameter(engine.empty(1, 1, width))
        self.positions = nn.Parameter(engine.empty(1, side * side + config.class_position, width))
        if config.registers:
            self.registers = nn.Parameter(engine.empty(1, config.registers, width))
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(ViTLayer(config, n) for n in range(config.layers))
        self.norm = nn.LayerNorm(width, config.norm_epsilon)
        self._add_head(2 * width if config.image_pooling == "both" else width)
        if config.mask_token:  # These two are only kept for an export.
            self.mask_token = nn.Parameter(engine.empty(1, width), requires_grad=False)
        if config.pooler:
            self.pooler = nn.Linear(width, width)
        draw_weights(self)

    def forward(self, images: Tensor) -> Tensor:
        if not (self.config.classes and self.config.image_pooling == "both"):
            return super().forward(images)
        x = self.norm(self._encode(images))
        return self.fc(engine.cat([x[:, 0], x[:, 1:].mean(1)], dim=1))

    def features(self, images: Tensor) -> Tensor:
        x, first_patch = self._encode(images), 1 + self.config.registers
        is_mean = self.config.image_pooling == "mean"
        return self.norm(x[:, first_patch:].mean(1) if is_mean else x[:, 0])

    def published(self, weights: dict[str, Tensor]) -> tuple[ViTConfig, dict[str, Tensor]]:
        """Only transformers' DINOv2 resamples the positions by itself."""
        config = self.config
        if isinstance(config, Dinov2Config) and config.library != TIMM:
            return config, weights
        side = config.image_size // config.patch_size
        resampled = {"positions": self._resampled(weights["positions"], (side, side))}
        return replace(config, trained_size=config.image_size), weights | resampled

    def _encode(self, images: Tensor) -> Tensor:
        grid = self.patches(images)
        positions = self._resampled(self.positions, (grid.shape[2], grid.shape[3]))
        first: Tensor = self.class_token
        x = grid.flatten(2).transpose(1, 2)
        if self.config.class_position:
            first, positions = first + positions[:, :1], positions[:, 1:]
        if self.config.registers:
            first = engine.cat([first, self.registers], dim=1)
        x = self.dropout(engine.cat([first.expand(len(x), -1, -1), x + positions], dim=1))
        for block in self.blocks:
            x = block(x)
        return x

    def _resampled(self, positions: Tensor, size: tuple[int, int]) -> Tensor:
        side, first = self.config.trained_size // self.config.patch_size, self.config.class_position
        if size == (side, side):
            return positions
        grid = positions[:, int(first) :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        grid = F.interpolate(grid.float(), size, mode="bicubic").to(positions.dtype)
        return engine.cat([positions[:, : int(first)], grid.flatten(2).transpose(1, 2)], dim=1)


# transformers splits a gated layer in two as it loads, so that one gets no adapter.
_ADAPTED = ("blocks.*.attention.*", "blocks.*.up", "blocks.*.down")

FAMILY = Family("ViT", ("vit",), ViTConfig, ViT, weight_names, "vit_(?!.*dinov2).*", _ADAPTED)
DINOV2 = Family("Dinov2", ("dinov2",), Dinov2Config, ViT, weight_names, "vit_.*dinov2", _ADAPTED)
