"""Tiny data sets in the official formats, and a tiny recipe. Shared shapes compile only once."""

import gzip
import json
import struct

import numpy as np
from safetensors.numpy import load_file

TRAIN_COUNT, TEST_COUNT = 160, 37

RECIPE = """\
base = "mnist"
description = "Bars, by their row"

[model]
widths = [4, 4, 4]

[train]
batch_size = 16
steps = 24
device = "cpu"

[eval]
batch_size = 16

[optimizer.all]
lr = 0.02
"""


def bars(count, seed):
    """Noise with a bright bar whose height in the image gives the label."""
    random = np.random.default_rng(seed)
    labels = random.integers(0, 10, count).astype(np.uint8)
    images = random.integers(0, 60, (count, 28, 28)).astype(np.uint8)
    for image, label in zip(images, labels, strict=True):
        row, column = 3 + 5 * (label % 5), 2 + 13 * (label // 5)
        image[row : row + 3, column : column + 11] = 255
    return images, labels


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


def mnist_files():
    files = {}
    for prefix, count, seed in (("train", TRAIN_COUNT, 0), ("t10k", TEST_COUNT, 1)):
        images, labels = bars(count, seed)
        files[f"{prefix}-images-idx3-ubyte.gz"] = gzip.compress(idx(images), mtime=0)
        files[f"{prefix}-labels-idx1-ubyte.gz"] = gzip.compress(idx(labels), mtime=0)
    return files


def cifar_files(per_file=8):
    random = np.random.default_rng(0)
    files = {}
    for name in [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]:
        records = random.integers(0, 256, (per_file, 3073)).astype(np.uint8)
        records[:, 0] %= 10
        files[name] = records.tobytes()
    return files


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(run):
    """As bytes, to be compared bit for bit."""
    return {name: each.tobytes() for name, each in load_file(run / "model.safetensors").items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
