"""scripts/replay, in a small repository that holds a copy of this tree."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from process_replay.comparison import match

ROOT = Path(__file__).parents[2]


def git(repository, *arguments):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *author, *arguments], cwd=repository, check=True, capture_output=True)


@pytest.fixture
def repository(tmp_path):
    for name in ("engine", "zoo", "configs", "scripts"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    git(tmp_path, "init")
    git(tmp_path, "commit", "--allow-empty", "--no-gpg-sign", "-m", "Nothing")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "--no-gpg-sign", "-m", "Everything")
    return tmp_path


def replay(repository, *arguments, recipe="mnist"):
    arguments = f"--recipe={recipe}", *arguments
    command = [sys.executable, repository / "scripts" / "replay", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_an_unchanged_tree_has_the_same_kernels(repository):
    done = replay(repository, "HEAD", "--target=sm_90", recipe="llama")
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(" same, 0 changed, 0 added, 0 removed\n")
    assert int(done.stdout.removeprefix("llama on sm_90: ").split()[0]) > 10


@pytest.mark.exhaustive
def test_a_change_to_one_back_end_shows_only_there(repository):
    printer = repository / "engine" / "targets" / "opencl" / "printer.py"
    printer.write_text(printer.read_text().replace("FP_CONTRACT OFF", "FP_CONTRACT ON"))
    done = replay(repository, "HEAD", "--target=neon", "--target=opencl", "--diff")
    assert done.returncode == 1, done.stderr
    neon, opencl, first_kernel = done.stdout.splitlines()[:3]
    assert neon.startswith("mnist on neon: ") and " 0 changed" in neon
    assert opencl.startswith("mnist on opencl: 0 same") and first_kernel.endswith(" changed")
    assert "+#pragma OPENCL FP_CONTRACT ON" in done.stdout


@pytest.mark.exhaustive
def test_mistakes_are_explained(repository):
    (repository / "engine" / "passes" / "pipeline.py").write_text("raise KeyError('planted')")
    for arguments, message in [
        (["nowhere"], "git knows no commit named 'nowhere'"),
        (["HEAD~1"], "is older than scripts/replay"),
        (["HEAD", "--target=sm_91"], "'sm_91' is not a target"),
        (["HEAD", "--target=avx2"], "the working tree cannot generate its kernels"),
    ]:
        done = replay(repository, *arguments)
        assert done.returncode == 2 and message in done.stderr, done.stderr


def test_launches_are_matched_by_name_in_any_order():
    old = [("map", "a"), ("map", "b"), ("map", "b"), ("scan", "c")]
    new = [("gemm", "d"), ("map", "b"), ("map", "e"), ("map", "a"), ("map", "f")]
    assert {each.name: +each.counts for each in match(old, new)} == {
        "map": {"same": 2, "changed": 1, "added": 1},
        "scan": {"removed": 1},
        "gemm": {"added": 1},
    }
