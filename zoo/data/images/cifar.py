"""CIFAR-10 (Krizhevsky, Nair and Hinton): 60,000 small photos in the official binary format."""

from collections.abc import Sequence

import numpy as np

from zoo.base.errors import ZooError
from zoo.data.archives import File
from zoo.data.download import Source
from zoo.data.images.data_set import ImageDataSet, LabelledImages, Split, checked_labels

_RECORD_BYTES = 1 + 3 * 32 * 32  # A label, then the red, green and blue planes.


def _parse(files: Sequence[File]) -> LabelledImages:
    longest = max(len(file.content) for file in files)
    images, labels = [], []
    for file in files:
        size = len(file.content)
        if size == 0 or size % _RECORD_BYTES or size < longest:
            raise ZooError(
                f"{file.origin} is truncated or damaged: it has {size:,} bytes, "
                f"and an official batch has {10_000 * _RECORD_BYTES:,}."
            )
        records = np.frombuffer(file.content, np.uint8).reshape(-1, _RECORD_BYTES)
        images.append(records[:, 1:])
        labels.append(checked_labels(records[:, 0], 10, file))
    return LabelledImages(np.concatenate(images).reshape(-1, 3, 32, 32), np.concatenate(labels))


CIFAR10 = ImageDataSet(
    name="cifar10",
    title="CIFAR-10",
    classes=(
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    ),
    shape=(3, 32, 32),
    mean=(0.4914, 0.4822, 0.4465),
    deviation=(0.2470, 0.2435, 0.2616),
    splits={
        "train": Split(tuple(f"data_batch_{number}.bin" for number in range(1, 6)), 50_000),
        "test": Split(("test_batch.bin",), 10_000),
    },
    downloads={
        "cifar-10-binary.tar.gz": (
            Source(
                "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
                "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            ),
            Source(
                "https://apache-mxnet.s3-accelerate.dualstack.amazonaws.com"
                "/gluon/dataset/cifar10/cifar-10-binary.tar.gz",
                "sha256:5c42663433fe855e7227a0c588428176a867e401971f6e0be5fc37ca1b885452",
            ),
        )
    },
    parse=_parse,
    keyword="cifar-10-binary",
    refused=dict.fromkeys(
        ("test_batch", "cifar-10-python.tar.gz"),
        "It holds the Python version, whose pickles can run code and are never loaded.",
    ),
)
