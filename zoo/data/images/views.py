"""Makes batches on the device: one gather picks, shifts, mirrors and normalizes the images.

A *view* is a row of four integers: which image, how far to look down and right, and whether to
mirror. The host only draws tables of views, from the seed and the epoch alone, so a resumed run
sees the same batches as an unbroken one on any device.
"""

import numpy as np
from numpy.typing import NDArray

import engine
from engine import Tensor
from zoo.data.images.data_set import ImageDataSet, LabelledImages
from zoo.devices.placement import Placement

Views = NDArray[np.int64]


def training_views(count: int, seed: int, epoch: int, shift: int, flip: bool) -> Views:
    """Every image once, shuffled. A random half is mirrored, and the other half next epoch."""
    random = np.random.default_rng([seed, 1, epoch])
    order = random.permutation(count)
    offsets = random.integers(-shift, shift + 1, (count, 2))
    mirrored = (np.random.default_rng([seed, 0]).integers(0, 2, count) + epoch) % 2 * flip
    return np.column_stack([order, offsets, mirrored[order]])


def fixed_views(indices: NDArray[np.int64], offset: int = 0, mirror: bool = False) -> Views:
    """The given images, all moved alike along the diagonal."""
    return np.column_stack([indices, np.tile([offset, offset, int(mirror)], (len(indices), 1))])


class DeviceImages:
    """Labelled images, kept whole on each device as bytes."""

    def __init__(
        self, examples: LabelledImages, data_set: ImageDataSet, placement: Placement
    ) -> None:
        self._placement = placement
        self.device = device = placement.device
        self._images = engine.tensor(examples.images, device=device)
        self._labels = engine.tensor(examples.labels, device=device)
        self._mean, self._scale = (
            engine.tensor(np.array(values, np.float32).reshape(-1, 1, 1), device=device)
            for values in (
                [255 * mean for mean in data_set.mean],
                [1 / (255 * deviation) for deviation in data_set.deviation],
            )
        )
        self._start = 0

    def seek(self, start: int) -> None:
        """Sets the row at which `batch` reads. A jitted function follows it without a trace."""
        self._start = start

    def batch(self, views: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The normalized images and the labels of `size` rows of the table."""
        start = engine.runtime_scalar(lambda: self._start, dtype=engine.int64, device=self.device)
        chosen = views[start + self._placement.split(self._range(size))]
        index, down, right, mirror = (chosen[:, column].reshape(-1, 1, 1, 1) for column in range(4))
        _, channels, height, width = self._images.shape
        columns = self._range(width)
        columns = engine.where(mirror != 0, width - 1 - columns, columns)
        pixels = self._images[
            index,
            self._range(channels).reshape(-1, 1, 1),
            _reflect(self._range(height).reshape(-1, 1) + down, height),
            _reflect(columns + right, width),
        ]
        return self._normalize(pixels), self._labels[chosen[:, 0]]

    def first(self, count: int) -> Tensor:
        """The first images, normalized and not augmented."""
        return self._normalize(self._images[:count])

    def _normalize(self, pixels: Tensor) -> Tensor:
        return (pixels.float() - self._mean) * self._scale

    def _range(self, count: int) -> Tensor:
        return engine.arange(count, device=self.device)


def _reflect(position: Tensor, size: int) -> Tensor:
    """Folds positions beyond either edge back inside, as reflect padding does."""
    return size - 1 - (size - 1 - position.abs()).abs()
