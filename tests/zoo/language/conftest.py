"""Folders of tiny language models."""

import shutil

import pytest

from tests.zoo.language import references


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Each architecture's folder and transformers' model. Tests must not change either."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in references.CONFIGS}
    return {
        kind: (folder, references.save(references.CONFIGS[kind](), folder))
        for kind, folder in folders.items()
    }


@pytest.fixture(params=list(references.CONFIGS))
def kind(request):
    return request.param


@pytest.fixture
def folder(saved, tmp_path):
    """A copy of the Llama's folder, to change."""
    return shutil.copytree(saved["llama"][0], tmp_path / "llama")


@pytest.fixture
def tokens(rng):
    return rng.integers(0, 256, (2, 24))


@pytest.fixture(scope="session")
def narrow_llama(tmp_path_factory):
    """One block whose rows all divide into groups, and most of whose matrices have one shape."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 2}
    folder = tmp_path_factory.mktemp("narrow")
    return folder, references.save(references.llama_config(num_hidden_layers=1, **sizes), folder)
