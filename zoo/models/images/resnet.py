"""ResNet v1.5 (He et al., 2016): a bottleneck halves the image in its 3×3 convolution.

The weights have the names that torchvision and timm give them.
"""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.family import Family
from zoo.models.images.interface import ImageModel, ImageSettings
from zoo.models.images.preprocessor import INTERPOLATIONS, read_preprocessor
from zoo.models.settings import (
    COMMON_VARIANTS,
    Shapes,
    as_table,
    check_settings,
    read_labels,
    read_settings,
    refuse_variants,
    write_settings,
)
from zoo.models.weight_names import WeightNames

STEM_WIDTH = 64
EXPANSION = 4  # of a bottleneck's last convolution
# Where the centre falls between pixels, timm's "center" takes the even one, and transformers the
# earlier one. "squash" scales both sides to one length.
CROP_MODES = ("center", "center_down", "squash")

_ROUNDS_DOWN = "crop_rounds_down"  # Ours, in a config.json of timm, which has no such mode.
_TIMM_PICTURE = {
    "crop": "crop_pct",
    "interpolation": "interpolation",
    "mean": "mean",
    "deviation": "std",
}
_TIMM_ARGUMENTS = {"depths": "layers", "widths": "channels", "classes": "num_classes"}
_TIMM_VARIANTS: dict[str, tuple[Any, ...]] = {
    "global_pool": ("avg",),
    "in_chans": (3,),
    "output_stride": (32,),
    **dict.fromkeys(("drop_rate", "drop_path_rate", "drop_block_rate"), (0,)),
}
_TRANSFORMERS_VARIANTS: dict[str, tuple[Any, ...]] = {
    **COMMON_VARIANTS,
    "problem_type": ("single_label_classification",),
    "layer_type": ("basic", "bottleneck"),
    "hidden_act": ("relu",),
    "num_channels": (3,),
    "embedding_size": (STEM_WIDTH,),
    "downsample_in_first_stage": (False,),
    "downsample_in_bottleneck": (False,),
}


@dataclass(frozen=True)
class ResNetConfig(ImageSettings):
    depths: tuple[int, int, int, int] = (3, 4, 6, 3)
    widths: tuple[int, int, int, int] = (64, 128, 256, 512)
    bottleneck: bool = True
    classes: int = 1000
    labels: tuple[str, ...] = ()  # the classes' names, if they are known
    # How a picture becomes the input: the share `crop` of its shorter side is scaled to the size.
    image_size: int = 224
    crop: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    deviation: tuple[float, float, float] = (0.229, 0.224, 0.225)

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "18": {"depths": (2, 2, 2, 2), "bottleneck": False},
        "34": {"depths": (3, 4, 6, 3), "bottleneck": False},
        "50": {"depths": (3, 4, 6, 3)},
        "101": {"depths": (3, 4, 23, 3)},
        "152": {"depths": (3, 8, 36, 3)},
    }

    # What timm's config.json says in other words.
    TRANSFORMERS_KEYS: ClassVar[tuple[str, ...]] = (
        *("model_type", "architectures", "depths", "hidden_sizes", "stage_names"),
        *("out_features", "out_indices", "id2label", "label2id", "num_labels"),
        *_TRANSFORMERS_VARIANTS,
    )

    def __post_init__(self) -> None:
        check_settings(self, _TIMM_PICTURE | _TIMM_ARGUMENTS)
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
        return cls(**(_from_timm if "architecture" in table else _from_transformers)(table))

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> Self:
        """torchvision describes a model by nothing but its weights."""
        shapes = {name.removeprefix("module."): shape for name, shape in shapes.items()}
        found = (re.match(r"layer([1-4])\.(\d+)\.conv1\.weight", name) for name in shapes)
        stages = [int(match[1]) for match in found if match]
        settings: dict[str, Any] = {
            "depths": [stages.count(stage) for stage in range(1, 5)],
            "widths": [shapes.get(f"layer{n}.0.conv1.weight", (0,))[0] for n in range(1, 5)],
            "bottleneck": "layer1.0.conv3.weight" in shapes,
            "classes": shapes.get("fc.weight", (0,))[0],
        }
        return cls(**settings)

    def to_hub(self) -> dict[str, Any]:
        """timm's config.json: the nearest of its architectures, and what differs from that."""
        alike = {size: self.preset(size) for size in self.PRESETS}
        alike = {size: each for size, each in alike.items() if each.bottleneck == self.bottleneck}
        size = max(alike, key=lambda size: alike[size].depths == self.depths)
        changes = {
            key: value
            for key, value in write_settings(self, _TIMM_ARGUMENTS).items()
            if value != write_settings(alike[size], _TIMM_ARGUMENTS)[key] and key != "num_classes"
        }
        return {
            "architecture": f"resnet{size}",
            "num_classes": self.classes,
            **({"model_args": changes} if changes else {}),
            **({"label_names": self.labels} if self.labels else {}),
            **({_ROUNDS_DOWN: True} if self.crop_mode == "center_down" else {}),
            "pretrained_cfg": {
                "input_size": [3, self.image_size, self.image_size],
                **write_settings(self, _TIMM_PICTURE),
                "crop_mode": self.timm_crop_mode,
                "num_classes": self.classes,
                "first_conv": "conv1",
                "classifier": "fc",
            },
        }

    def sees_as(self, other: Self) -> bool:
        names = ("image_size", "timm_crop_mode", *_TIMM_PICTURE)
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def layers_unlike(self, source: Self) -> tuple[str, ...]:
        return () if (self.classes, self.labels) == (source.classes, source.labels) else ("fc",)


