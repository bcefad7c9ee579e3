"""No test here can reach a hub but the stand-in."""

import pytest

from tests.zoo.text import texts


@pytest.fixture(autouse=True)
def _only_the_stand_in(hub_server):
    pass


@pytest.fixture
def train(zoo, tmp_path):
    """Trains a tiny GPT-2, or with --dry-run gives the facts of the run."""
    recipe = texts.write(tmp_path / "tiny.toml", texts.RECIPE)
    return lambda *flags: zoo("train", recipe, "--steps", 3, "--json", *flags)
