"""Trading an image's channels for its resolution, and back."""

from __future__ import annotations

from engine.base.errors import ShapeError
from engine.frontend.tensor import Tensor


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    factor = upscale_factor
    if input.ndim < 3 or factor < 1 or input.shape[-3] % factor**2:
        raise ShapeError(
            f"pixel_shuffle expects [..., channels, height, width] with a multiple of {factor}² "
            f"channels, but got {list(input.shape)}"
        )
    blocks = input.unflatten(-3, (-1, factor, factor)).movedim((-4, -3), (-3, -1))
    return blocks.flatten(-2).flatten(-3, -2).clone()


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    factor = downscale_factor
    if input.ndim < 3 or factor < 1 or any(size % factor for size in input.shape[-2:]):
        raise ShapeError(
            f"pixel_unshuffle expects [..., channels, height, width] with sides that divide by "
            f"{factor}, but got {list(input.shape)}"
        )
    blocks = input.unflatten(-2, (-1, factor)).unflatten(-1, (-1, factor))
    return blocks.movedim((-3, -1), (-4, -3)).flatten(-5, -3).clone()


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    if input.ndim < 3 or groups < 1 or input.shape[1] % groups:
        raise ShapeError(f"the channels of {list(input.shape)} do not make {groups} equal groups")
    grouped = input.unflatten(1, (groups, input.shape[1] // groups))
    return grouped.transpose(1, 2).flatten(1, 2).clone()
