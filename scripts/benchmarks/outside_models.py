"""Three models from outside the zoo, as a PyTorch user would write them.

Each function takes the library, `torch` or `engine`, so both run the very same code.
"""

from types import ModuleType
from typing import Any

CLASSES = 1000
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


def vision_transformer(torch: ModuleType, width: int, heads: int, layers: int) -> Any:
    """For 224×224 images, in patches of 16×16."""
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


def language_model(torch: ModuleType, vocabulary: int, width: int) -> Any:
    """Two LSTM layers, from tokens [time, batch] to logits [time × batch, vocabulary]."""
    nn = torch.nn

    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(vocabulary, width)
            self.lstm = nn.LSTM(width, width, num_layers=2)
            self.head = nn.Linear(width, vocabulary)

        def forward(self, tokens):
            features, _ = self.lstm(self.embedding(tokens))
            return self.head(features).flatten(0, 1)

    return LanguageModel()
