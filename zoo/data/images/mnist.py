"""MNIST (LeCun, Cortes and Burges): 70,000 handwritten digits in the IDX format."""

import math
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from zoo.base.errors import ZooError
from zoo.data.archives import File
from zoo.data.download import Source
from zoo.data.images.data_set import ImageDataSet, LabelledImages, Split, checked_labels

_HOSTS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
_CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}


def _parse(files: Sequence[File]) -> LabelledImages:
    image_file, label_file = files
    images, labels = _read_idx(image_file, (28, 28)), _read_idx(label_file, ())
    if len(images) != len(labels):
        raise ZooError(
            f"{image_file.origin} has {len(images):,} images, "
            f"but {label_file.origin} has {len(labels):,} labels."
        )
    return LabelledImages(images[:, None], checked_labels(labels, 10, label_file))


def _read_idx(file: File, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """An IDX file is a type code, the sizes as big-endian integers, and then the bytes."""
    rank = 1 + len(item_shape)
    header = struct.Struct(f">4s{rank}I")
    if len(file.content) < header.size or file.content[:4] != bytes([0, 0, 8, rank]):
        raise ZooError(f"{file.origin} is not an IDX file of {'images' if rank > 1 else 'labels'}.")
    shape = header.unpack_from(file.content)[1:]
    if shape[1:] != item_shape or shape[0] == 0:
        raise ZooError(f"{file.origin} has the shape {shape}; MNIST is one or more 28×28 images.")
    expected = header.size + math.prod(shape)
    if len(file.content) != expected:
        raise ZooError(
            f"{file.origin} is truncated or damaged: it has {len(file.content):,} bytes, "
            f"and its header promises {expected:,}."
        )
    return np.frombuffer(file.content, np.uint8, offset=header.size).reshape(shape)


MNIST = ImageDataSet(
    name="mnist",
    title="MNIST",
    classes=tuple("0123456789"),
    shape=(1, 28, 28),
    mean=(0.1307,),
    deviation=(0.3081,),
    splits={
        "train": Split(("train-images-idx3-ubyte", "train-labels-idx1-ubyte"), 60_000),
        "test": Split(("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"), 10_000),
    },
    downloads={
        name: tuple(Source(host + name, checksum) for host in _HOSTS)
        for name, checksum in _CHECKSUMS.items()
    },
    parse=_parse,
    keyword="mnist",
    dark_background=True,
)
