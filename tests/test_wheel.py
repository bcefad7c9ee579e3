"""What `pip install` gives: everything that a checkout has, from any folder."""

import json
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = builder.build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def files_in(folder):
    files = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return {file for file in files if "__pycache__" not in file.parts}


def test_the_wheel_has_the_code_the_pages_and_the_recipes(installed):
    recipes = {"configs" / file for file in files_in(ROOT / "configs")}
    assert files_in(installed / "engine") == files_in(ROOT / "engine")
    assert files_in(installed / "zoo") == files_in(ROOT / "zoo") | recipes


def test_the_recipes_are_found_from_an_empty_folder(installed, tmp_path):
    program = "import zoo.cli; print(zoo.cli.__file__); zoo.cli.main(['list', '--json'])"
    environment = os.environ | {"PYTHONPATH": str(installed)}
    command = [sys.executable, "-B", "-c", program]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    source, listing = output.splitlines()
    assert Path(source).is_relative_to(installed)
    assert set(json.loads(listing)["recipes"]) == {file.stem for file in ROOT.glob("configs/*")}


def test_no_dependency_is_open_to_releases_that_change_its_api():
    """The tests' own libraries hold some back, so a break would show only in a user's install."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for requirement in map(Requirement, project["dependencies"]):
        assert {bound.operator for bound in requirement.specifier} >= {">=", "<"}, requirement