def _from_timm(table: Mapping[str, Any]) -> dict[str, Any]:
    name = str(table["architecture"])
    refuse_variants(
        {"architecture": name}, {"architecture": tuple(f"resnet{n}" for n in ResNetConfig.PRESETS)}
    )
    refuse_variants(table, _TIMM_VARIANTS)
    arguments = as_table(table, "model_args")
    refuse_variants(arguments, _TIMM_VARIANTS)
    if unknown := arguments.keys() - {*_TIMM_ARGUMENTS.values(), *_TIMM_VARIANTS}:
        raise ValueError(f"model_args has {reprlib.repr(min(unknown))}, which is not supported")
    picture = as_table(table, "pretrained_cfg") or table  # Older files have no such part.
    refuse_variants(picture, {"label_offset": (0,)})
    names = table.get("label_names") or picture.get("label_names") or picture.get("labels")
    shape = picture.get("input_size", [3, 224, 224])
    if not (isinstance(shape, list) and len(shape) == 3 and shape == [3, shape[1], shape[1]]):
        raise ValueError(f"input_size must be [3, N, N], not {reprlib.repr(shape)}")
    return {
        **ResNetConfig.PRESETS[name.removeprefix("resnet")],
        **read_settings({**picture, **table, **arguments}, _TIMM_ARGUMENTS),
        **read_settings(picture, _TIMM_PICTURE | {"crop_mode": "crop_mode"}),
        **({"crop_mode": "center_down"} if table.get(_ROUNDS_DOWN) else {}),
        "labels": read_labels(names, "label_names"),
        "image_size": shape[1],
    }


def _from_transformers(table: Mapping[str, Any]) -> dict[str, Any]:
    refuse_variants(table, _TRANSFORMERS_VARIANTS)
    bottleneck, picture = table.get("layer_type") != "basic", as_table(table, "preprocessor")
    widths = table.get("hidden_sizes", [256, 512, 1024, 2048])
    if bottleneck and isinstance(widths, list):
        widths = [each // EXPANSION if isinstance(each, int) else each for each in widths]
    labels = read_labels(table.get("id2label"), "id2label")
    return {
        **read_settings(table, {"depths": "depths"}),
        **(read_preprocessor(picture) if picture else {"crop_mode": "center_down"}),
        "widths": widths,
        "bottleneck": bottleneck,
        "classes": len(labels) or table.get("num_labels", 2),
        "labels": labels,
    }


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.outputs = width
        self.conv1, self.bn1 = _convolution(inputs, width, 3, stride)
        self.conv2, self.bn2 = _convolution(width, width, 3)
        self.downsample = _shortcut(inputs, width, stride)
        nn.init.zeros_(self.bn2.weight)  # A new block passes its input on (Goyal et al., 2017).

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.outputs = EXPANSION * width
        self.conv1, self.bn1 = _convolution(inputs, width, 1)
        self.conv2, self.bn2 = _convolution(width, width, 3, stride)
        self.conv3, self.bn3 = _convolution(width, self.outputs, 1)
        self.downsample = _shortcut(inputs, self.outputs, stride)
        nn.init.zeros_(self.bn3.weight)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(ImageModel):
    def __init__(self, config: ResNetConfig) -> None:
        super().__init__(config)
        self.conv1, self.bn1 = _convolution(3, STEM_WIDTH, 7, 2)
        kind, channels = Bottleneck if config.bottleneck else BasicBlock, STEM_WIDTH
        for stage, (depth, width) in enumerate(zip(config.depths, config.widths, strict=True)):
            blocks = nn.ModuleList()
            for number in range(depth):
                blocks.append(block := kind(channels, width, 2 if stage and not number else 1))
                channels = block.outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, config.classes)

    def forward(self, images: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(images))), 3, stride=2, padding=1)
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((2, 3)))


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer, nn.BatchNorm2d(outputs)


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if inputs == outputs and stride == 1:
        return nn.Identity()
    return nn.Sequential(*_convolution(inputs, outputs, 1, stride))


_WEIGHTS = WeightNames(
    renamed={
        r"^module\.": "",  # as PyTorch saves a model that trained on several devices
        r"^resnet\.embedder\.embedder\.": "layer.0.",
        **{rf"^resnet\.encoder\.stages\.{n}\.layers": f"layer{n + 1}" for n in range(4)},
        **{rf"layer\.{n}\.convolution": f"conv{n + 1}" for n in range(3)},
        **{rf"layer\.{n}\.normalization": f"bn{n + 1}" for n in range(3)},
        r"shortcut\.convolution": "downsample.0",
        r"shortcut\.normalization": "downsample.1",
        r"^classifier\.1": "fc",
    }
)  # from transformers' names
FAMILY = Family("ResNet", ("resnet",), ResNetConfig, ResNet, _WEIGHTS, timm=r"resnet.*")
