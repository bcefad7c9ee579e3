"""Tiny folders of pictures, and a run on them."""

import shutil

import numpy as np
import pytest
from PIL import Image

from tests.zoo.conftest import invoke

COLOURS = {"blue": (40, 60, 220), "green <b>": (50, 200, 60), "red": (220, 50, 40)}
RECIPE = """
base = "resnet18"
model = { depths = [1, 1, 1, 1], widths = [8, 8, 8, 8] }
data = { path = "photos", image_size = 32, workers = 2 }
train = { steps = 30, batch_size = 8, device = "cpu" }
eval = { batch_size = 4, every_epochs = 0 }
"""


def write_photos(folder, count, seed=0):
    random = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = random.normal(colour, 25, (*random.integers(30, 60, 2), 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.jpg")
    return folder


@pytest.fixture(scope="session")
def photo_recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    write_photos(folder / "photos" / "train", 7)
    write_photos(folder / "photos" / "val", 3, seed=1)
    (folder / "tiny.toml").write_text(RECIPE)
    return folder / "tiny.toml"


@pytest.fixture
def photos(photo_recipe, tmp_path):
    """A copy, to change."""
    return shutil.copytree(photo_recipe.parent / "photos", tmp_path / "photos")


@pytest.fixture(scope="session")
def photo_run(photo_recipe):
    """An unbroken run and its results. Tests must not change the folder."""
    out = photo_recipe.parent / "run"
    return out, invoke("train", photo_recipe, "--out", out, "--checkpoint-every", 20, "--json").json
