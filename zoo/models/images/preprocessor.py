"""Reads and writes how transformers' image processors turn a picture into a model's input."""

import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from zoo.models.settings import refuse_variants

INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic")  # by Pillow's numbers

_SQUASHED_FROM = 384  # At this size and above, ConvNeXt's processor does not crop.
_USUAL = {"resample": 3, "image_mean": 0.5, "image_std": 0.5, "rescale_factor": 1 / 255}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
# What each processor does where its file is silent. ConvNeXt's is ResNet's own.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ConvNext": {"size": 384, "crop_pct": 0.875, "default_to_square": False},
    "ViT": {"size": 224, "resample": 2},
    "DeiT": {"size": 256, **_CROPPED},
    "Bit": {
        **{"size": 224, "default_to_square": False, **_CROPPED},
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
}
_VARIANTS: dict[str, tuple[Any, ...]] = {
    "do_resize": (True,),
    "do_pad": (False,),
    "do_flip_channel_order": (False,),
    "auto_map": (),
    "resample": tuple(range(len(INTERPOLATIONS))),
    **dict.fromkeys(("do_rescale", "do_normalize", "do_center_crop"), (True, False)),
}


def read_preprocessor(table: Mapping[str, Any], usual: str) -> dict[str, Any]:
    """As ImageSettings, by the `usual` processor if the table names none. A ValueError names the
    key that cannot be followed."""
    name = table.get("image_processor_type") or table.get("feature_extractor_type") or usual
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(name))
    try:
        if kind not in _PROCESSORS:
            raise ValueError(
                f"image_processor_type is {reprlib.repr(name)}, and only those of "
                f"{', '.join(_PROCESSORS)} are supported"
            )
        refuse_variants(table, _VARIANTS)
        given = _USUAL | _PROCESSORS[kind] | {k: v for k, v in table.items() if v is not None}
        interpolation = INTERPOLATIONS[int(given["resample"])]
        return {**_framing(given, kind), **_normalization(given), "interpolation": interpolation}
    except ValueError as error:
        raise ValueError(f"in the preprocessor_config.json beside it, {error}") from error


def write_preprocessor(config: Any) -> dict[str, Any]:
    """The preprocessor_config.json that prepares pictures as these ImageSettings say."""
    size, is_square = config.image_size, config.crop_mode == "squash"
    side = math.floor(size / config.crop + 1e-9)
    kind = "Bit" if not is_square else "DeiT" if side > size else "ViT"
    crop = {"do_center_crop": True, "crop_size": {"height": size, "width": size}}
    return {
        "image_processor_type": f"{kind}ImageProcessor",
        "size": {"height": side, "width": side} if is_square else {"shortest_edge": side},
        **({} if kind == "ViT" else crop),
        "resample": INTERPOLATIONS.index(config.interpolation),
        "image_mean": config.mean,
        "image_std": config.deviation,
    }


def _framing(given: Mapping[str, Any], kind: str) -> dict[str, Any]:
    side, is_square = _side(given, "size", given.get("default_to_square", True))
    if kind == "ConvNext" and not is_square:
        is_square = side >= _SQUASHED_FROM
        size, crop = side, 1.0 if is_square else given["crop_pct"]
        if given.get("do_center_crop") and _side(given, "crop_size", True) != (size, True):
            raise ValueError("crop_size differs from size, and a second crop is not supported")
    elif given.get("do_center_crop"):
        size = _side(given, "crop_size", True)[0]
        if size > side:
            raise ValueError("crop_size is above size, and padding is not supported")
        crop = size / side
    elif is_square:
        size, crop = side, 1.0
    else:
        raise ValueError("do_center_crop is false, so the pictures would not be square")
    return {"image_size": size, "crop": crop, "crop_mode": "squash" if is_square else "center_down"}


def _side(given: Mapping[str, Any], key: str, is_square: bool) -> tuple[int, bool]:
    """The length, and whether both sides get it or only the shorter one."""
    value = given.get(key)
    parts = {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value
    match parts:
        case int(side) if side > 0:
            return side, is_square
        case {"shortest_edge": int(side), **rest} if side > 0 and not rest:
            return side, False
        case {"height": int(side), "width": int(width)} | [int(side), int(width)] if (
            side == width > 0
        ):
            return side, True
    raise ValueError(f"{key} must be a square or a shortest_edge, not {reprlib.repr(value)}")


def _normalization(given: Mapping[str, Any]) -> dict[str, Any]:
    """The mean and the deviation for pixels from 0 to 1, with any other scale folded in."""
    factor = given["rescale_factor"] if given.get("do_rescale", True) else 1
    if type(factor) not in (int, float) or not 1e-9 < factor < 1e9:
        raise ValueError(f"rescale_factor must be a number above 0, not {reprlib.repr(factor)}")
    scale = 1 if abs(255 * factor - 1) < 1e-9 else 255 * factor

    def channels(key: str, neutral: float) -> list[float]:
        value = given[key] if given.get("do_normalize", True) else neutral
        values = value if isinstance(value, list) else [value]
        is_sound = all(type(each) in (int, float) and abs(each) < 1e9 for each in values)
        if len(values) not in (1, 3) or not is_sound:
            raise ValueError(f"{key} must be 1 or 3 numbers, not {reprlib.repr(value)}")
        return [each / scale for each in values] * (3 // len(values))

    return {"mean": channels("image_mean", 0), "deviation": channels("image_std", 1)}
