"""Runs the `zoo` command in this process, on tiny data, with no way to the network."""

import functools
import io
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import typer

from tests.zoo import mock_hub, samples
from zoo.cli import main
from zoo.data.images.standard import DATA_SETS


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *phrases):
        assert self.code != 0
        assert self.out == ""
        for phrase in phrases:
            assert phrase in self.err
        return True


def invoke(*arguments):
    """An exception that would reach the user as a traceback fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return Outcome(ended.value.code, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session")
def zoo():
    return invoke


@pytest.fixture(scope="session", autouse=True)
def _fixtures_cache(tmp_path_factory):
    """The data cache of runs that several tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("zoo.data.cache.root", lambda: tmp_path_factory.getbasetemp() / "cache")
        yield


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path):
    """Each test has an empty data cache, and the data sets have no addresses to download from."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("zoo.data.cache.root", lambda: tmp_path / "cache")
    monkeypatch.setattr("zoo.data.images.imagenet.IMAGENETTE_SOURCES", ())
    for name, data_set in DATA_SETS.items():
        offline = replace(data_set, downloads=dict.fromkeys(data_set.downloads, ()))
        monkeypatch.setitem(DATA_SETS, name, offline)


@pytest.fixture(scope="session", autouse=True)
def _quick_starts(tmp_path_factory):
    """The commands' options are read once. Where Python may not write bytecode beside the source,
    child processes keep it in a scratch folder, or each would compile the project anew."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typer.main, "get_command", functools.cache(typer.main.get_command))
        if sys.dont_write_bytecode:
            patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
        yield


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    return samples.write_files(tmp_path_factory.mktemp("digits"), samples.mnist_files())


@pytest.fixture(scope="session")
def recipe(tmp_path_factory, digits):
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(f"{samples.RECIPE}\n[data]\npath = '{digits}'\n")
    return path


@pytest.fixture(scope="session")
def finished(tmp_path_factory, recipe):
    """An unbroken run of the tiny recipe, and its results. Tests must not change the folder."""
    out = tmp_path_factory.mktemp("finished") / "run"
    return out, invoke("train", recipe, "--out", out, "--checkpoint-every", 10, "--json").json


@pytest.fixture(scope="session")
def real_data():
    """Gives the path of a name in ZOO_TEST_DATA, or skips the test."""

    def find(name):
        root = os.environ.get("ZOO_TEST_DATA")
        if not root or not Path(root, name).exists():
            pytest.skip(f"set ZOO_TEST_DATA to a folder that has {name}")
        return Path(root, name).resolve()

    return find


@pytest.fixture
def hub_server(monkeypatch, tmp_path):
    """The hub's client talks only to this, and has an empty cache."""
    with mock_hub.serving(monkeypatch, tmp_path) as server:
        yield server


@pytest.fixture
def with_hub(request):
    if not request.config.getoption("hub"):
        pytest.skip("pass --hub to download published models")
