"""The names of ImageNet's 1,000 classes, and Imagenette (Howard, fast.ai), which has ten of them.

imagenet_classes.tsv gives each class's WordNet id and first word (WordNet 3.0, Princeton).
"""

import functools
from collections.abc import Sequence
from pathlib import Path

from zoo.data import cache
from zoo.data.archives import unpack
from zoo.data.download import Source, download
from zoo.models.labels import told_apart

IMAGENETTE_FILE = "imagenette2-320.tgz"
IMAGENETTE_SOURCES: tuple[Source, ...] = (
    Source(
        f"https://s3.amazonaws.com/fast-ai-imageclas/{IMAGENETTE_FILE}",
        "md5:3df6f0d01a2c9592104656642f5e78a3",
    ),
)
IMAGENETTE_COUNTS = 9469, 3925
IMAGENETTE_CLASSES = (
    *("n01440764", "n02102040", "n02979186", "n03000684", "n03028079"),
    *("n03394916", "n03417042", "n03425413", "n03445777", "n03888257"),
)


def imagenette_folder() -> Path:
    """Where it is once it has been fetched."""
    return cache.root() / "imagenette" / "images"


def fetch_imagenette() -> Path:
    folder = imagenette_folder()
    if not folder.is_dir():
        download(IMAGENETTE_SOURCES, folder.with_name(IMAGENETTE_FILE))
        unpack(folder.with_name(IMAGENETTE_FILE), folder)
    return folder


@functools.cache
def _words() -> dict[str, str]:
    lines = Path(__file__).with_name("imagenet_classes.tsv").read_text("utf-8").splitlines()
    return dict(line.split("\t") for line in lines)


def class_ids(labels: Sequence[str], count: int) -> tuple[str, ...]:
    """What a model's classes are called as folders.

    As in timm, 1,000 classes with no labels are ImageNet's. transformers labels those in words.
    """
    words = _words()
    in_words = zip(labels, words.values(), strict=False)
    if count == len(words) and all(label.startswith(word) for label, word in in_words):
        return tuple(words)
    return tuple(labels or map(str, range(count)))


def class_names(ids: Sequence[str]) -> list[str]:
    """For people: a word in place of a WordNet id."""
    return told_apart([_words().get(each, each) for each in ids])
