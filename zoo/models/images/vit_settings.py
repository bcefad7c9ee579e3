"""The settings of ViT and DINOv2 and the names of their weights, in transformers and in timm."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from zoo.models.activations import check_activation
from zoo.models.images.interface import TIMM, ImageSettings
from zoo.models.images.timm_format import TimmClass
from zoo.models.settings import (
    Shapes,
    as_table,
    read_settings,
    refuse_variants,
    write_settings,
)
from zoo.models.weight_names import WeightNames, with_backbone

_SIZES = {
    size: {"width": width, "layers": layers, "heads": heads, "hidden": 4 * width}
    for size, width, layers, heads in (
        *(("tiny", 192, 12, 3), ("small", 384, 12, 6), ("base", 768, 12, 12)),
        *(("large", 1024, 24, 16), ("huge", 1280, 32, 16)),
    )
}
_KEYS = {
    **{"layers": "num_hidden_layers", "heads": "num_attention_heads", "width": "hidden_size"},
    **{"patch_size": "patch_size", "trained_size": "image_size", "qkv_bias": "qkv_bias"},
    **{"norm_epsilon": "layer_norm_eps", "activation": "hidden_act"},
    **{"dropout": "hidden_dropout_prob", "attention_dropout": "attention_probs_dropout_prob"},
}
_DINOV2_KEYS = _KEYS | {
    **{"layer_scale": "layerscale_value", "drop_path": "drop_path_rate"},
    **{"swiglu": "use_swiglu_ffn", "mask_token": "use_mask_token"},
}
_TIMM_KEYS = {
    **{"layers": "depth", "heads": "num_heads", "width": "embed_dim", "patch_size": "patch_size"},
    **{"trained_size": "img_size", "qkv_bias": "qkv_bias", "layer_scale": "init_values"},
    **{"registers": "reg_tokens", "swiglu": "swiglu"},
    **{"dropout": "pos_drop_rate", "attention_dropout": "attn_drop_rate"},
    "drop_path": "drop_path_rate",
}
_TIMM_POOLING = {"token": "token", "avg": "mean"}
_TIMM_VITS = {
    **{"tiny": "16_224 16_384", "small": "32_224 32_384 16_224 16_384 8_224"},
    **{"base": "32_224 32_384 16_224 16_384 8_224", "huge": "14_224"},
    "large": "32_224 32_384 16_224 16_384 14_224",
}


def _timm_class(architectures: Mapping[str, Mapping[str, Any]]) -> TimmClass:
    defaults = {
        **dict.fromkeys(("depth", "num_heads", "embed_dim", "img_size")),
        "init_values": 0,
        **dict.fromkeys(("reg_tokens", "pos_drop_rate", "attn_drop_rate", "drop_path_rate"), 0),
        **{"patch_size": 14, "mlp_ratio": 4, "qkv_bias": True, "global_pool": "token"},
        **{"swiglu": False, "no_embed_class": False},
    }
    variants: dict[str, tuple[Any, ...]] = {"drop_rate": (0,), "proj_drop_rate": (0,)}
    return TimmClass(defaults, architectures, "patch_embed.proj", "head", variants, ("swiglu",))


def _timm_size(size: str) -> dict[str, Any]:
    if size != "giant":
        return {_TIMM_KEYS[key]: value for key, value in _SIZES[size].items() if key != "hidden"}
    return {"embed_dim": 1536, "depth": 40, "num_heads": 24, "mlp_ratio": 16 / 3, "swiglu": True}


@dataclass(frozen=True)
class ViTConfig(ImageSettings):
    layers: int = 12
    heads: int = 12
    width: int = 768
    hidden: int = 3072
    patch_size: int = 16
    trained_size: int = 224  # of the pictures that the positions' embeddings are laid out for
    qkv_bias: bool = True
    norm_epsilon: float = 1e-12
    activation: str = "gelu"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    drop_path: float = 0.0
    layer_scale: float = 0.0  # what each branch's scale starts at. 0 is no scale
    swiglu: bool = False
    registers: int = 0  # further tokens with no patch (Darcet et al., 2024)
    class_position: bool = True  # whether the class token has one
    image_pooling: str = "token"  # what the head reads: that, the patches' "mean", or "both"
    mask_token: bool = False
    pooler: bool = False
    crop: float = field(default=1.0, kw_only=True)
    crop_mode: str = field(default="squash", kw_only=True)
    mean: tuple[float, float, float] = field(default=(0.5, 0.5, 0.5), kw_only=True)
    deviation: tuple[float, float, float] = field(default=(0.5, 0.5, 0.5), kw_only=True)

    PRESETS: ClassVar = _SIZES
    MODEL_TYPE: ClassVar = "vit"
    CLASS_NAME: ClassVar = "ViT"
    PROCESSOR: ClassVar = "ViT"
    KEYS: ClassVar = _KEYS | {"hidden": "intermediate_size"}
    TIMM_CLASS: ClassVar = _timm_class(
        {
            f"vit_{size}_patch{form}": _timm_size(size)
            | dict(zip(("patch_size", "img_size"), map(int, form.split("_")), strict=True))
            for size, forms in _TIMM_VITS.items()
            for form in forms.split()
        }
    )

    def __post_init__(self) -> None:
        self._check(_TIMM_KEYS if self.library == TIMM else self.KEYS, ("layer_scale", "registers"))
        check_activation(self.activation, "hidden_act")
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if min(self.image_size, self.trained_size) < self.patch_size:
            raise ValueError(f"image_size must be at least the patch_size, {self.patch_size}")
        if self.registers and self.class_position:
            raise ValueError("registers (reg_tokens) are supported only with no_embed_class")

    def with_shapes(self, shapes: Shapes) -> Self:
        return replace(self, pooler=any(name.endswith("pooler.dense.weight") for name in shapes))

    def with_classes(self, labels: tuple[str, ...]) -> Self:
        return replace(super().with_classes(labels), pooler=False)

    @property
    def branch_dropout(self) -> float:
        return 0.0 if self.library == TIMM or isinstance(self, Dinov2Config) else self.dropout

    def drop_path_at(self, layer: int) -> float:
        """timm's rate rises with the depth."""
        return self.drop_path * (layer / max(self.layers - 1, 1) if self.library == TIMM else 1)

    @classmethod
    def _from_transformers(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        settings = read_settings(table, cls.KEYS)
        for key in ("patch_size", "trained_size"):
            if isinstance(sides := settings.get(key), list) and sides == sides[:1] * 2:
                settings[key] = sides[0] if sides else None
        width, heads = (settings.get(key, getattr(cls, key)) for key in ("width", "heads"))
        if type(width) is type(heads) is int and heads > 0:
            refuse_variants(table, {"head_dim": (width // heads,), "pooler_output_size": (width,)})
        return settings | {"image_size": settings.get("trained_size", 224)}

    def _to_transformers(self) -> dict[str, Any]:
        return write_settings(self, self.KEYS)

    @classmethod
    def _from_timm(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        arguments, settings = cls.TIMM_CLASS.read(table)
        given, picture = as_table(table, "model_args"), as_table(table, "pretrained_cfg")
        pooling = {**arguments, **table, **given}["global_pool"]
        refuse_variants({"global_pool": pooling or ""}, {"global_pool": tuple(_TIMM_POOLING)})
        if picture.get("fixed_input_size", True):  # timm then makes the two sizes one.
            size = given.get("img_size", settings["image_size"])
            size = size[0] if isinstance(size, list) and size and size == size[:1] * 2 else size
            arguments["img_size"] = settings["image_size"] = size
        hidden = _times(arguments["embed_dim"], arguments["mlp_ratio"])
        return {
            **{"crop": 0.9, "mean": [0.5] * 3, "deviation": [0.5] * 3},
            **settings,
            **read_settings(arguments, _TIMM_KEYS),
            "hidden": hidden // 2 if arguments["swiglu"] else hidden,
            "class_position": not arguments["no_embed_class"],
            "image_pooling": _TIMM_POOLING[pooling],
            **{"norm_epsilon": 1e-6, "mask_token": False},
        }

    def _to_timm(self) -> dict[str, Any]:
        arguments = write_settings(self, _TIMM_KEYS) | {
            "mlp_ratio": _ratio(self.hidden * (1 + self.swiglu), self.width),
            "no_embed_class": not self.class_position,
            "global_pool": "avg" if self.image_pooling == "mean" else "token",
        }
        table = self.TIMM_CLASS.write(self, arguments)
        table["pretrained_cfg"]["fixed_input_size"] = self.image_size == self.trained_size
        return table


@dataclass(frozen=True)
class Dinov2Config(ViTConfig):
    patch_size: int = 14
    norm_epsilon: float = 1e-6
    layer_scale: float = 1.0
    image_pooling: str = "both"
    mask_token: bool = True

    PRESETS: ClassVar = {size: _SIZES[size] for size in ("small", "base", "large")}
    MODEL_TYPE: ClassVar = "dinov2"
    CLASS_NAME: ClassVar = "Dinov2"
    PROCESSOR: ClassVar = "Bit"
    KEYS: ClassVar = _DINOV2_KEYS
    TIMM_CLASS: ClassVar = _timm_class(
        {
            f"vit_{size}_patch14{name}_dinov2": _timm_size(size)
            | {"init_values": 1e-5, "img_size": 518, **registers}
            for size in ("small", "base", "large", "giant")
            for name, registers in (("", {}), ("_reg4", {"reg_tokens": 4, "no_embed_class": True}))
        }
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.library != TIMM and self._hub_ratio is None:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of width ({self.width})")

    @classmethod
    def _from_transformers(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        settings = super()._from_transformers(table)
        ratio, width = table.get("mlp_ratio", 4), settings.get("width", cls.width)
        return settings | {"hidden": _dinov2_hidden(width, ratio, bool(settings.get("swiglu")))}

    def _to_transformers(self) -> dict[str, Any]:
        return super()._to_transformers() | {"mlp_ratio": self._hub_ratio}

    @property
    def _hub_ratio(self) -> int | None:
        ratios = range(1, 2 * self.hidden // self.width + 2)
        fits = (n for n in ratios if _dinov2_hidden(self.width, n, self.swiglu) == self.hidden)
        return next(fits, None)


def _dinov2_hidden(width: Any, ratio: Any, is_gated: bool) -> int:
    """A gated layer has about as many weights as a plain one."""
    hidden = _times(width, ratio)
    return (int(hidden * 2 / 3) + 7) // 8 * 8 if is_gated else hidden


def _times(width: Any, ratio: Any) -> int:
    if not all(type(each) in (int, float) and 0 < each < 2**24 for each in (width, ratio)):
        given = reprlib.repr([width, ratio])
        raise ValueError(f"the width and mlp_ratio must be numbers above 0, not {given}")
    return int(width * ratio)


def _ratio(hidden: int, width: int) -> float:
    """One that gives `hidden` again when the product is rounded down."""
    ratio = hidden / width
    return ratio if int(width * ratio) == hidden else math.nextafter(ratio, math.inf)


_TIMM_LAYERS = {
    **{"patches": "patch_embed.proj", "class_token": "cls_token", "positions": "pos_embed"},
    **{"registers": "reg_token", "norm": "norm", "fc": "head"},
    "blocks.{}.attention_norm": "blocks.{}.norm1",
    "blocks.{}.attention.qkv": "blocks.{}.attn.qkv",
    "blocks.{}.attention.output": "blocks.{}.attn.proj",
    "blocks.{}.attention_scale": "blocks.{}.ls1.gamma",
    "blocks.{}.feed_forward_norm": "blocks.{}.norm2",
    "blocks.{}.feed_forward.up": "blocks.{}.mlp.fc1",
    "blocks.{}.feed_forward.gate_and_value": "blocks.{}.mlp.fc1",
    "blocks.{}.feed_forward.down": "blocks.{}.mlp.fc2",
    "blocks.{}.feed_forward_scale": "blocks.{}.ls2.gamma",
}
_OUTSIDE_BLOCKS = {
    "patches": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "mask_token": "embeddings.mask_token",
    "positions": "embeddings.position_embeddings",
    "norm": "layernorm",
    "pooler": "pooler.dense",
}
# Each layer of a block, as transformers names it in its files and among its modules.
_ATTENTION = {
    "attention.query": ("attention.attention.query", "attention.q_proj"),
    "attention.key": ("attention.attention.key", "attention.k_proj"),
    "attention.value": ("attention.attention.value", "attention.v_proj"),
    "attention.output": ("attention.output.dense", "attention.o_proj"),
}
_VIT_BLOCK = _ATTENTION | {
    "attention_norm": ("layernorm_before",),
    "feed_forward_norm": ("layernorm_after",),
    "feed_forward.up": ("intermediate.dense", "mlp.fc1"),
    "feed_forward.down": ("output.dense", "mlp.fc2"),
}
_DINOV2_BLOCK = _ATTENTION | {
    "attention_norm": ("norm1",),
    "attention_scale": ("layer_scale1.lambda1",),
    "feed_forward_norm": ("norm2",),
    "feed_forward.up": ("mlp.fc1",),
    "feed_forward.gate_and_value": ("mlp.weights_in",),
    "feed_forward.down": ("mlp.fc2",),
    "feed_forward_scale": ("layer_scale2.lambda1",),
}


def weight_names(config: ViTConfig) -> WeightNames:
    if config.library == TIMM:
        norm = {"norm": "fc_norm"} if config.image_pooling == "mean" else {}
        return WeightNames(_TIMM_LAYERS | norm, {r"^timm_model\.": ""})
    is_dinov2 = isinstance(config, Dinov2Config)
    block = dict(_DINOV2_BLOCK if is_dinov2 else _VIT_BLOCK)
    if config.swiglu:
        block["feed_forward.down"] = "mlp.weights_out", "mlp.down_proj"
    inside = {f"blocks.{{}}.{ours}": f"encoder.layer.{{}}.{n[0]}" for ours, n in block.items()}
    layers, renamed = with_backbone(
        config.MODEL_TYPE, _OUTSIDE_BLOCKS | inside, {"fc": "classifier"} if config.classes else {}
    )
    pairs = [names for names in block.values() if len(names) == 2]
    modules = {rf"(\d)\.{stored}$": rf"\1.{module}" for stored, module in pairs}
    stored = {rf"(\d)\.{module}\.": rf"\1.{stored}." for stored, module in pairs}
    if not is_dinov2:
        modules[r"\bencoder\.layer\."], stored[r"\blayers\."] = "layers.", "encoder.layer."
    return WeightNames(layers, stored | renamed, modules=modules)
