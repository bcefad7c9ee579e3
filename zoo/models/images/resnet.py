"""ResNet v1.5 (He et al., 2016): a bottleneck halves the image in its 3×3 convolution. With
ResNet-D's deep stem and averaging shortcut (He et al., 2019), and ResNeXt's groups.

The weights have the names that torchvision and timm give them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import engine.nn.functional as F
from engine import Tensor, nn
from zoo.models.family import Family
from zoo.models.images.interface import TIMM, TRANSFORMERS_VARIANTS, ImageModel, ImageSettings
from zoo.models.images.timm_format import TimmClass
from zoo.models.settings import Shapes, read_settings, refuse_variants, write_settings
from zoo.models.weight_names import WeightNames

STEM_WIDTH = 64
EXPANSION = 4  # of a bottleneck's last convolution

_DEPTHS = {
    **{10: (1, 1, 1, 1), 14: (1, 1, 1, 1), 18: (2, 2, 2, 2), 26: (2, 2, 2, 2), 34: (3, 4, 6, 3)},
    **{50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)},
}
_DEEP = {"stem_type": "deep", "stem_width": 32}
_LETTERS: dict[str, dict[str, Any]] = {
    "": {},
    "c": _DEEP,
    "d": _DEEP | {"avg_down": True},
    "s": _DEEP | {"stem_width": 64},
    "t": _DEEP | {"stem_type": "deep_tiered", "avg_down": True},
}
_RESNETS = "18 34 26 50 101 152 200 18d 26d 34d 50d 101d 152d 200d 10t 14t 26t 50t"
_RESNEXTS = "50_32x4 50d_32x4 101_32x4 101_32x8 101_32x16 101_32x32 101_64x4"


def _architecture(name: str) -> dict[str, Any]:
    """What timm's name for it says."""
    depth, letter, groups, width = re.findall(r"(\d+)([a-z]?)(?:_(\d+)x(\d+))?", name)[0]
    return {
        "layers": _DEPTHS[int(depth)],
        "bottleneck": int(depth) not in (10, 18, 34),
        **_LETTERS[letter],
        **({"cardinality": int(groups), "base_width": int(width)} if groups else {}),
        **({"base_width": 128} if name.startswith("wide") else {}),
    }


_TIMM_KEYS = {
    **{"depths": "layers", "widths": "channels", "bottleneck": "bottleneck"},
    **{"stem": "stem_type", "stem_width": "stem_width", "average_shortcut": "avg_down"},
    **{"groups": "cardinality", "group_width": "base_width"},
}
_TIMM = TimmClass(
    {
        **{"layers": None, "channels": (64, 128, 256, 512), "bottleneck": True, "stem_type": ""},
        **{"stem_width": 64, "avg_down": False, "cardinality": 1, "base_width": 64},
    },
    {
        name: _architecture(name)
        for name in (
            *(f"resnet{each}" for each in _RESNETS.split()),
            *(f"resnet{depth}{letter}" for depth in (50, 101, 152) for letter in "cs"),
            *(f"resnext{each}d" for each in _RESNEXTS.split()),
            *("wide_resnet50_2", "wide_resnet101_2"),
        )
    },
    "conv1",
    "fc",
    variants={
        **{"global_pool": ("avg",), "output_stride": (32,)},
        **dict.fromkeys(("drop_rate", "drop_path_rate", "drop_block_rate"), (0,)),
    },
    of_the_name=("bottleneck",),
)
_TRANSFORMERS_VARIANTS: dict[str, tuple[Any, ...]] = {
    "layer_type": ("basic", "bottleneck"),
    "hidden_act": ("relu",),
    "embedding_size": (STEM_WIDTH,),
    "downsample_in_first_stage": (False,),
    "downsample_in_bottleneck": (False,),
}


