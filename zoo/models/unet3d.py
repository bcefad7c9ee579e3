"""3D U-Net (Çiçek et al., 2016) as MLPerf has it: strided and transposed convolutions, with
instance norm. The weights have the names of MLPerf's reference implementation."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Self

import engine
from engine import Tensor, nn
from zoo.models.base import Model, Settings
from zoo.models.family import Family
from zoo.models.settings import check_settings, read_settings, write_settings
from zoo.models.weight_names import WeightNames

MAX_LEVELS = 8
MAX_CLASSES = 256  # A voxel's label is a byte.

_HUB_SETTINGS = {
    name: name for name in ("widths", "classes", "patch", "spacing", "window", "mean", "deviation")
}


@dataclass(frozen=True)
class UNet3DConfig(Settings):
    widths: tuple[int, ...] = (32, 64, 128, 256, 320)  # The bottleneck repeats the last.
    classes: int = 3  # with the background, which is class 0
    # How a scan becomes the input. These are MLPerf's values for KiTS19.
    patch: tuple[int, int, int] = (128, 128, 128)
    spacing: tuple[float, float, float] = (1.6, 1.2, 1.2)  # of the voxels, in millimetres
    window: tuple[float, float] = (-79.0, 304.0)  # Intensities are clipped to it.
    mean: float = 101.0
    deviation: float = 76.9

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {"widths": (8, 16, 32), "patch": (32, 32, 32)},
        "mlperf": {},
    }

    def __post_init__(self) -> None:
        check_settings(self, _HUB_SETTINGS, signed=("mean",))
        if not 1 <= len(self.widths) <= MAX_LEVELS or not 2 <= self.classes <= MAX_CLASSES:
            raise ValueError(f"there must be 1 to {MAX_LEVELS} widths, and 2 to 256 classes")
        if any(size % self.stride for size in self.patch) or max(self.patch) == self.stride:
            raise ValueError(
                f"patch must be multiples of {self.stride}, one of them {2 * self.stride} or more, "
                f"not {list(self.patch)}"
            )
        if min(self.spacing) <= 0 or self.window[0] >= self.window[1]:
            raise ValueError("spacing must be above 0, and window must rise")

    @property
    def stride(self) -> int:
        """By how much the bottleneck's volume is smaller along each axis."""
        return int(2 ** len(self.widths))

    @classmethod
    def from_hub(cls, table: Mapping[str, Any]) -> Self:
        if table.get("format", 1) != 1:
            raise ValueError("its format is not 1, which this zoo reads")
        return cls(**read_settings(table, _HUB_SETTINGS))

    def to_hub(self) -> dict[str, Any]:
        return {"model_type": "unet3d", "format": 1, **write_settings(self, _HUB_SETTINGS)}

    def layers_unlike(self, source: Self) -> tuple[str, ...]:
        return () if self.classes == source.classes else ("output",)


class Down(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 2) -> None:
        super().__init__()
        self.conv1 = _convolution(inputs, outputs, stride)
        self.conv2 = _convolution(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x))


class Up(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.upsample_conv = nn.Sequential(nn.ConvTranspose3d(inputs, outputs, 2, stride=2))
        self.conv1 = _convolution(2 * outputs, outputs)
        self.conv2 = _convolution(outputs, outputs)

    def forward(self, x: Tensor, skipped: Tensor) -> Tensor:
        return self.conv2(self.conv1(engine.cat([self.upsample_conv(x), skipped], dim=1)))


class UNet3D(Model):
    """Maps volumes [batch, 1, depth, height, width] to logits [batch, classes, depth, ...]."""

    kind = "volume"

    def __init__(self, config: UNet3DConfig) -> None:
        super().__init__(config)
        widths = config.widths
        self.input_block = Down(1, widths[0], stride=1)
        self.downsample = nn.ModuleList(Down(*pair) for pair in pairwise(widths))
        self.bottleneck = Down(widths[-1], widths[-1])
        self.upsample = nn.ModuleList(Up(*pair) for pair in pairwise([widths[-1], *widths[::-1]]))
        self.output = nn.ModuleDict(
            {"conv": nn.Sequential(nn.Conv3d(widths[0], config.classes, 1))}
        )

    def example(self, length: int) -> tuple[Tensor]:
        return (engine.zeros(1, 1, *self.config.patch, dtype=self.dtype, device=self.device),)

    def forward(self, volumes: Tensor) -> Tensor:
        if any(size % self.config.stride for size in volumes.shape[2:]):
            raise ValueError(
                f"a volume's sizes must be multiples of {self.config.stride}, not "
                f"{list(volumes.shape[2:])}. Pad it, or cut it into patches."
            )
        skipped = [self.input_block(volumes)]
        for block in self.downsample:
            skipped.append(block(skipped[-1]))
        x = self.bottleneck(skipped[-1])
        for block in self.upsample:
            x = block(x, skipped.pop())
        return self.output["conv"](x)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False),
        nn.InstanceNorm3d(outputs, affine=True),
        nn.ReLU(),
    )


FAMILY = Family("UNet3D", ("unet3d",), UNet3DConfig, UNet3D, WeightNames())
