"""What the tasks and commands may ask of a model that classifies pictures."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import engine
from engine import Tensor, nn
from zoo.models.base import Model, Settings
from zoo.models.images.preprocessor import INTERPOLATIONS, read_preprocessor
from zoo.models.labels import read_class_names, unnamed_classes, write_class_names
from zoo.models.settings import COMMON_VARIANTS, as_table, check_settings, refuse_variants

# Where the centre falls between pixels, timm's "center" takes the even one, and transformers the
# earlier one. "squash" scales both sides to one length.
CROP_MODES = ("center", "center_down", "squash")
TIMM, TRANSFORMERS = "timm", "transformers"
TIMM_PICTURE = {
    "crop": "crop_pct",
    "interpolation": "interpolation",
    "mean": "mean",
    "deviation": "std",
}
PICTURE = ("image_size", "crop_mode", *TIMM_PICTURE)  # the settings that prepare one
TRANSFORMERS_VARIANTS: dict[str, tuple[Any, ...]] = {
    **COMMON_VARIANTS,
    "problem_type": ("single_label_classification",),
    "num_channels": (3,),
}


@dataclass(frozen=True, kw_only=True)
class ImageSettings(Settings):
    classes: int = 1000  # 0 is a model with no head
    labels: tuple[str, ...] = ()  # the classes' names, if they are known
    # How a picture becomes the input: the share `crop` of its shorter side is scaled to the size.
    image_size: int = 224
    crop: float = 0.875
    crop_mode: str = "center_down"
    interpolation: str = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    deviation: tuple[float, float, float] = (0.229, 0.224, 0.225)
    library: str = field(default=TRANSFORMERS, compare=False)  # whose files it was read from

    MODEL_TYPE: ClassVar[str]
    CLASS_NAME: ClassVar[str]  # how the names of transformers' classes begin
    PROCESSOR: ClassVar[str]  # and that of its image processor

    def _check(self, keys: Mapping[str, str], optional: Collection[str] = ()) -> None:
        """`keys` are the files' names for the settings, and the `optional` ones may be 0."""
        names = {"classes": "num_classes", **TIMM_PICTURE, **keys}
        check_settings(self, names, optional=("classes", *optional))
        if len(self.labels) not in (0, self.classes):
            raise ValueError(f"there are {len(self.labels):,} labels for {self.classes:,} classes")
        if self.interpolation not in INTERPOLATIONS:
            raise ValueError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}")
        if self.crop_mode not in CROP_MODES:
            raise ValueError(f"crop_mode must be one of {', '.join(CROP_MODES)}")
        if not 0.1 <= self.crop <= 1 or min(self.deviation) <= 0:
            raise ValueError("crop (crop_pct) must be from 0.1 to 1, and deviation (std) above 0")

    @classmethod
    def from_hub(cls, table: Mapping[str, Any]) -> Self:
        """From timm's config.json, or transformers' with its "preprocessor" settings inside."""
        if "architecture" in table:
            return cls(**cls._from_timm(table), library=TIMM)
        refuse_variants(table, TRANSFORMERS_VARIANTS)
        headless, classifier = (cls.CLASS_NAME + end for end in ("Model", "ForImageClassification"))
        refuse_variants(table, {"architectures": ([headless], [classifier])})
        labels = () if table.get("architectures") == [headless] else read_class_names(table)
        settings = cls._from_transformers(table)
        if picture := as_table(table, "preprocessor"):
            settings |= read_preprocessor(picture, cls.PROCESSOR)
        named = labels if table.get("id2label") else ()
        return cls(**settings, classes=len(labels), labels=named, library=TRANSFORMERS)

    def to_hub(self) -> dict[str, Any]:
        if self.is_written_for_timm:
            return self._to_timm()
        ending = "ForImageClassification" if self.classes else "Model"
        return {
            "model_type": self.MODEL_TYPE,
            "architectures": [self.CLASS_NAME + ending],
            **self._to_transformers(),
            **write_class_names(self.labels or unnamed_classes(self.classes)),
        }

    @classmethod
    def _from_timm(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _from_transformers(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        """The backbone's settings."""
        raise NotImplementedError

    def _to_timm(self) -> dict[str, Any]:
        raise NotImplementedError

    def _to_transformers(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def is_written_for_timm(self) -> bool:
        """Then config.json says how pictures are prepared, and else a file beside it."""
        return self.library == TIMM

    @property
    def timm_crop_mode(self) -> str:
        """The nearest one that timm has."""
        return self.crop_mode.removesuffix("_down")

    def sees_as(self, other: Self) -> bool:
        """Whether pictures are prepared alike for both."""
        names = ("image_size", "timm_crop_mode", *TIMM_PICTURE)
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def with_classes(self, labels: tuple[str, ...]) -> Self:
        return replace(self, classes=len(labels), labels=labels)

    def with_image_size(self, size: int) -> Self:
        """Of a run. It crops as the library that will load its export does."""
        mode = self.timm_crop_mode if self.is_written_for_timm else self.crop_mode
        return replace(self, image_size=size, crop_mode=mode)

    def layers_unlike(self, source: Self) -> tuple[str, ...]:
        return () if (self.classes, self.labels) == (source.classes, source.labels) else ("fc",)


class ImageModel(Model):
    """Maps normalized images [batch, 3, height, width] to logits [batch, classes], or with no
    classes to its features."""

    kind = "image"

    def forward(self, images: Tensor) -> Tensor:
        features = self.features(images)
        return self.fc(features) if self.config.classes else features

    def features(self, images: Tensor) -> Tensor:
        """A vector for each image."""
        raise NotImplementedError

    @property
    def head_layers(self) -> tuple[str, ...]:
        """Those that train whole over a frozen backbone."""
        return ("fc",) if self.config.classes else ()

    def published(self, weights: dict[str, Tensor]) -> tuple[ImageSettings, dict[str, Tensor]]:
        """The settings and the weights with which its library computes what it does."""
        return self.config, weights

    def example(self, length: int) -> tuple[Tensor]:
        size = self.config.image_size
        return (engine.zeros(1, 3, size, size, dtype=self.dtype, device=self.device),)

    def _add_head(self, width: int) -> None:
        if self.config.classes:
            self.fc = nn.Linear(width, self.config.classes)


def normalized(pixels: Tensor, config: ImageSettings) -> Tensor:
    """A model's input, from bytes [batch, height, width, 3]."""
    mean, deviation = (
        engine.tensor(values, dtype=engine.float32, device=pixels.device)
        for values in (config.mean, config.deviation)
    )
    return ((pixels.float() / 255 - mean) / deviation).permute(0, 3, 1, 2)


class DropPath(nn.Module):
    """Stochastic depth (Huang et al., 2016): in training, some examples skip a branch."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(rate)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.dropout.p):
            return x
        return x * self.dropout(engine.ones_like(x[(slice(None), *[slice(1)] * (x.ndim - 1))]))


def draw_weights(model: nn.Module) -> None:
    """As ViT and ConvNeXt start."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
        elif parameter.ndim > 1:
            nn.init.normal_(parameter, std=0.02)
