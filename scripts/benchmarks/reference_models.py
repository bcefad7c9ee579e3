"""ResNet, BERT and 3D U-Net written again in PyTorch alone, each with its loss.

They share no arithmetic with zoo, so they are the tests' oracles too. Weights have the same names.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.models import BertConfig, ResNetConfig, UNet3DConfig


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        plan = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            plan = [(inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        self.depth, self.outputs = len(plan), plan[-1][1]
        for n, (before, after, size, step) in enumerate(plan, 1):
            self.add_module(f"conv{n}", nn.Conv2d(before, after, size, step, size // 2, bias=False))
            self.add_module(f"bn{n}", nn.BatchNorm2d(after))
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != self.outputs:
            self.downsample.append(nn.Conv2d(inputs, self.outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(self.outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.depth == 3:
            y = self.bn3(self.conv3(y.relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, shape: ResNetConfig, smoothing: float = 0.0) -> None:
        super().__init__()
        self.smoothing, channels = smoothing, 64
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for n, (depth, width) in enumerate(zip(shape.depths, shape.widths, strict=True), 1):
            self.add_module(f"layer{n}", layer := nn.Sequential())
            for stride in [1 + (n > 1)] + [1] * (depth - 1):
                layer.append(ResidualBlock(channels, width, stride, shape.bottleneck))
                channels = layer[-1].outputs
        self.fc = nn.Linear(channels, shape.classes)

    def logits(self, images: Tensor) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(images), labels, label_smoothing=self.smoothing)


class EncoderBlock(nn.Module):
    def __init__(self, shape: BertConfig) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        parts = ("query", "key", "value", "output")
        self.attention = nn.ModuleDict({name: nn.Linear(width, width) for name in parts})
        self.attention_norm = nn.LayerNorm(width, shape.norm_epsilon)
        self.up, self.down = nn.Linear(width, shape.hidden), nn.Linear(shape.hidden, width)
        self.feed_forward_norm = nn.LayerNorm(width, shape.norm_epsilon)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        heads = [
            self.attention[name](x).unflatten(2, (self.shape.heads, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        ]
        mixed = F.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)
        x = self.attention_norm(x + F.dropout(self.attention.output(mixed), self.shape.dropout))
        change = self.down(F.gelu(self.up(x)))
        return self.feed_forward_norm(x + F.dropout(change, self.shape.dropout))


class MaskedBert(nn.Module):
    """Its head, too, sees only the hidden positions."""

    def __init__(self, shape: BertConfig) -> None:
        super().__init__()
        self.dropout, width = shape.dropout, shape.width
        self.embedding = nn.Embedding(shape.vocabulary, width)
        self.position_embedding = nn.Embedding(shape.context, width)
        self.segment_embedding = nn.Embedding(shape.segments, width)
        self.norm = nn.LayerNorm(width, shape.norm_epsilon)
        self.blocks = nn.ModuleList(EncoderBlock(shape) for _ in range(shape.layers))
        self.tokens = nn.Module()
        self.tokens.dense = nn.Linear(width, width)
        self.tokens.norm = nn.LayerNorm(width, shape.norm_epsilon)
        self.tokens.bias = nn.Parameter(torch.zeros(shape.vocabulary))

    def forward(
        self, tokens: Tensor, mask: Tensor, segments: Tensor, chosen: Tensor, targets: Tensor
    ) -> Tensor:
        x = self.embedding(tokens) + self.segment_embedding(segments)
        x = F.dropout(self.norm(x + self.position_embedding.weight[: x.shape[1]]), self.dropout)
        visible = mask.bool()[:, None, None, :]
        for block in self.blocks:
            x = block(x, visible)
        x = x.gather(1, chosen[:, :, None].expand(-1, -1, x.shape[2])).flatten(0, 1)
        x = self.tokens.norm(F.gelu(self.tokens.dense(x)))
        logits = F.linear(x, self.embedding.weight, self.tokens.bias)
        return F.cross_entropy(logits, targets.flatten())


class Level(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1, below: int = 0) -> None:
        super().__init__()
        if below:
            self.upsample_conv = nn.Sequential(nn.ConvTranspose3d(below, outputs, 2, 2))
        self.conv1, self.conv2 = (
            nn.Sequential(
                nn.Conv3d(before, outputs, 3, step, 1, bias=False),
                nn.InstanceNorm3d(outputs, affine=True),
                nn.ReLU(inplace=True),
            )
            for before, step in ((inputs, stride), (outputs, 1))
        )

    def forward(self, x: Tensor, beside: Tensor | None = None) -> Tensor:
        x = x if beside is None else torch.cat((self.upsample_conv(x), beside), 1)
        return self.conv2(self.conv1(x))


class UNet3D(nn.Module):
    def __init__(self, shape: UNet3DConfig) -> None:
        super().__init__()
        widths = shape.widths
        self.input_block = Level(1, widths[0])
        self.downsample = nn.ModuleList(Level(a, b, 2) for a, b in pairwise(widths))
        self.bottleneck = Level(widths[-1], widths[-1], 2)
        rising = pairwise((widths[-1], *reversed(widths)))
        self.upsample = nn.ModuleList(Level(2 * b, b, below=a) for a, b in rising)
        self.output = nn.Module()
        self.output.conv = nn.Sequential(nn.Conv3d(widths[0], shape.classes, 1))

    def logits(self, x: Tensor) -> Tensor:
        levels = []
        for level in (self.input_block, *self.downsample):
            levels.append(x := level(x))
        x = self.bottleneck(x)
        for level, beside in zip(self.upsample, reversed(levels), strict=True):
            x = level(x, beside)
        return self.output.conv(x)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        logits, labels, voxels = self.logits(images).float(), labels.long(), (2, 3, 4)
        chances = logits.softmax(1)[:, 1:]
        truth = torch.zeros_like(logits).scatter_(1, labels[:, None], 1)[:, 1:]
        sizes = chances.sum(voxels) + truth.sum(voxels)
        dice = (2 * (chances * truth).sum(voxels) + 1e-6) / (sizes + 1e-6)
        return (1 - dice.mean() + F.cross_entropy(logits, labels)) / 2
