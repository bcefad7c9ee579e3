"""Models of many kinds, as PyTorch's users write them. Each maps a batch to logits [rows, classes].

Each function takes the library, `torch` or `engine`, so both run the very same code.
"""

import math
from types import ModuleType
from typing import Any

CLASSES, TOKENS, ITEMS = 100, 8192, 1_000_000


def encoder(torch: ModuleType, width: int = 512, heads: int = 8, layers: int = 4) -> Any:
    """The stock layers with their default dropout, on tokens [batch, time] padded with 0."""
    nn = torch.nn

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(TOKENS, width)
            layer = nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True)
            self.layers = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
            self.head = nn.Linear(width, CLASSES)

        def forward(self, tokens):
            x = self.layers(self.embedding(tokens), src_key_padding_mask=tokens == 0)
            return self.head(x.mean(1))

    return Encoder()


def recommender(torch: ModuleType, fields: int = 26, width: int = 64) -> Any:
    """From ids [batch, fields], by the products of every pair of their embeddings."""
    nn = torch.nn

    class Recommender(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(ITEMS, width)
            self.top = nn.Sequential(nn.Linear(fields**2, 512), nn.ReLU(), nn.Linear(512, CLASSES))

        def forward(self, ids):
            x = self.table(ids)
            return self.top(torch.bmm(x, x.transpose(1, 2)).flatten(1) / width)

    return Recommender()


def shifted_windows(torch: ModuleType, width: int = 96, heads: int = 3, size: int = 7) -> Any:
    """Attention within windows of patches, with a learned bias, on images of 224×224."""
    nn, cells = torch.nn, size * size

    class Block(nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.shift, self.norm = shift, nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.bias = nn.Parameter(torch.zeros(heads, cells, cells))
            self.mlp = mlp(nn, width)

        def forward(self, x):
            batch, count = len(x), x.shape[1] // size
            y = self.norm(x).roll((-self.shift, -self.shift), (1, 2))
            y = y.view(batch, count, size, count, size, width).transpose(2, 3)
            q, k, v = (
                self.qkv(y).reshape(-1, cells, 3, heads, width // heads).permute(2, 0, 3, 1, 4)
            )
            scores = q @ k.transpose(-2, -1) / math.sqrt(width // heads) + self.bias
            y = (scores.softmax(-1) @ v).transpose(1, 2)
            y = y.reshape(batch, count, count, size, size, width).transpose(2, 3).reshape(x.shape)
            x = x + self.out(y).roll((self.shift, self.shift), (1, 2))
            return x + self.mlp(x)

    return _on_patches(torch, width, [Block(n % 2 * (size // 2)) for n in range(4)])


def depthwise(torch: ModuleType, width: int = 96) -> Any:
    """Filters of 7×7 between layer norms, on images."""
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.filter = nn.Conv2d(width, width, 7, padding=3, groups=width)
            self.mlp, self.scale = mlp(nn, width), nn.Parameter(torch.full((width,), 0.1))

        def forward(self, x):
            y = self.filter(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            return x + self.scale * self.mlp(y)

    return _on_patches(torch, width, [Block() for _ in range(4)])


def decoder(torch: ModuleType, width: int = 1024, heads: int = 16, layers: int = 4) -> Any:
    """Its attention, norms and rotary angles are written out. It gives each token's logits."""
    nn, features = torch.nn, width // heads

    def normal(x):
        return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)

    def rotated(x, angles):
        first, second = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, 6 * width), nn.Linear(3 * width, width)

        def forward(self, x, angles, future):
            q, k, v = self.qkv(normal(x)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            scores = rotated(q, angles) @ rotated(k, angles).transpose(-2, -1) / features**0.5
            weights = scores.masked_fill(future, -math.inf).softmax(-1)
            x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
            gate, value = self.up(normal(x)).chunk(2, -1)
            return x + self.down(nn.functional.silu(gate) * value)

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(TOKENS, width), nn.Linear(width, CLASSES)
            self.blocks = nn.ModuleList(Block() for _ in range(layers))
            self.register_buffer("rates", 1e4 ** -torch.linspace(0, 1, features // 2))

        def forward(self, tokens):
            x, times = self.embedding(tokens), torch.arange(tokens.shape[1], device=tokens.device)
            for block in self.blocks:
                x = block(x, times[:, None] * self.rates, times[:, None] < times)
            return self.head(normal(x)).flatten(0, 1)

    return Decoder()


def unet(torch: ModuleType, width: int = 64) -> Any:
    """A denoiser's body, with group norms and skip connections, on images of 64×64."""
    nn = torch.nn

    class Residual(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.skip = nn.Conv2d(inputs, outputs, 1)
            self.body = nn.Sequential(
                *(nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)),
                *(nn.GroupNorm(8, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1)),
            )

        def forward(self, x):
            return self.skip(x) + self.body(x)

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = nn.Conv2d(3, width, 3, padding=1), nn.Linear(width, CLASSES)
            self.down = nn.ModuleList(Residual(width << n, 2 * width << n) for n in range(2))
            self.middle = Residual(4 * width, 4 * width)
            self.up = nn.ModuleList(Residual(4 * width << n, width << n) for n in (1, 0))

        def forward(self, images):
            x, skips = self.stem(images), []
            for block in self.down:
                skips.append(block(x))
                x = nn.functional.avg_pool2d(skips[-1], 2)
            x = self.middle(x)
            for block in self.up:
                x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
            return self.head(x.mean((2, 3)))

    return UNet()


def sound(torch: ModuleType, width: int = 128) -> Any:
    """Strided and dilated convolutions, on samples [batch, 1, time]."""
    nn = torch.nn
    layers = [nn.Conv1d(1, width, 10, 5)]
    for n in range(6):
        layers += [nn.BatchNorm1d(width), nn.GELU()]
        layers += [nn.Conv1d(width, width, 3, 1 + n % 2, dilation=1 + n % 3)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def mlp(nn: ModuleType, width: int) -> Any:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    )


def _on_patches(torch: ModuleType, width: int, blocks: list[Any]) -> Any:
    """The blocks see [batch, height, width, channels]."""
    nn = torch.nn

    class OnPatches(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches, self.head = nn.Conv2d(3, width, 4, 4), nn.Linear(width, CLASSES)
            self.blocks = nn.Sequential(*blocks)

        def forward(self, images):
            return self.head(self.blocks(self.patches(images).permute(0, 2, 3, 1)).mean((1, 2)))

    return OnPatches()
