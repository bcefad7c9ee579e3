"""Published architectures from outside the zoo, as a PyTorch user would write them.

Each function takes the library, `torch` or `engine`, so both run the very same code.
"""

from types import ModuleType
from typing import Any

from benchmarks.varied_models import CLASSES, TOKENS, mlp

# MobileNetV2's stages: the expansion, the channels, the blocks and the first block's stride.
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def vision_transformer(
    torch: ModuleType, width: int = 384, heads: int = 6, layers: int = 12
) -> Any:
    """ViT-S, for 224×224 images in patches of 16×16."""
    nn = torch.nn

    class VisionTransformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches = nn.Conv2d(3, width, 16, stride=16)
            self.token = nn.Parameter(torch.zeros(1, 1, width))
            self.positions = nn.Parameter(0.02 * torch.randn(1, 14 * 14 + 1, width))
            layer = nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            self.encoder = nn.TransformerEncoder(
                layer, layers, nn.LayerNorm(width), enable_nested_tensor=False
            )
            self.head = nn.Linear(width, CLASSES)

        def forward(self, images):
            x = self.patches(images).flatten(2).transpose(1, 2)
            x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1) + self.positions
            return self.head(self.encoder(x)[:, 0])

    return VisionTransformer()


def mobilenet(torch: ModuleType) -> Any:
    """MobileNetV2, without the dropout before its last layer, so that losses can be compared."""
    nn = torch.nn

    def convolution(inputs, outputs, size=1, stride=1, groups=1):
        return [
            nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
            nn.BatchNorm2d(outputs),
        ]

    class InvertedResidual(nn.Module):
        def __init__(self, inputs, outputs, stride, expansion):
            super().__init__()
            hidden = inputs * expansion
            self.residual = stride == 1 and inputs == outputs
            self.layers = nn.Sequential(
                *([*convolution(inputs, hidden), nn.ReLU6(inplace=True)] if expansion > 1 else []),
                *convolution(hidden, hidden, 3, stride, groups=hidden),
                nn.ReLU6(inplace=True),
                *convolution(hidden, outputs),
            )

        def forward(self, x):
            return x + self.layers(x) if self.residual else self.layers(x)

    layers, inputs = [*convolution(3, 32, 3, 2), nn.ReLU6(inplace=True)], 32
    for expansion, outputs, blocks, stride in STAGES:
        for block in range(blocks):
            layers.append(InvertedResidual(inputs, outputs, 1 if block else stride, expansion))
            inputs = outputs
    layers += [*convolution(inputs, 1280), nn.ReLU6(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, CLASSES))


def lstm(torch: ModuleType, width: int = 1024) -> Any:
    """Two LSTM layers, which give each token's logits over all tokens."""
    nn = torch.nn

    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(TOKENS, width)
            self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
            self.head = nn.Linear(width, TOKENS)

        def forward(self, tokens):
            features, _ = self.lstm(self.embedding(tokens))
            return self.head(features).flatten(0, 1)

    return LanguageModel()


def resnext(torch: ModuleType, groups: int = 32) -> Any:
    """Two blocks a stage of grouped convolutions, with squeeze and excitation, on images."""
    nn = torch.nn

    def convolution(inputs, outputs, size=1, stride=1, groups=1):
        filters = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        return nn.Sequential(filters, nn.BatchNorm2d(outputs))

    class Block(nn.Module):
        def __init__(self, inputs, width, stride):
            super().__init__()
            self.body = nn.Sequential(
                *(convolution(inputs, width), nn.ReLU()),
                *(convolution(width, width, 3, stride, groups), nn.ReLU()),
                convolution(width, 2 * width),
            )
            self.gate = nn.Sequential(
                nn.Linear(2 * width, width // 8), nn.ReLU(), nn.Linear(width // 8, 2 * width)
            )
            same = inputs == 2 * width
            self.skip = nn.Identity() if same else convolution(inputs, 2 * width, 1, stride)

        def forward(self, x):
            y = self.body(x)
            return (self.skip(x) + y * self.gate(y.mean((2, 3))).sigmoid()[..., None, None]).relu()

    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width in (128, 256, 512):
        layers += [Block(inputs, width, 1 + (width > 128)), Block(inputs := 2 * width, width, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, CLASSES))


def translator(torch: ModuleType, width: int = 512, heads: int = 8, layers: int = 3) -> Any:
    """The stock encoder and decoder. It gives each token's logits over all tokens."""
    nn = torch.nn

    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(TOKENS, width), nn.Linear(width, TOKENS)
            self.body = nn.Transformer(width, heads, layers, layers, 4 * width, batch_first=True)

        def forward(self, tokens):
            future = self.body.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
            source, target = self.embedding(tokens.flip(1)), self.embedding(tokens)
            y = self.body(source, target, tgt_mask=future, tgt_is_causal=True)
            return self.head(y).flatten(0, 1)

    return Translator()


def gpt(torch: ModuleType, width: int = 384, heads: int = 6, layers: int = 6) -> Any:
    """A small GPT with a tied head. It gives each token's logits over all tokens."""
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
            self.out, self.mlp = nn.Linear(width, width), mlp(nn, width)

        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(y.transpose(1, 2).flatten(2))
            return x + self.mlp(x)

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Parameter(0.02 * torch.randn(TOKENS, width))
            self.positions = nn.Parameter(0.02 * torch.randn(256, width))
            self.blocks = nn.Sequential(*(Block() for _ in range(layers)), nn.LayerNorm(width))

        def forward(self, tokens):
            x = nn.functional.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]
            return nn.functional.linear(self.blocks(x), self.tokens).flatten(0, 1)

    return GPT()
