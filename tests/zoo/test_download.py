"""Downloads, from a server on the loopback address."""

import hashlib
import socket
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.zoo import samples
from zoo import ZooError
from zoo.data.cache import root
from zoo.data.download import Source
from zoo.data.images.standard import DATA_SETS

FILES = samples.mnist_files()


class Handler(BaseHTTPRequestHandler):
    """The first part of the path says how to behave."""

    def do_GET(self):
        self.server.requests.append(self.path)
        _, behaviour, name = self.path.split("/")
        if behaviour == "missing":
            self.send_error(404)
            return
        content = FILES[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write({"good": content, "cut": content[:50], "wrong": content[::-1]}[behaviour])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def mnist_from(port, *behaviours):
    downloads = {
        name: tuple(
            Source(
                f"http://127.0.0.1:{port}/{behaviour}/{name}",
                f"sha256:{hashlib.sha256(content).hexdigest()}",
            )
            for behaviour in behaviours
        )
        for name, content in FILES.items()
    }
    return replace(DATA_SETS["mnist"], downloads=downloads)


def test_downloads_once_and_then_reads_the_cache(server):
    data_set = mnist_from(server.server_port, "good", "missing")
    for _ in range(2):
        assert [len(split) for split in data_set.load("", ["train", "test"])] == [160, 37]
    assert server.requests == [f"/good/{name}" for name in FILES]


@pytest.mark.parametrize("first", ["missing", "cut", "wrong"])
def test_the_mirror_steps_in(server, first):
    (test,) = mnist_from(server.server_port, first, "good").load("", ["test"])
    assert test.labels.tolist() == samples.bars(37, 1)[1].tolist()


@pytest.mark.parametrize(
    ("behaviour", "phrase"),
    [("cut", "cut off after 50"), ("wrong", "checksum"), ("missing", "404")],
)
def test_a_failed_download_leaves_nothing_and_says_where_the_files_go(server, behaviour, phrase):
    data_set = mnist_from(server.server_port, behaviour, behaviour)
    with pytest.raises(ZooError, match=phrase) as caught:
        data_set.load("", ["train"])
    assert f"put it in {data_set.cache}" in str(caught.value)
    assert list(data_set.cache.iterdir()) == []


def test_with_no_network_files_put_where_the_error_says_are_used(zoo, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:  # Bound but not listening, so connections are refused.
        closed.bind(("127.0.0.1", 0))
        data_set = mnist_from(closed.getsockname()[1], "good")
        monkeypatch.setitem(DATA_SETS, "mnist", data_set)
        assert zoo("train", "mnist").refused("cannot download", str(data_set.cache), "--data")
        samples.write_files(data_set.cache, FILES)
        assert len(data_set.load("", ["train"])[0]) == 160


def test_a_damaged_file_in_the_cache_is_fetched_again(server):
    data_set = mnist_from(server.server_port, "good")
    name = next(iter(FILES))
    samples.write_files(data_set.cache, {**FILES, name: FILES[name][:99]})
    assert len(data_set.load("", ["train"])[0]) == 160
    assert server.requests == [f"/good/{name}"]


@pytest.mark.skipif(sys.platform != "linux", reason="the folders are Linux's")
@pytest.mark.parametrize(
    ("chosen", "base"), [("", "/home/me/.cache"), ("/a", "/a"), ("a", "a"), ("~/a", "/home/me/a")]
)
def test_the_cache_is_in_the_usual_place(monkeypatch, chosen, base):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_CACHE_HOME", chosen)
    assert str(root()) == f"{base}/zoo/data"


def test_a_user_with_no_home_is_told_what_to_set(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("os.path.expanduser", lambda path: path)  # as it answers then
    with pytest.raises(ZooError, match="XDG_CACHE_HOME"):
        root()
