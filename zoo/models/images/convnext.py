"""ConvNeXt (Liu et al., 2022): a transformer's block, with a 7×7 convolution of each channel in
the place of attention."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import engine
from engine import Tensor, nn
from zoo.models.activations import ACTIVATIONS, check_activation
from zoo.models.family import Family
from zoo.models.images.interface import TIMM, DropPath, ImageModel, ImageSettings, draw_weights
from zoo.models.images.timm_format import TimmClass
from zoo.models.settings import read_settings, refuse_variants, write_settings
from zoo.models.weight_names import WeightNames, with_backbone

EPSILON = 1e-6  # of every norm but the last
EXPANSION = 4

_SIZES: dict[str, dict[str, Any]] = {
    size: {"depths": depths, "widths": tuple(width * 2**stage for stage in range(4))}
    for size, depths, width in (
        *(("tiny", (3, 3, 9, 3), 96), ("small", (3, 3, 27, 3), 96), ("base", (3, 3, 27, 3), 128)),
        *(("large", (3, 3, 27, 3), 192), ("xlarge", (3, 3, 27, 3), 256)),
        *(("atto", (2, 2, 6, 2), 40), ("femto", (2, 2, 6, 2), 48)),
        *(("pico", (2, 2, 6, 2), 64), ("nano", (2, 2, 8, 2), 80)),
    )
}
_SHARED_KEYS = {"depths": "depths", "drop_path": "drop_path_rate"}
_KEYS = _SHARED_KEYS | {
    **{"widths": "hidden_sizes", "layer_scale": "layer_scale_init_value"},
    **{"activation": "hidden_act", "norm_epsilon": "layer_norm_eps", "patch_size": "patch_size"},
}
_TIMM_KEYS = _SHARED_KEYS | {
    **{"widths": "dims", "layer_scale": "ls_init_value", "pointwise_convolutions": "conv_mlp"}
}
_TIMM = TimmClass(
    dict.fromkeys(("depths", "dims"))
    | {"drop_path_rate": 0, "ls_init_value": 1e-6, "conv_mlp": False},
    {
        f"convnext_{size}": {
            **{"depths": each["depths"], "dims": each["widths"]},
            "conv_mlp": size in ("atto", "femto", "pico", "nano"),
        }
        for size, each in _SIZES.items()
    },
    "stem.0",
    "head.fc",
    {"global_pool": ("avg",), "output_stride": (32,), "drop_rate": (0,), "patch_size": (4,)},
)


@dataclass(frozen=True)
class ConvNextConfig(ImageSettings):
    depths: tuple[int, ...] = (3, 3, 9, 3)
    widths: tuple[int, ...] = (96, 192, 384, 768)
    patch_size: int = 4
    activation: str = "gelu"
    norm_epsilon: float = 1e-12  # of the last norm
    layer_scale: float = 1e-6  # what each branch's scale starts at. 0 is no scale
    drop_path: float = 0.0  # of the last block. It rises from 0
    pointwise_convolutions: bool = False  # whether the linear layers are stored as 1×1 ones
    interpolation: str = field(default="bicubic", kw_only=True)

    PRESETS: ClassVar = _SIZES
    MODEL_TYPE: ClassVar = "convnext"
    CLASS_NAME: ClassVar = "ConvNext"
    PROCESSOR: ClassVar = "ConvNext"

    def __post_init__(self) -> None:
        self._check(_TIMM_KEYS if self.library == TIMM else _KEYS, ("layer_scale",))
        check_activation(self.activation, "hidden_act")
        if not self.depths or len(self.depths) != len(self.widths):
            raise ValueError("depths and widths (hidden_sizes) must each list every stage")
        if self.image_size < (least := self.patch_size * 2 ** (len(self.depths) - 1)):
            raise ValueError(f"image_size must be at least {least}, not {self.image_size}")

    @classmethod
    def _from_transformers(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(depths := table.get("depths", cls.depths), list | tuple):
            refuse_variants({"num_stages": 4, **table}, {"num_stages": (len(depths),)})
        return read_settings(table, _KEYS | {"image_size": "image_size"})

    def _to_transformers(self) -> dict[str, Any]:
        sizes = {"num_stages": len(self.depths), "image_size": self.image_size}
        return write_settings(self, _KEYS) | sizes

    @classmethod
    def _from_timm(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        arguments, settings = _TIMM.read(table)
        scale = arguments["ls_init_value"] or cls.layer_scale  # timm has one even if it is 0.
        own = {"layer_scale": scale, "norm_epsilon": EPSILON}
        return settings | read_settings(arguments, _TIMM_KEYS) | own

    def _to_timm(self) -> dict[str, Any]:
        return _TIMM.write(self, write_settings(self, _TIMM_KEYS))


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of [batch, channels, height, width]."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNextBlock(nn.Module):
    def __init__(self, config: ConvNextConfig, width: int, drop_path: float) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, EPSILON)
        self.is_convolutional = config.pointwise_convolutions
        self.up, self.down = (
            nn.Conv2d(inputs, outputs, 1) if self.is_convolutional else nn.Linear(inputs, outputs)
            for inputs, outputs in ((width, EXPANSION * width), (EXPANSION * width, width))
        )
        self.activation = ACTIVATIONS[config.activation]
        scale = engine.full((width,), float(config.layer_scale))
        self.register_parameter("scale", nn.Parameter(scale) if config.layer_scale else None)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.mix(x).permute(0, 2, 3, 1))
        if self.is_convolutional:
            y = self.down(self.activation(self.up(y.permute(0, 3, 1, 2))))
        else:
            y = self.down(self.activation(self.up(y))).permute(0, 3, 1, 2)
        return x + self.drop_path(y if self.scale is None else y * self.scale[:, None, None])


class Stage(nn.Module):
    def __init__(self, config: ConvNextConfig, number: int) -> None:
        super().__init__()
        width, inputs = config.widths[number], config.widths[number - 1]
        halving = (ChannelNorm(inputs, EPSILON), nn.Conv2d(inputs, width, 2, 2)) if number else ()
        self.halve = nn.Sequential(*halving)
        first, last = sum(config.depths[:number]), max(sum(config.depths) - 1, 1)
        rates = (config.drop_path * (first + n) / last for n in range(config.depths[number]))
        self.blocks = nn.Sequential(*(ConvNextBlock(config, width, rate) for rate in rates))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(self.halve(x))


class ConvNext(ImageModel):
    def __init__(self, config: ConvNextConfig) -> None:
        super().__init__(config)
        self.patches = nn.Conv2d(3, config.widths[0], config.patch_size, config.patch_size)
        self.patch_norm = ChannelNorm(config.widths[0], EPSILON)
        self.stages = nn.Sequential(*(Stage(config, n) for n in range(len(config.depths))))
        self.norm = nn.LayerNorm(config.widths[-1], config.norm_epsilon)
        self._add_head(config.widths[-1])
        draw_weights(self)

    def features(self, images: Tensor) -> Tensor:
        return self.norm(self.stages(self.patch_norm(self.patches(images))).mean((2, 3)))


# Each of our layers, as timm and transformers name it.
_BLOCK = {
    "mix": ("conv_dw", "dwconv"),
    "norm": ("norm", "layernorm"),
    "up": ("mlp.fc1", "pwconv1"),
    "down": ("mlp.fc2", "pwconv2"),
    "scale": ("gamma", "layer_scale_parameter"),
}
_LAYERS = {
    "patches": ("stem.0", "embeddings.patch_embeddings"),
    "patch_norm": ("stem.1", "embeddings.layernorm"),
    "stages.{}.halve.{}": ("stages.{}.downsample.{}", "encoder.stages.{}.downsampling_layer.{}"),
    "norm": ("head.norm", "layernorm"),
    **{
        "stages.{}.blocks.{}." + ours: (
            "stages.{}.blocks.{}." + timm,
            "encoder.stages.{}.layers.{}." + transformers,
        )
        for ours, (timm, transformers) in _BLOCK.items()
    },
}


def _weight_names(config: ConvNextConfig) -> WeightNames:
    layers = {ours: theirs[config.library != TIMM] for ours, theirs in _LAYERS.items()}
    if config.library == TIMM:
        return WeightNames(layers | {"fc": "head.fc"}, {r"^timm_model\.": ""})
    head = {"fc": "classifier"} if config.classes else {}
    return WeightNames(*with_backbone("convnext", layers, head))


FAMILY = Family(
    "ConvNext",
    ("convnext",),
    ConvNextConfig,
    ConvNext,
    _weight_names,
    timm="convnext_.*",
    lora_targets=("stages.*.up", "stages.*.down"),
)
