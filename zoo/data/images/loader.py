"""Decodes and crops pictures in worker processes, a few batches ahead of their use.

What is random about a picture follows from the seed, the epoch and its place in that epoch, so
the batches are the same with any number of workers, and from wherever a run resumes.
"""

import math
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.data.images.folders import ImageFiles
from zoo.data.images.pictures import as_shown, opened, shown_size
from zoo.data.order import Indices, epoch_order, filled
from zoo.data.workers import Workers

BATCHES_AHEAD = 2
ASPECT = 4 / 3  # A random crop's width is between this and its inverse, times its height.
_MOST_IN_A_CALL = 32
_CROP_TRIES = 10
_LONGEST_SCALED = 16  # times the crop's size

Pixels = NDArray[np.uint8]  # [count, height, width, 3]
Box = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True)
class Framing:
    """How a picture becomes a square of `size` pixels."""

    size: int
    interpolation: str = "bilinear"
    crop: float = 1.0  # To score: the share of the shorter side, about the centre.
    least_area: float = 1.0  # To train: of a random crop, as a share of the picture's.
    flip: bool = False
    crop_mode: str = "center"  # As in `ImageSettings`.
    white: float = 0  # The setting data.white_level.

    @property
    def filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    @property
    def no_pixels(self) -> Pixels:
        return np.empty((0, self.size, self.size, 3), np.uint8)


class TrainingImages:
    """Shuffled batches of random crops. An epoch's last step is filled up from its first."""

    def __init__(
        self,
        files: ImageFiles,
        framing: Framing,
        workers: Workers,
        seed: int,
        batch_size: int,
        accumulate: int = 1,
        rows: range | None = None,
    ) -> None:
        """`rows` are those of each batch that are decoded and given. The default is all."""
        self._rows = range(batch_size) if rows is None else rows
        self._files, self._framing, self._workers, self._seed = files, framing, workers, seed
        self._size, self._step_size = batch_size, batch_size * accumulate
        self._batches = filled(len(files), self._step_size) // batch_size  # in an epoch
        self._order: tuple[int, Indices] | None = None
        self._pending: dict[int, tuple[Indices, list[Future[Pixels]]]] = {}

    def batch(self, epoch: int, index: int) -> tuple[Pixels, NDArray[np.int64]]:
        """The pixels and the labels. It is quickest when each call asks for the next batch."""
        first = epoch * self._batches + index
        wanted = range(first, first + 1 + BATCHES_AHEAD)
        for number in [number for number in self._pending if number not in wanted]:
            for future in self._pending.pop(number)[1]:
                future.cancel()
        for number in wanted:
            if number not in self._pending:
                self._pending[number] = self._request(*divmod(number, self._batches))
        indices, parts = self._pending.pop(first)
        pixels = [self._framing.no_pixels, *(part.result() for part in parts)]
        return np.concatenate(pixels), self._files.labels[indices]

    def _request(self, epoch: int, index: int) -> tuple[Indices, list[Future[Pixels]]]:
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, epoch_order(len(self._files), self._step_size, self._seed, epoch)
        indices = self._order[1][index * self._size :][self._rows.start : self._rows.stop]
        seeds = [f"{self._seed} {epoch} {index * self._size + row}" for row in self._rows]
        jobs = list(zip(self._files.paths(indices), seeds, strict=True))
        share = _share(len(jobs) or 1, self._workers)
        return indices, [
            self._workers.submit(random_crops, self._framing, jobs[start : start + share])
            for start in range(0, len(jobs), share)
        ]


def scoring_images(
    files: ImageFiles, framing: Framing, workers: Workers, batch_size: int
) -> Iterator[Pixels]:
    """The centre of every picture, in order. The last batch may be short."""
    share, indices = _share(batch_size, workers), range(len(files))
    groups = (files.paths(indices[start : start + share]) for start in indices[::share])
    waiting: list[Pixels] = []
    for pixels in workers.map(partial(centre_crops, framing), groups):
        waiting.extend(pixels)
        if len(waiting) >= batch_size:
            yield np.stack(waiting[:batch_size])
            del waiting[:batch_size]
    if waiting:
        yield np.stack(waiting)


def _share(batch_size: int, workers: Workers) -> int:
    return min(-(-batch_size // workers.count), _MOST_IN_A_CALL)


def centre_crops(framing: Framing, paths: Sequence[str]) -> Pixels:
    """To the pixel as timm or transformers scales and crops, but for very long pictures."""
    size, crops = framing.size, []
    side = math.floor(size / framing.crop + 1e-9)  # The crop may be a rounded ratio of two sizes.
    rounded = math.floor if framing.crop_mode == "center_down" else round

    def centre(picture: Image.Image, width: int, height: int) -> Image.Image:
        left, top = rounded((picture.width - width) / 2), rounded((picture.height - height) / 2)
        return picture.crop((left, top, left + width, top + height))

    for path in paths:
        with opened(path) as stored:
            picture, width, height = as_shown(stored, framing.white), side, side
            if framing.crop_mode != "squash":
                most = _LONGEST_SCALED * min(picture.size)
                if max(picture.size) > most:
                    picture = centre(picture, min(picture.width, most), min(picture.height, most))
                width, height = (side * length // min(picture.size) for length in picture.size)
            scaled = picture.resize((width, height), framing.filter)
            crops.append(np.asarray(centre(scaled, size, size)))
    return np.stack(crops)


def random_crops(framing: Framing, jobs: Sequence[tuple[str, str]]) -> Pixels:
    """Each job is a path and a seed."""
    size = framing.size
    pixels = np.empty((len(jobs), size, size, 3), np.uint8)
    for row, (path, seed) in enumerate(jobs):
        chance = random.Random(seed)
        with opened(path) as stored:
            width, height = shown_size(stored)
            left, top, right, bottom = random_box(width, height, framing.least_area, chance)
            # A JPEG decodes much sooner at a half, a quarter or an eighth of its size.
            spare = max(min(right - left, bottom - top) / size, 1)
            stored.draft(None, (math.ceil(stored.width / spare), math.ceil(stored.height / spare)))
            picture = as_shown(stored, framing.white)
            across, down = picture.size
            box = (
                *(left * across / width, top * down / height),
                *(right * across / width, bottom * down / height),
            )
            picture = picture.resize((size, size), framing.filter, box)
        if framing.flip and chance.random() < 0.5:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels[row] = np.asarray(picture)
    return pixels


def random_box(width: int, height: int, least_area: float, chance: random.Random) -> Box:
    """The crop of Szegedy et al. (2015). If none fits, it is the widest centre that may be."""
    for _ in range(_CROP_TRIES):
        area = width * height * chance.uniform(least_area, 1)
        aspect = ASPECT ** chance.uniform(-1, 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = chance.randint(0, width - across), chance.randint(0, height - down)
            return left, top, left + across, top + down
    across, down = min(width, round(height * ASPECT)), min(height, round(width * ASPECT))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
