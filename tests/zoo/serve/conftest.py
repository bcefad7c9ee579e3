"""One compiled server, which all tests share."""

import pytest
import torch

from tests.zoo.serve import servers
from zoo.decoding.sizing import Wishes
from zoo.loading import load_language
from zoo.serve.server import Server, Settings


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder, and transformers' model."""
    folder = tmp_path_factory.mktemp("served") / "tiny"
    return folder, servers.save(folder)


@pytest.fixture(autouse=True)
def one_thread():
    """On a model this small, PyTorch's threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def loaded(tiny):
    return load_language(tiny[0], "cpu")


@pytest.fixture(scope="session")
def server(loaded):
    return Server(
        "tiny", *loaded, Settings(wishes=Wishes(slots=3, chunks=(16, 64)), grace_seconds=0)
    )


@pytest.fixture
def site(server):
    with servers.running(server) as site:
        yield site


@pytest.fixture
def actor():
    return servers.Actor()


@pytest.fixture
def stage(server, actor):
    """A server with the actor for its model, 2 slots, and room for 1 more request."""
    with servers.running(server, actor, queue=1) as site:
        yield site
        actor.gate.set()


@pytest.fixture(scope="session")
def greedy(tiny):
    """transformers' continuation."""

    def continuation(prompt, count):
        tokens = list(prompt)
        with torch.no_grad():
            for _ in range(count):
                tokens.append(int(tiny[1](torch.tensor([tokens])).logits[0, -1].argmax()))
        return tokens[len(prompt) :]

    return continuation
