"""What the tasks and commands may ask of a model that classifies pictures."""

from dataclasses import dataclass
from typing import Self

import engine
from engine import Tensor
from zoo.models.base import Model, Settings


@dataclass(frozen=True)
class ImageSettings(Settings):
    classes: int
    labels: tuple[str, ...]
    image_size: int
    crop_mode: str

    @property
    def timm_crop_mode(self) -> str:
        """The nearest one that timm has."""
        return self.crop_mode.removesuffix("_down")

    def sees_as(self, other: Self) -> bool:
        """Whether pictures are prepared alike for both."""
        raise NotImplementedError


class ImageModel(Model):
    """Maps normalized images [batch, 3, height, width] to logits [batch, classes]."""

    kind = "image"

    def example(self, length: int) -> tuple[Tensor]:
        size = self.config.image_size
        return (engine.zeros(1, 3, size, size, dtype=self.dtype, device=self.device),)
