import functools

import pytest

from tests.zoo.families import samples


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """Gives a sample's folder and transformers' model. Tests must not change either."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("sample")
        return folder, samples.save(samples.configure(name), folder)

    return make
