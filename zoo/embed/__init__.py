"""A model's vector for each text or picture, for `zoo embed` and for the server."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import engine
from engine import Tensor
from zoo.base.errors import NotFiniteError
from zoo.data.text.padding import Row, pad_rows
from zoo.devices.hardware import choose_dtype, precision
from zoo.devices.placement import Placement
from zoo.lora.switched import BASE, choosing
from zoo.models.base import Model
from zoo.models.embedder import Embedder
from zoo.models.images.interface import ImageModel, normalized
from zoo.tokenizer import Tokenizer

Vectors = NDArray[np.float32]


class TextVectors:
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        dtype: str | None,
        placement: Placement | None = None,
    ) -> None:
        self.embedder = embedder = Embedder(model)
        self.tokenizer, own = tokenizer, model.config.context
        self.context: int = min(own, embedder.context or tokenizer.length_limit or own)
        self._run = _Plans(self._vectors, Placement.of(placement or model.device), dtype)

    def encode(self, texts: Sequence[str], prompt: str) -> tuple[list[list[int]], int]:
        """Each text's tokens after the prompt, and how many of the first are not pooled."""
        spell, tokenizer = str.lower if self.embedder.lowercases else str, self.tokenizer
        rows = tokenizer.encode_batch(spell(prompt + text) for text in texts)
        if self.embedder.includes_prompt or not prompt:
            return rows, 0
        return rows, len(tokenizer.encode(spell(prompt))) - tokenizer.closing_length

    def row(self, tokens: list[int], limit: int) -> Row:
        return Row(np.array(self.tokenizer.shortened(tokens, limit), np.int32))

    def of(self, rows: Sequence[Row], size: int, unpooled: int, adapter: int = BASE) -> Vectors:
        """In one batch of `size` rows."""
        arrays = pad_rows(rows, size, self.context)
        tokens, mask = arrays["tokens"], arrays["mask"]
        pooled = mask * (np.arange(mask.shape[1]) >= unpooled)
        return self._run(tokens, mask, pooled, np.full(size, adapter, np.int32))[: len(rows)]

    def _vectors(self, tokens: Tensor, mask: Tensor, pooled: Tensor, adapters: Tensor) -> Tensor:
        with choosing(self.embedder, adapters):
            return self.embedder(tokens, mask, pooled)


class PictureVectors:
    def __init__(
        self, model: ImageModel, dtype: str | None, placement: Placement | None = None
    ) -> None:
        self._config = config = model.config
        self._run = _Plans(
            lambda x: model.features(normalized(x, config)),
            Placement.of(placement or model.device),
            dtype,
        )

    def of(self, paths: Sequence[str], size: int) -> Vectors:
        """In one batch of `size` pictures."""
        from zoo.data.images.loader import Framing, centre_crops  # Pillow is slow to import.

        config = self._config
        framing = Framing(
            config.image_size, config.interpolation, config.crop, crop_mode=config.crop_mode
        )
        pixels = centre_crops(framing, paths)
        return self._run(np.resize(pixels, (size, *pixels.shape[1:])))[: len(pixels)]


class _Plans:
    """A function of tensors, as one of arrays."""

    def __init__(
        self, function: Callable[..., Tensor], placement: Placement, dtype: str | None
    ) -> None:
        self._function, self._placement = function, placement
        self._dtype = choose_dtype(dtype, placement.device)
        self._jitted = engine.jit(self._without_gradients, pure=True)

    def __call__(self, *arrays: NDArray[Any]) -> Vectors:
        place = self._placement
        tensors = (place.split(engine.tensor(each, device=place.staging)) for each in arrays)
        if not np.isfinite(vectors := self._jitted(*tensors).numpy()).all():
            raise NotFiniteError(f"the model gives NaN or infinite outputs in {self._dtype}.")
        return np.array(vectors)

    def _without_gradients(self, *tensors: Tensor) -> Tensor:
        with engine.no_grad(), precision(self._placement.device, self._dtype):
            return self._function(*tensors).float()
