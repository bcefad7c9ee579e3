"""The image loader against PyTorch's DataLoader: random crops of 224 pixels, as bytes."""

import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.race import Options
from benchmarks.tables import print_table
from zoo.data.images.class_folders import image_folders
from zoo.data.images.folders import ImageFiles, list_images
from zoo.data.images.loader import Framing, TrainingImages, random_box
from zoo.data.workers import shared_workers

FRAMING = Framing(224, least_area=0.08, flip=True)
PICTURES = 1024
BATCHES = 16  # in a turn, for each two workers


class Pictures(torch.utils.data.Dataset):
    """What torchvision's ImageFolder, RandomResizedCrop, flip and PILToTensor do."""

    def __init__(self, files: ImageFiles) -> None:
        self._paths, self._labels = files.paths(range(len(files))), files.labels

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        picture = Image.open(self._paths[index]).convert("RGB")
        picture = picture.crop(random_box(*picture.size, FRAMING.least_area, random))
        picture = picture.resize((FRAMING.size, FRAMING.size), FRAMING.filter)
        if random.random() < 0.5:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.array(picture)), self._labels[index]


def image_loader(options: Options) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        root = image_folders(Path(options.data))[0] if options.data else _generate(Path(scratch))
        files = list_images(root, shared_workers(0))
        agree = _race(files, options)
        if sys.platform == "linux":
            few, many = (_peak_mebibytes(files, Path(scratch), n * PICTURES) for n in (1, 10))
            print(
                f"  zoo's peak memory, with its workers: {few:,.0f} MiB over {PICTURES:,} "
                f"pictures, and {many:,.0f} MiB over {10 * PICTURES:,}."
            )
    return agree


def _race(files: ImageFiles, options: Options) -> bool:
    """Each turn begins with full queues, on both sides, and is much longer than those."""
    workers, size = shared_workers(0), options.batch_size or 64
    turn, per_epoch = BATCHES * max(workers.count // 2, 1), -(-len(files) // size)
    loader = TrainingImages(files, FRAMING, workers, 0, size)
    ours = (loader.batch(*divmod(number, per_epoch)) for number in itertools.count())
    order = torch.utils.data.RandomSampler(range(len(files)), num_samples=1 << 40)
    theirs = torch.utils.data.DataLoader(
        Pictures(files),
        size,
        sampler=order,
        num_workers=workers.count,
        multiprocessing_context="spawn",
    )

    def take(batches: Iterator[Any]) -> tuple[float, float]:
        """Pictures a second, and the mean of some pixels, by which the two are compared."""
        for _ in range(4 * workers.count):  # What was decoded during the other's turn is not timed.
            next(batches)
        start = time.perf_counter()
        pixels = (np.asarray(batch[0]) for batch in itertools.islice(batches, turn))
        mean = float(np.mean([each[:, ::32, ::32].mean() for each in pixels]))
        rate = turn * size / (time.perf_counter() - start)
        time.sleep(1)  # Its workers finish what they have begun.
        return rate, mean

    streams = {"zoo": ours, "DataLoader": iter(theirs)}
    rounds = [list(map(take, streams.values())) for _ in range(options.rounds)]
    rates, means = np.median(rounds, 0).T
    print(f"\nImage loader, {len(files):,} pictures, {workers.count} workers, batches of {size}")
    rows = [
        [name, f"{rate:,.0f}", f"{rates[0] / rate:.2f}x", f"{mean:.1f}"]
        for name, rate, mean in zip(streams, rates, means, strict=True)
    ]
    print_table(["", "pictures/s", "time / ours", "mean pixel"], rows)
    return bool(abs(means[0] - means[1]) < 5)


def _generate(scratch: Path) -> Path:
    """JPEGs of ImageNet's usual size, and about its 110 KB."""
    random = np.random.default_rng(0)
    for number in range(PICTURES // 8):
        shapes = Image.fromarray(random.integers(30, 226, (24, 32, 3), np.uint8)).resize((500, 375))
        pixels = (np.asarray(shapes) + random.normal(0, 14, (375, 500, 1))).clip(0, 255)
        (folder := scratch / "generated" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg", quality=92)
    return scratch / "generated"


def _peak_mebibytes(files: ImageFiles, scratch: Path, count: int) -> float:
    """Of a new process that checks so many links to the pictures, and loads each once."""
    (folder := scratch / str(count) / "class").mkdir(parents=True)
    for number, path in enumerate(files.paths(np.arange(count) % min(len(files), PICTURES))):
        (folder / f"{number}{Path(path).suffix}").symlink_to(path)
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "XDG_CACHE_HOME": str(scratch)}
    command = [sys.executable, "-m", "benchmarks.loader_epoch", str(folder.parent)]
    return sum(map(int, subprocess.check_output(command, env=os.environ | paths).split())) / 1024
