"""Whatever happens to the disk cache, results stay the same and only time is lost."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import engine
from engine.base import settings
from engine.frontend.repeats import forget_plans
from engine.ir.program import Instruction
from engine.runtime import cache
from engine.targets.cpu.runtime import code, pool

# Prints its count of compiles, and the bits of a few kernels' results.
PROGRAM = """
import engine
from engine.ir.program import Instruction
{preparation}
x = engine.tensor([[0.5, -1.0], [2.0, 3.0]])
with engine.profile() as profile:
    results = [y.numpy().tobytes().hex() for y in (x.exp(), x * x, x.sum(0))]
print(profile.compiled, *results)
"""
# Each write stops after 100 bytes, as on a disk that fills up.
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"


def run(folder, preparation=""):
    command = [sys.executable, "-B", "-c", PROGRAM.format(preparation=preparation)]
    environment = os.environ | {"ENGINE_CACHE": str(folder), "ENGINE_DEVICE": "cpu"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    compiled, *results = done.stdout.split()
    return int(compiled), results


def entries(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """What a run with an empty cache prints, and what it stores, by relative path."""
    folder = tmp_path_factory.mktemp("clean")
    printed = run(folder)
    assert printed[0] == 3
    return printed, {path.relative_to(folder): each for path, each in entries(folder).items()}


def test_damaged_entries_are_made_again(clean, tmp_path):
    printed, stored = clean
    contents = list(stored.values())
    for number, (name, content) in enumerate(stored.items()):
        flipped = content[:-40] + bytes([content[-40] ^ 1]) + content[-39:]
        damages = contents[number - 1], content[:-9], flipped, b"", bytes(len(content))
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(damages[number % len(damages)])
    assert run(tmp_path) == printed
    assert entries(tmp_path) == {tmp_path / name: content for name, content in stored.items()}


@pytest.mark.skipif(sys.platform == "win32", reason="has no limit on a file's size")
def test_a_full_disk_keeps_no_part_of_an_entry(clean, tmp_path):
    assert run(tmp_path, FULL_DISK) == clean[0]
    assert entries(tmp_path) == {}


def test_a_cache_that_cannot_be_written_is_done_without(clean, tmp_path):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    assert run(tmp_path / "file") == clean[0]


def test_processes_fill_one_cache_together(clean, tmp_path):
    printed, stored = clean
    with ThreadPoolExecutor(3) as pool:
        assert [results for _, results in pool.map(run, [tmp_path] * 3)] == [printed[1]] * 3
    assert entries(tmp_path) == {tmp_path / name: content for name, content in stored.items()}


def test_a_reader_sees_a_whole_entry_while_others_replace_it(cold):
    contents = [bytes([number]) * 200_000 for number in range(4)]
    cache.write("kernels", "key", contents[0])

    def write_and_read(number):
        cache.write("kernels", "key", contents[number % 4])
        return cache.read("kernels", "key")

    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(write_and_read, range(100)))
    assert found <= {*contents, *([None] if sys.platform == "win32" else [])}  # which may refuse


def test_a_user_with_no_home_has_no_cache(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # as it answers then
    for name in ("ENGINE_CACHE", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(name, raising=False)
    cache.write("kernels", "key", b"code")
    assert cache.read("kernels", "key") is None
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="the folders are Linux's")
@pytest.mark.parametrize(
    ("chosen", "base"),
    [("", "/home/me/.cache"), ("/big", "/big"), ("~/big", "/home/me/big"), ("here", "here")],
)
def test_the_cache_is_in_the_usual_place(monkeypatch, chosen, base):
    monkeypatch.delenv("ENGINE_CACHE", raising=False)
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_CACHE_HOME", chosen)
    assert str(settings.cache_folder()) == f"{base}/zoo/engine"


def test_the_cache_stays_near_its_limit_and_keeps_what_is_used(monkeypatch, tmp_path):
    monkeypatch.setenv("ENGINE_CACHE", str(tmp_path))
    monkeypatch.setenv("ENGINE_CACHE_MB", "1")
    cache.write("plans", used := cache.digest("used"), b"plan")
    (other := min(entries(tmp_path)).with_name("notes.txt")).write_text("a user's")
    for number in range(300):
        cache.write("kernels", cache.digest(number), bytes(20_000))
        assert cache.read("plans", used) == b"plan"
    assert 900_000 < sum(path.stat().st_size for path in entries(tmp_path)) < 1_300_000
    assert other.exists()


def test_a_kernel_is_unloaded_with_its_last_plan(cold):
    gc.collect()
    before = set(code._libraries)
    (engine.tensor([1.0, 2.0], device="cpu") * 1.2345).sin().tolist()
    (loaded,) = (x for x in set(code._libraries) - before if x != pool._native_code())
    forget_plans()
    assert loaded not in code._libraries


def test_compiling_keeps_no_ir(cold):
    def instructions():
        gc.collect()
        return sum(type(each) is Instruction for each in gc.get_objects())

    before = instructions()
    engine.tensor([[1.0] * 37] * 41, device="cpu").t().reshape(-1).cumsum(0).tolist()
    assert instructions() <= before