@dataclass(frozen=True)
class ResNetConfig(ImageSettings):
    depths: tuple[int, int, int, int] = (3, 4, 6, 3)
    widths: tuple[int, int, int, int] = (64, 128, 256, 512)
    bottleneck: bool = True
    stem: str = ""  # one 7×7 convolution; or three 3×3, as "deep" or "deep_tiered"
    stem_width: int = 64  # inside a deep stem, which gives twice as many channels
    average_shortcut: bool = False  # whether a shortcut halves the image by averaging
    groups: int = 1  # of a bottleneck's 3×3 convolution
    group_width: int = 64  # of each group, in a stage of width 64
    crop_mode: str = field(default="center", kw_only=True)
    library: str = field(default=TIMM, compare=False, kw_only=True)

    PRESETS: ClassVar = {
        name.removeprefix("resnet"): read_settings(_TIMM.architectures[name], _TIMM_KEYS)
        for letter in ("", "d")
        for name in (f"resnet{depth}{letter}" for depth in (18, 34, 50, 101, 152))
    }
    CLASS_NAME: ClassVar = "ResNet"
    PROCESSOR: ClassVar = "ConvNext"
    # What timm's config.json says in other words.
    TRANSFORMERS_KEYS: ClassVar[tuple[str, ...]] = (
        *("model_type", "architectures", "depths", "hidden_sizes", "stage_names"),
        *("out_features", "out_indices", "id2label", "label2id", "num_labels"),
        *TRANSFORMERS_VARIANTS,
        *_TRANSFORMERS_VARIANTS,
    )

    def __post_init__(self) -> None:
        self._check(_TIMM_KEYS)
        refuse_variants({"stem_type": self.stem}, {"stem_type": ("", "deep", "deep_tiered")})
        if not self.bottleneck and (self.groups, self.group_width) != (1, 64):
            raise ValueError("only bottlenecks have groups (cardinality) and a group_width")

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

    @property
    def is_written_for_timm(self) -> bool:
        """transformers has none of the variants, and loads timm's files too."""
        return True

    @classmethod
    def _from_timm(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        arguments, settings = _TIMM.read(table)
        return settings | read_settings(arguments, _TIMM_KEYS)

    def _to_timm(self) -> dict[str, Any]:
        table = _TIMM.write(self, write_settings(self, _TIMM_KEYS))
        table["pretrained_cfg"]["first_conv"] = "conv1.0" if self.stem else "conv1"
        return table

    @classmethod
    def _from_transformers(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        refuse_variants(table, _TRANSFORMERS_VARIANTS)
        bottleneck = table.get("layer_type") != "basic"
        widths = table.get("hidden_sizes", [256, 512, 1024, 2048])
        if bottleneck and isinstance(widths, list):
            widths = [each // EXPANSION if isinstance(each, int) else each for each in widths]
        settings = {"widths": widths, "bottleneck": bottleneck, "crop_mode": "center_down"}
        return read_settings(table, {"depths": "depths"}) | settings


class BasicBlock(nn.Module):
    def __init__(self, config: ResNetConfig, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.outputs = width
        self.conv1, self.bn1 = _convolution(inputs, width, 3, stride)
        self.conv2, self.bn2 = _convolution(width, width, 3)
        self.downsample = _shortcut(config, inputs, width, stride)
        nn.init.zeros_(self.bn2.weight)  # A new block passes its input on (Goyal et al., 2017).

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    def __init__(self, config: ResNetConfig, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.outputs, inner = EXPANSION * width, width * config.group_width // 64 * config.groups
        self.conv1, self.bn1 = _convolution(inputs, inner, 1)
        self.conv2, self.bn2 = _convolution(inner, inner, 3, stride, config.groups)
        self.conv3, self.bn3 = _convolution(inner, self.outputs, 1)
        self.downsample = _shortcut(config, inputs, self.outputs, stride)
        nn.init.zeros_(self.bn3.weight)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(ImageModel):
    def __init__(self, config: ResNetConfig) -> None:
        super().__init__(config)
        channels = 2 * config.stem_width if config.stem else STEM_WIDTH
        self.conv1, self.bn1 = _stem(config, channels)
        kind = Bottleneck if config.bottleneck else BasicBlock
        for stage, (depth, width) in enumerate(zip(config.depths, config.widths, strict=True)):
            blocks = nn.ModuleList()
            for number in range(depth):
                stride = 2 if stage and not number else 1
                blocks.append(block := kind(config, channels, width, stride))
                channels = block.outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self._add_head(channels)

    def features(self, images: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(images))), 3, stride=2, padding=1)
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return x.mean((2, 3))


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer, nn.BatchNorm2d(outputs)


def _stem(config: ResNetConfig, outputs: int) -> tuple[nn.Module, nn.BatchNorm2d]:
    if not config.stem:
        return _convolution(3, outputs, 7, 2)
    width = config.stem_width
    first = 3 * (width // 4) if config.stem == "deep_tiered" else width
    layers = *_convolution(3, first, 3, 2), nn.ReLU(), *_convolution(first, width, 3), nn.ReLU()
    last, norm = _convolution(width, outputs, 3)
    return nn.Sequential(*layers, last), norm


def _shortcut(config: ResNetConfig, inputs: int, outputs: int, stride: int) -> nn.Module:
    if inputs == outputs and stride == 1:
        return nn.Identity()
    if not config.average_shortcut:
        return nn.Sequential(*_convolution(inputs, outputs, 1, stride))
    halve = nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False)
    return nn.Sequential(halve if stride > 1 else nn.Identity(), *_convolution(inputs, outputs, 1))


_FROM_TRANSFORMERS = {
    r"^module\.": "",  # as PyTorch saves a model that trained on several devices
    r"^(resnet\.)?embedder\.embedder\.": "layer.0.",
    **{rf"^(resnet\.)?encoder\.stages\.{n}\.layers": f"layer{n + 1}" for n in range(4)},
    **{rf"layer\.{n}\.convolution": f"conv{n + 1}" for n in range(3)},
    **{rf"layer\.{n}\.normalization": f"bn{n + 1}" for n in range(3)},
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"^classifier\.1": "fc",
}
_TO_TRANSFORMERS = {
    **{rf"conv{n + 1}$": f"layer.{n}.convolution" for n in range(3)},
    **{rf"bn{n + 1}$": f"layer.{n}.normalization" for n in range(3)},
    r"^layer\.0\.": "resnet.embedder.embedder.",
    **{rf"^layer{n + 1}": f"resnet.encoder.stages.{n}.layers" for n in range(4)},
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"^fc$": "classifier.1",
}


def _weight_names(config: ResNetConfig) -> WeightNames:
    modules = {} if config.library == TIMM else _TO_TRANSFORMERS
    return WeightNames(renamed=_FROM_TRANSFORMERS, modules=modules)


FAMILY = Family(
    "ResNet",
    ("resnet",),
    ResNetConfig,
    ResNet,
    _weight_names,
    timm=r"(wide_)?resnex?t.*",
    lora_targets=("layer*.conv*",),
)
