"""A small convolutional network for 28×28 grey digits."""

import engine.nn.functional as F
from engine import Tensor, nn


class MnistNet(nn.Module):
    """Maps normalized images [batch, 1, 28, 28] to logits [batch, classes]."""

    image_shape = (1, 28, 28)

    def __init__(self, widths: tuple[int, int, int] = (32, 32, 64), classes: int = 10) -> None:
        super().__init__()
        if min(widths) < 1:
            raise ValueError(f"widths must be at least 1, not {list(widths)}")
        self.conv1 = nn.Conv2d(1, widths[0], 5, bias=False)
        self.norm1 = nn.BatchNorm2d(widths[0])
        self.conv2 = nn.Conv2d(widths[0], widths[1], 3, bias=False)
        self.norm2 = nn.BatchNorm2d(widths[1])
        self.conv3 = nn.Conv2d(widths[1], widths[2], 3, bias=False)
        self.norm3 = nn.BatchNorm2d(widths[2])
        self.head = nn.Linear(widths[2] * 4 * 4, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = F.relu(self.norm1(F.max_pool2d(self.conv1(images), 2)))  # 12×12
        x = F.relu(self.norm2(self.conv2(x)))  # 10×10
        x = F.relu(self.norm3(F.max_pool2d(self.conv3(x), 2)))  # 4×4
        return self.head(x.flatten(1))
